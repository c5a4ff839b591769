// Screens the results of each outermost operator, on every Python thread, and calls Python only where a
// non-finite value is new or carries a birth. Unlike a torch mode, it leaves fused paths and Dynamo alone.
#include "origins.h"  // Python.h comes first.

#include <ATen/SequenceNumber.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <pthread.h>

#include "storages.h"

namespace numerics {
namespace {

// How an operator treats its arguments; operators.py has the same numbers and the lists.
enum Trait : int {
  kIgnored = 1, kAllocates = 2, kOverwritesSelf = 4, kIgnoresSelf = 8, kIgnoresOther = 16,
  kExposes = 32, kInitialised = 64,
};

struct Operator {
  c10::FunctionSchema schema;
  int traits;
};

struct Operand {
  at::Tensor tensor;
  const char* name = "";
  int position = -1;  // In a list of tensors.
  bool readable = false, read = true, written = false, uninitialised = false;
  int kinds = -1;  // Not yet scanned.
  Marks marks;
  std::optional<std::string> before;  // The elements of a small input that the call overwrites.
};
using Operands = std::vector<Operand>;
using Numbers = c10::SmallVector<std::pair<const char*, double>, 4>;

struct Call : at::ObserverContext {
  const Operator* op = nullptr;  // With none, only the origins of nodes are kept.
  uint64_t first_node = at::sequence_number::peek();
  int exceptions = std::uncaught_exceptions();
  Operands inputs;
  Numbers numbers;
};

constexpr size_t kKeptBeforeWrite = 64 << 10;

// Never destroyed: threads may outlive static destructors.
auto& storages = *new Storages;
auto& origins = *new Origins;
auto& traits_by_name = *new std::unordered_map<std::string, int>;
PyObject *on_call, *on_gpu_read, *on_fault;
std::vector<at::CallbackHandle> handles;
std::atomic<bool> watching = false;
std::atomic<int> backward_passes = 0;
thread_local bool inside_operator = false;
thread_local int pauses = 0;
thread_local std::pair<uint64_t, uint64_t> last_node;  // Its forward thread and sequence number.

// Holds the GIL, and sets aside an exception that is on its way through torch.
struct Python {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  Python() { PyErr_Fetch(&type, &value, &traceback); }
  ~Python() {
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(state);
  }
};

int raise_again(void* error) {
  PyErr_SetObject(PyExceptionInstance_Class(static_cast<PyObject*>(error)), static_cast<PyObject*>(error));
  Py_DECREF(static_cast<PyObject*>(error));
  return -1;
}

// Our functions catch their own faults. What is left, such as Ctrl-C or a timeout, belongs to the test.
bool succeeded(PyObject* result) {
  if (result) {
    const bool value = result != Py_False;
    Py_DECREF(result);
    return value;
  }
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  Py_AddPendingCall(raise_again, error);
  return false;
}

// Python hides reads of a real GPU from the other checks, and forbids them during graph capture.
struct GpuReads {
  bool begun = false, allowed = true;
  void cover(const Operands& operands) {
    if (begun || std::none_of(operands.begin(), operands.end(), [](const Operand& operand) {
          return operand.readable && on_real_gpu(operand.tensor);
        }))
      return;
    Python python;
    begun = true;
    allowed = succeeded(PyObject_CallOneArg(on_gpu_read, Py_True));
  }
  ~GpuReads() {
    if (!begun) return;
    Python python;
    succeeded(PyObject_CallOneArg(on_gpu_read, Py_False));
  }
};

const Operator& operator_of(const at::RecordFunction& record, const c10::OperatorName& name) {
  thread_local std::unordered_map<c10::OperatorName, Operator> known;
  auto found = known.find(name);
  // A library may define a name again, with other arguments.
  if (found != known.end() && name.name.starts_with("aten::")) return found->second;
  auto traits = traits_by_name.find(name.name);
  if (traits == traits_by_name.end()) traits = traits_by_name.find(name.name.substr(0, name.name.find(':')));
  Operator op{*record.operator_schema(), traits == traits_by_name.end() ? 0 : traits->second};
  return known.insert_or_assign(name, std::move(op)).first->second;
}

void add_tensors(Operands& operands, const c10::IValue& value, Operand operand) {
  if (value.isTensor() && value.toTensor().defined()) {
    operand.tensor = value.toTensor();
    operand.readable = is_readable(operand.tensor);
    operands.push_back(std::move(operand));
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) {
      operand.position++;
      if (item.isTensor()) add_tensors(operands, item, operand);
    }
  }
}

void add_numbers(Numbers& numbers, const c10::IValue& value, const char* name) {
  if (value.isDouble()) numbers.emplace_back(name, value.toDouble());
  else if (value.isInt()) numbers.emplace_back(name, value.toInt());
  else if (value.isBool()) numbers.emplace_back(name, value.toBool());
  else if (value.isComplexDouble()) numbers.emplace_back(name, value.toComplexDouble().real() + value.toComplexDouble().imag());
  else if (value.isList())
    for (const auto& item : value.toListRef())
      if (item.isDouble()) numbers.emplace_back(name, item.toDouble());
}

int scanned(Operand& operand) {
  if (operand.kinds < 0) operand.kinds = operand.readable ? kinds_of(operand.tensor) : 0;
  return operand.kinds;
}

void load_marks(Operand& operand) {
  if (!operand.readable) return;
  Marks& marks = operand.marks = storages.get(operand.tensor);
  if (marks.written == Written::kAll) return;
  if (marks.first_bytes != first_bytes(operand.tensor)) storages.set(operand.tensor, marks = {marks.tag});
  else operand.uninitialised = marks.written_bytes < std::min(bytes_in(operand.tensor), span(operand.tensor));
}

// False if an argument is a wrapper: its own operators, further in, are then the calls.
bool gather_inputs(Call& call, c10::ArrayRef<const c10::IValue> stack) {
  const auto& arguments = call.op->schema.arguments();
  const int traits = call.op->traits;
  if (stack.size() < arguments.size()) return false;
  const auto* values = stack.end() - arguments.size();
  bool ignores_self = traits & (kOverwritesSelf | kIgnoresSelf);
  for (size_t i = 0; i < arguments.size(); i++) {
    add_numbers(call.numbers, values[i], arguments[i].name().c_str());
    if (arguments[i].name() == "beta" && i > 2 && values[i].isScalar() && values[i].toScalar().equal(0))
      ignores_self = true;  // As in baddbmm(empty, a, b, beta=0).
  }
  for (size_t i = 0; i < arguments.size(); i++) {
    const auto* alias = arguments[i].alias_info();
    Operand operand{.name = arguments[i].name().c_str(), .written = alias && alias->isWrite()};
    operand.read = !(arguments[i].is_out() || (i == 0 ? ignores_self : traits & kIgnoresOther));
    add_tensors(call.inputs, values[i], std::move(operand));
  }
  return std::none_of(call.inputs.begin(), call.inputs.end(), [](auto& x) { return is_wrapper(x.tensor); });
}

void look_before_writes(Call& call) {
  if (std::none_of(call.inputs.begin(), call.inputs.end(), [](auto& x) { return x.written; })) return;
  GpuReads reads;
  reads.cover(call.inputs);
  if (!reads.allowed) return;
  for (Operand& input : call.inputs) {
    if (!input.readable) continue;
    const auto shares_memory = [&](const Operand& other) {
      return other.written && other.readable && other.tensor.storage().is_alias_of(input.tensor.storage());
    };
    if (!input.written && (call.inputs.size() > 8 || std::none_of(call.inputs.begin(), call.inputs.end(), shares_memory)))
      continue;
    load_marks(input);
    input.kinds = input.read || input.marks.tag ? kinds_of(input.tensor) : 0;
    if (input.read && span(input.tensor) <= kKeptBeforeWrite) input.before = copy_span(input.tensor);
    else input.before = "";
  }
}

void update_marks(Operand& output, Written source) {
  Marks& marks = output.marks;
  if (!output.written || (!output.read && covers_storage(output.tensor))) {
    marks = {marks.tag, source};
  } else if (marks.written != Written::kAll) {
    marks.written = Written::kPart;
    if (!output.read) marks.written_bytes += bytes_in(output.tensor);
    if (marks.written_bytes >= output.tensor.storage().nbytes()) marks = {marks.tag};
  }
  if (marks.written != Written::kAll) marks.first_bytes = first_bytes(output.tensor);
  storages.set(output.tensor, marks);
}

PyObject* to_python(c10::IntArrayRef numbers) {
  PyObject* tuple = PyTuple_New(numbers.size());
  for (size_t i = 0; tuple && i < numbers.size(); i++) PyTuple_SET_ITEM(tuple, i, PyLong_FromLong(numbers[i]));
  return tuple;
}

PyObject* to_python(const Operand& operand) {
  const at::Tensor& tensor = operand.tensor;
  auto* handle = PyCapsule_New(new Operand(operand), nullptr, [](PyObject* capsule) {
    delete static_cast<Operand*>(PyCapsule_GetPointer(capsule, nullptr));
  });
  const bool readable = operand.readable;
  return Py_BuildValue("sisNsiliiiiN", operand.name, operand.position, c10::toString(tensor.scalar_type()),
                       to_python(readable ? tensor.sizes() : c10::IntArrayRef{}), tensor.device().str().c_str(),
                       operand.kinds, operand.marks.tag, readable, operand.read, operand.uninitialised,
                       readable && covers_storage(tensor), handle);
}

PyObject* to_python(const std::pair<const char*, double>& number) {
  return Py_BuildValue("sd", number.first, number.second);
}

template <typename Items>
PyObject* to_list(const Items& items) {
  PyObject* list = PyList_New(items.size());
  for (size_t i = 0; list && i < items.size(); i++) PyList_SET_ITEM(list, i, to_python(items[i]));
  return list;
}

void screen(Call& call, c10::ArrayRef<c10::IValue> stack) {
  const int traits = call.op->traits;
  Operands returned, outputs;
  const size_t returns = std::min(stack.size(), call.op->schema.returns().size());
  for (const auto& value : stack.slice(stack.size() - returns)) add_tensors(returned, value, {});
  for (const Operand& input : call.inputs)
    if (input.written && is_readable(input.tensor)) outputs.emplace_back(input).readable = true;
  const bool writes = !outputs.empty();
  for (Operand& output : returned) {
    if (output.readable && (traits & kInitialised)) storages.set(output.tensor, {});
    if (!output.readable || std::none_of(call.inputs.begin(), call.inputs.end(), [&](const Operand& input) {
          return (input.readable || input.written) && output.tensor.is_alias_of(input.tensor);
        }))
      outputs.push_back(std::move(output));
  }
  if (outputs.empty() && !returned.empty() && !(traits & kExposes)) return;  // Only views.

  GpuReads reads;
  reads.cover(call.inputs);
  reads.cover(outputs);
  if (!reads.allowed) return;
  bool tagged = false, uninitialised = false;
  Written source = traits & kAllocates ? Written::kNothing : Written::kAll;
  for (Operand& input : call.inputs) {
    if (!input.before && input.read) load_marks(input);
    tagged |= input.marks.tag != 0;
    if (!input.read || !input.uninitialised) continue;
    uninitialised = true;
    if (input.marks.written == Written::kNothing && !(writes && input.written)) source = Written::kNothing;
  }
  // A copy from a real GPU to pinned memory has only arrived once a read has waited for the stream.
  if (reads.begun && std::any_of(outputs.begin(), outputs.end(), [](auto& x) { return x.tensor.is_cpu(); }))
    for (Operand& input : call.inputs) scanned(input);
  int made = 0;
  for (Operand& output : outputs) {
    output.kinds = source == Written::kNothing ? 0 : -1;
    output.before.reset();
    if (!output.readable || !is_inexact(output.tensor) || !output.tensor.numel()) {
      output.kinds = 0;
      continue;
    }
    made |= scanned(output);
    update_marks(output, uninitialised && output.kinds ? Written::kNothing : source);
  }
  if (!tagged && (!made || uninitialised)) return;

  int given = 0;
  for (Operand& input : call.inputs) {
    if (input.read || input.before) given |= input.read * scanned(input);
    else input.kinds = 0;
  }
  for (auto [_, number] : call.numbers) given |= std::isnan(number) ? kNan : std::isinf(number) * kPlusInf;
  const bool is_new = made & kNan ? !(given & kNan) : !given;
  if (!tagged && !is_new && !backward_passes) return;  // Such as a mask on its way to a softmax.
  Python python;
  succeeded(PyObject_CallFunction(on_call, "sNNN", call.op->schema.name().c_str(), to_list(call.inputs),
                                  to_list(outputs), to_list(call.numbers)));
}

template <typename Work>
void guarded(Work work) {
  try {
    work();
  } catch (const std::exception& error) {
    Python python;
    succeeded(PyObject_CallFunction(on_fault, "y", error.what()));
  }
}

void record_origin(uint64_t first, uint64_t end) {
  Python python;
  origins.record(at::RecordFunction::currentThreadId(), first, end);
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& record) {
  // Threads that Python does not know work for an operator or a process group.
  if (inside_operator || !watching || !PyGILState_GetThisThreadState()) return nullptr;
  const auto name = record.operator_name();
  if (!name) {  // A custom Function's `apply` brings the number of its node.
    if (record.seqNr() >= 0) record_origin(record.seqNr(), record.seqNr() + 1);
    return nullptr;
  }
  auto call = std::make_unique<Call>();
  bool is_call = true;
  inside_operator = true;
  if (!pauses) guarded([&] {
    const Operator& op = operator_of(record, *name);
    if (op.traits & kIgnored) return;
    call->op = &op;
    if ((is_call = gather_inputs(*call, record.inputs()))) look_before_writes(*call);
  });
  inside_operator = is_call;
  if (!is_call) call->op = nullptr;
  return call;
}

void leave(const at::RecordFunction& record, at::ObserverContext* context) {
  auto* call = static_cast<Call*>(context);
  if (!call) return;
  if (watching && std::uncaught_exceptions() == call->exceptions) guarded([&] {
    if (auto end = at::sequence_number::peek(); end != call->first_node) record_origin(call->first_node, end);
    if (call->op) screen(*call, record.outputs());
  });
  inside_operator = false;
}

void note_node(const at::RecordFunction& record, at::ObserverContext* = nullptr) {
  last_node = {record.forwardThreadId(), record.seqNr()};
}

Operand& operand_in(PyObject* capsule) { return *static_cast<Operand*>(PyCapsule_GetPointer(capsule, nullptr)); }

template <PyObject* (*function)(PyObject*)>
PyObject* exposed(PyObject*, PyObject* argument) {
  try {
    return function(argument);
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

PyObject* install(PyObject* arguments) {
  PyObject *traits, *name, *value;
  int simulated;
  if (!PyArg_ParseTuple(arguments, "O!pOOOOO", &PyDict_Type, &traits, &simulated, &origins.module_call,
                        &origins.test_call, &on_call, &on_gpu_read, &on_fault))
    return nullptr;
  Py_INCREF(arguments);  // A thread may still be in a callback when we are removed.
  cuda_is_simulated = simulated;
  for (Py_ssize_t at = 0; PyDict_Next(traits, &at, &name, &value);)
    traits_by_name[PyUnicode_AsUTF8(name)] = PyLong_AsLong(value);
  pthread_atfork(nullptr, nullptr, [] { watching = false; });
  Py_RETURN_NONE;
}

PyObject* watch(PyObject* on) {
  for (auto handle : std::exchange(handles, {})) at::removeCallback(handle);
  storages.forget_tags();
  if (!(watching = on == Py_True)) Py_RETURN_NONE;
  handles.push_back(at::addGlobalCallback(
      at::RecordFunctionCallback(enter, leave).needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION})));
  // Asking for a node's inputs would add references, and so turn each gradient's move into a copy.
  const auto enter_node = [](const at::RecordFunction& record) -> std::unique_ptr<at::ObserverContext> {
    note_node(record);
    return nullptr;
  };
  handles.push_back(at::addGlobalCallback(
      at::RecordFunctionCallback(enter_node, note_node).scopes({at::RecordScope::BACKWARD_FUNCTION})));
  Py_RETURN_NONE;
}

PyObject* add_pause(PyObject* change) { return PyLong_FromLong(pauses += PyLong_AsLong(change)); }

PyObject* count_backward(PyObject* change) { return PyLong_FromLong(backward_passes += PyLong_AsLong(change)); }

PyObject* origin(PyObject* number) {
  const uint64_t sequence = PyLong_AsUnsignedLongLongMask(number);
  return origins.find(last_node.second == sequence ? last_node.first : 0, sequence);
}

// Takes `Tensor._cdata`.
PyObject* describe(PyObject* address) {
  auto impl = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
      static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(address)));
  Operands operands;
  add_tensors(operands, at::Tensor(std::move(impl)), {});
  Operand& operand = operands.at(0);
  GpuReads reads;
  reads.cover(operands);
  operand.readable &= reads.allowed;
  load_marks(operand);
  scanned(operand);
  return to_python(operand);
}

// The bytes and strides of an operand as the call found it; None if it was too large to keep.
PyObject* elements(PyObject* capsule) {
  const Operand& operand = operand_in(capsule);
  if (operand.before && operand.before->empty()) Py_RETURN_NONE;
  GpuReads reads;
  reads.cover({operand});
  const std::string bytes = operand.before ? *operand.before : copy_span(operand.tensor);
  return Py_BuildValue("NN", PyBytes_FromStringAndSize(bytes.data(), bytes.size()), to_python(operand.tensor.strides()));
}

PyObject* set_tag(PyObject* arguments) {
  PyObject* capsule;
  long tag;
  if (!PyArg_ParseTuple(arguments, "Ol", &capsule, &tag)) return nullptr;
  const at::Tensor& tensor = operand_in(capsule).tensor;
  Marks marks = storages.get(tensor);
  marks.tag = tag;
  storages.set(tensor, std::move(marks));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"install", exposed<install>, METH_VARARGS}, {"watch", exposed<watch>, METH_O},
    {"pause", exposed<add_pause>, METH_O},           {"count_backward", exposed<count_backward>, METH_O},
    {"origin", exposed<origin>, METH_O},         {"describe", exposed<describe>, METH_O},
    {"elements", exposed<elements>, METH_O},     {"set_tag", exposed<set_tag>, METH_VARARGS},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gpucheck_screen", nullptr, -1, methods};

}  // namespace
}  // namespace numerics

PyMODINIT_FUNC PyInit_gpucheck_screen() { return PyModule_Create(&numerics::definition); }
