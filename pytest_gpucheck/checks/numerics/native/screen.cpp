// Screens the results of each outermost operator, on every Python thread, and calls Python only where a
// non-finite value is new or carries a birth. Unlike a torch mode, it leaves fused paths and Dynamo alone.
#include "python.h"  // Python.h comes first.

#include <pthread.h>

#include "calls.h"
#include "origins.h"

namespace numerics {
namespace {

// Never destroyed: threads may outlive static destructors.
auto& origins = *new Origins;
PyObject *on_call, *on_fault;
std::vector<at::CallbackHandle> handles;
std::atomic<bool> watching = false;
std::atomic<int> backward_passes = 0;
thread_local bool inside_operator = false;
thread_local int pauses = 0;
thread_local std::pair<uint64_t, uint64_t> last_node;  // Its forward thread and sequence number.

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
  bool tagged = false, uninitialised = false, holds_junk = false;
  Written source = traits & kAllocates ? Written::kNothing : Written::kAll;
  for (Operand& input : call.inputs) {
    if (!input.before && input.read) load_marks(input);
    tagged |= input.marks.tag != 0;
    if (!input.read || !input.uninitialised) continue;
    uninitialised = true;
    holds_junk |= input.marks.written != Written::kPerhapsAll;
    if (input.marks.written == Written::kNothing && !(writes && input.written)) source = Written::kNothing;
  }
  const bool merges = uninitialised && (traits & kMerges);
  if (merges) source = Written::kAll;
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
    if (merges) update_merged_marks(output, call.inputs);
    else update_marks(output, uninitialised && output.kinds ? Written::kNothing : source);
  }
  if (!tagged && (!made || holds_junk)) return;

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
    if (op.traits & kCollective) assume_filled(record.inputs());
    if (op.traits & (kIgnored | kCollective)) return;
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
