// In C, since CPython's internal headers are not valid C++.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

#include "frames.h"

const void* innermost_frame(void) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  if (!thread) return NULL;
#if PY_VERSION_HEX >= 0x030D0000
  return thread->current_frame;
#elif PY_VERSION_HEX >= 0x030B0000
  return thread->cframe->current_frame;
#else
  return thread->frame;
#endif
}

static void describe(PyCodeObject* code, int instruction, struct PythonFrame* out) {
  *out = (struct PythonFrame){
      code, code->co_filename, code->co_name, code->co_linetable, code->co_firstlineno, instruction * 2};
}

const void* read_frame(const void* opaque, struct PythonFrame* out) {
#if PY_VERSION_HEX >= 0x030B0000
  _PyInterpreterFrame* frame = (_PyInterpreterFrame*)opaque;
  out->code = NULL;
#if PY_VERSION_HEX >= 0x030C0000
  if (frame->owner >= FRAME_OWNED_BY_CSTACK) return frame->previous;
#endif
  if (_PyFrame_IsIncomplete(frame)) return frame->previous;
#if PY_VERSION_HEX >= 0x030D0000
  describe(_PyFrame_GetCode(frame), _PyInterpreterFrame_LASTI(frame), out);
#else
  describe(frame->f_code, _PyInterpreterFrame_LASTI(frame), out);
#endif
  return frame->previous;
#else
  const PyFrameObject* frame = opaque;
  describe(frame->f_code, frame->f_lasti, out);
  return frame->f_back;
#endif
}

int line_of(const struct PythonFrame* frame) {
  int line = PyCode_Addr2Line((PyCodeObject*)frame->code, frame->offset);
  return line > 0 ? line : frame->first_line;
}

size_t copy_text(const void* text, wchar_t* out, size_t capacity) {
  PyObject* string = (PyObject*)text;
  size_t length = Py_MIN((size_t)PyUnicode_GET_LENGTH(string), capacity);
  for (size_t i = 0; i < length; i++) out[i] = PyUnicode_READ_CHAR(string, i);
  return length;
}
