// One running operator: its tensors, what they held before it wrote to them, and their form for Python.
#pragma once
#include "python.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "storages.h"

namespace numerics {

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
inline auto& storages = *new Storages;
inline auto& traits_by_name = *new std::unordered_map<std::string, int>;
inline PyObject* on_gpu_read;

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

inline const Operator& operator_of(const at::RecordFunction& record, const c10::OperatorName& name) {
  thread_local std::unordered_map<c10::OperatorName, Operator> known;
  auto found = known.find(name);
  // A library may define a name again, with other arguments.
  if (found != known.end() && name.name.starts_with("aten::")) return found->second;
  auto traits = traits_by_name.find(name.name);
  if (traits == traits_by_name.end()) traits = traits_by_name.find(name.name.substr(0, name.name.find(':')));
  Operator op{*record.operator_schema(), traits == traits_by_name.end() ? 0 : traits->second};
  return known.insert_or_assign(name, std::move(op)).first->second;
}

inline void add_tensors(Operands& operands, const c10::IValue& value, Operand operand) {
  if (value.isTensor() && value.toTensor().defined()) {
    operand.tensor = stored_elements(value.toTensor());
    operand.readable = is_readable(operand.tensor);
    operands.push_back(std::move(operand));
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) {
      operand.position++;
      if (item.isTensor()) add_tensors(operands, item, operand);
    }
  }
}

inline void add_numbers(Numbers& numbers, const c10::IValue& value, const char* name) {
  if (value.isDouble()) numbers.emplace_back(name, value.toDouble());
  else if (value.isInt()) numbers.emplace_back(name, value.toInt());
  else if (value.isBool()) numbers.emplace_back(name, value.toBool());
  else if (value.isComplexDouble()) numbers.emplace_back(name, std::abs(value.toComplexDouble()));
  else if (value.isList())
    for (const auto& item : value.toListRef())
      if (item.isDouble()) numbers.emplace_back(name, item.toDouble());
}

inline int scanned(Operand& operand) {
  if (operand.kinds < 0) operand.kinds = operand.readable ? kinds_of(operand.tensor) : 0;
  return operand.kinds;
}

inline void load_marks(Operand& operand) {
  if (!operand.readable) return;
  Marks& marks = operand.marks = storages.get(operand.tensor);
  if (marks.written == Written::kAll) return;
  if (marks.first_bytes != first_bytes(operand.tensor)) storages.set(operand.tensor, marks = {marks.tag});
  else operand.uninitialised = marks.written_bytes < std::min(bytes_in(operand.tensor), span(operand.tensor));
}

// False if an argument is a wrapper: its own operators, further in, are then the calls.
inline bool gather_inputs(Call& call, c10::ArrayRef<const c10::IValue> stack) {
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
    // The schemas of the normalisations do not say that they update their running statistics.
    operand.written |= arguments[i].name().starts_with("running_") && call.op->schema.name().starts_with("aten::") &&
                       call.op->schema.name().find("backward") == std::string::npos;
    operand.read = !(arguments[i].is_out() || (i == 0 ? ignores_self : traits & kIgnoresOther));
    add_tensors(call.inputs, values[i], std::move(operand));
  }
  return std::none_of(call.inputs.begin(), call.inputs.end(), [](auto& x) { return is_wrapper(x.tensor); });
}

inline void look_before_writes(Call& call) {
  if (std::none_of(call.inputs.begin(), call.inputs.end(), [](auto& x) { return x.written; })) return;
  GpuReads reads;
  reads.cover(call.inputs);
  if (!reads.allowed) return;
  for (Operand& input : call.inputs) {
    if (!input.readable) continue;
    const auto shares_memory = [&](const Operand& other) {
      return other.written && other.readable && other.tensor.storage().is_alias_of(input.tensor.storage());
    };
    const bool few = call.inputs.size() <= 8;  // An optimizer's lists would make this quadratic.
    if (!input.written && !(few && std::any_of(call.inputs.begin(), call.inputs.end(), shares_memory))) continue;
    load_marks(input);
    // A schema cannot say that a custom operator only writes, but `torch.empty` does.
    if (input.marks.written == Written::kNothing && !call.op->schema.name().starts_with("aten::")) input.read = false;
    input.kinds = input.read || input.marks.tag ? kinds_of(input.tensor) : 0;
    if (input.read && span(input.tensor) <= kKeptBeforeWrite) input.before = copy_span(input.tensor);
    else input.before = "";
  }
}

// A collective fills its outputs after it has returned.
inline void assume_filled(c10::ArrayRef<const c10::IValue> arguments) {
  Operands operands;
  for (const auto& argument : arguments) add_tensors(operands, argument, {});
  for (const Operand& operand : operands)
    if (operand.readable) storages.set(operand.tensor, {storages.get(operand.tensor).tag});
}

inline void update_marks(Operand& output, Written source) {
  Marks& marks = output.marks;
  if (!output.written || (!output.read && covers_storage(output.tensor))) {
    marks = {marks.tag, source};
  } else if (marks.written != Written::kAll) {
    if (marks.written == Written::kNothing) marks.written = Written::kPart;
    if (!output.read) marks.written_bytes += bytes_in(output.tensor);
    if (marks.written_bytes >= output.tensor.storage().nbytes()) marks = {marks.tag};
  }
  if (marks.written != Written::kAll) marks.first_bytes = first_bytes(output.tensor);
  storages.set(output.tensor, marks);
}

// After a scatter into uninitialised memory, or the like. We do not read the indices, so we count the source.
inline void update_merged_marks(Operand& output, const Operands& inputs) {
  Marks marks{output.marks.tag, Written::kPerhapsAll};
  if (inputs[0].uninitialised) {
    marks.written_bytes = inputs[0].marks.written_bytes;
    for (const Operand& input : inputs)
      if (input.readable && !input.uninitialised && is_inexact(input.tensor)) marks.written_bytes += bytes_in(input.tensor);
  }
  if (marks.written_bytes >= output.tensor.storage().nbytes()) marks = {marks.tag};
  else marks.first_bytes = first_bytes(output.tensor);
  storages.set(output.tensor, output.marks = marks);
}

inline PyObject* to_python(c10::IntArrayRef numbers) {
  PyObject* tuple = PyTuple_New(numbers.size());
  for (size_t i = 0; tuple && i < numbers.size(); i++) PyTuple_SET_ITEM(tuple, i, PyLong_FromLong(numbers[i]));
  return tuple;
}

inline PyObject* to_python(const Operand& operand) {
  const at::Tensor& tensor = operand.tensor;
  auto* handle = PyCapsule_New(new Operand(operand), nullptr, [](PyObject* capsule) {
    delete static_cast<Operand*>(PyCapsule_GetPointer(capsule, nullptr));
  });
  const bool readable = operand.readable;
  return Py_BuildValue("sisNsiliiiiiN", operand.name, operand.position, c10::toString(tensor.scalar_type()),
                       to_python(readable ? tensor.sizes() : c10::IntArrayRef{}), tensor.device().str().c_str(),
                       operand.kinds, operand.marks.tag, readable, operand.read, operand.uninitialised,
                       operand.marks.written == Written::kPerhapsAll, readable && covers_storage(tensor), handle);
}

inline PyObject* to_python(const std::pair<const char*, double>& number) {
  return Py_BuildValue("sd", number.first, number.second);
}

template <typename Items>
PyObject* to_list(const Items& items) {
  PyObject* list = PyList_New(items.size());
  for (size_t i = 0; list && i < items.size(); i++) PyList_SET_ITEM(list, i, to_python(items[i]));
  return list;
}

}  // namespace numerics
