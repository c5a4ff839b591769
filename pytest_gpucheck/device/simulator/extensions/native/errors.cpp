// CUDA's last error, and the way into Python.
#include <Python.h>
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <utility>

#include "bridge.h"

namespace bridge {
namespace {

constexpr size_t kLongestText = 2048;

PyObject* python = nullptr;  // Takes a name and a tuple of numbers, and returns an error and its text.
std::atomic<bool> may_throw = true;
thread_local int last_error = kSuccess, described_error = kSuccess;
thread_local char description[kLongestText];

struct Known {
  int error;
  const char *name, *text;
};
constexpr Known kKnown[] = {
    {0, "cudaSuccess", "no error"},
    {1, "cudaErrorInvalidValue", "invalid argument"},
    {2, "cudaErrorMemoryAllocation", "out of memory"},
    {9, "cudaErrorInvalidConfiguration", "invalid configuration argument"},
    {13, "cudaErrorInvalidSymbol", "invalid device symbol"},
    {35, "cudaErrorInsufficientDriver", "CUDA driver version is insufficient for CUDA runtime version"},
    {98, "cudaErrorInvalidDeviceFunction", "invalid device function"},
    {101, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {400, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {600, "cudaErrorNotReady", "device not ready"},
    {700, "cudaErrorIllegalAddress", "an illegal memory access was encountered"},
    {710, "cudaErrorAssert", "device-side assert triggered"},
    {712, "cudaErrorHostMemoryAlreadyRegistered", "part or all of the requested memory range is already mapped"},
    {713, "cudaErrorHostMemoryNotRegistered", "pointer does not correspond to a registered memory region"},
    {719, "cudaErrorLaunchFailure", "unspecified launch failure"},
    {720, "cudaErrorCooperativeLaunchTooLarge", "too many blocks in cooperative launch"},
    {801, "cudaErrorNotSupported", "operation not supported"},
    {900, "cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing"},
    {901, "cudaErrorStreamCaptureInvalidated", "operation failed due to a previous error during capture"},
};

Known known(int error) {
  for (const Known& entry : kKnown)
    if (entry.error == error) return entry;
  return {error, "cudaErrorUnknown", "unknown error"};
}

// Destructors call these, where an exception would end the process.
bool cleans_up(const char* name) { return strstr(name, "Destroy") || strcasestr(name, "free") || strchr(name, '~'); }

}  // namespace

int fail(int error, std::string text) {
  described_error = text.empty() ? kSuccess : error;
  description[text.copy(description, kLongestText - 1)] = 0;
  return last_error = error;
}

const char* text_of(int error) { return error && error == described_error ? description : known(error).text; }

void raise_error(int error) {
  last_error = kSuccess;
  if (error == kNotSupported) C10_THROW_ERROR(NotImplementedError, text_of(error));
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, error, std::string("CUDA error: ") + text_of(error));
}

namespace {

int call_quietly(const char* name, std::initializer_list<int64_t> arguments) {
  if (!Py_IsInitialized()) return kSuccess;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);  // Memory is freed while exceptions propagate.
  PyObject* numbers = PyTuple_New(arguments.size());
  for (size_t i = 0; i < arguments.size(); i++) PyTuple_SET_ITEM(numbers, i, PyLong_FromLongLong(arguments.begin()[i]));
  int error = kNotSupported;
  const char* text = "the call was interrupted";
  PyObject* answer = PyObject_CallFunction(python, "sN", name, numbers);
  if (answer) PyArg_ParseTuple(answer, "iy", &error, &text);
  // It cannot pass through the extension, so Python raises it anew once the extension has returned.
  if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
  PyErr_Clear();
  if (error) fail(error, text);
  Py_XDECREF(answer);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return error;
}

}  // namespace

// An error that is merely returned may go unread, or meet a macro that calls exit().
int call_python(const char* name, std::initializer_list<int64_t> arguments) {
  int error = call_quietly(name, arguments);
  if (error == kNotSupported && may_throw && !cleans_up(name)) raise_error(error);
  return error;
}

extern "C" {

EXPORT void bridge_connect(PyObject* function) { python = Py_NewRef(function); }
EXPORT void bridge_may_throw(bool value) { may_throw = value; }

// The body of each function that an extension imports and the bridge lacks. A C++ function cannot return an error.
EXPORT int64_t bridge_missing(const char* name, bool is_cpp) {
  call_quietly("missing", {int64_t(name)});
  if ((may_throw || is_cpp) && !cleans_up(name)) raise_error(kNotSupported);
  return kNotSupported;
}

// The dlopen of a library with a cudart of its own, which must not hand our addresses to a real GPU.
EXPORT void* bridge_open(const char* library, const char* name, int flags) {
  if (!name || !strstr(name, "libcuda.so")) return dlopen(name, flags);
  call_quietly("driver_opened", {int64_t(library)});
  return nullptr;
}

EXPORT int cudaGetLastError() { return std::exchange(last_error, kSuccess); }
EXPORT int cudaPeekAtLastError() { return last_error; }
EXPORT const char* cudaGetErrorString(int error) { return text_of(error); }
EXPORT const char* cudaGetErrorName(int error) { return known(error).name; }
}

}  // namespace bridge
