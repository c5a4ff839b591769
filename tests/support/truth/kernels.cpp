// Shows Python each kernel of the simulated GPU, and lets it run that kernel again.
#include <vector>

#include "simulator_kernels.h"  // Generated: it includes the simulator's kernels.h.

namespace {
using namespace simulator;

// For each tensor: its storage's address, its own, its item size and rank, then each size and stride.
using Numbers = std::vector<int64_t>;
void (*tell)(const char* name, bool is_done, const int64_t* numbers, size_t count);
thread_local const KernelCall* running;

Numbers describe(const Stack& values, bool on_device) {
  Numbers numbers;
  for (const IValue& value : values) {
    each_tensor(value, [&](const Tensor& tensor) {
      if (tensor.is_cuda() != on_device || !tensor.has_storage() || !tensor.numel() || !tensor.storage().data()) return;
      numbers.insert(numbers.end(), {int64_t(tensor.storage().data()), int64_t(tensor.const_data_ptr()),
                                     int64_t(tensor.itemsize()), tensor.dim()});
      for (int64_t i = 0; i < tensor.dim(); i++) numbers.insert(numbers.end(), {tensor.size(i), tensor.stride(i)});
    });
  }
  return numbers;
}

void watch(const KernelCall& call, function_ref<void()> run) {
  auto show = [&](bool is_done, const Stack& values) {
    Numbers numbers = describe(values, true);
    running = &call;
    tell(call.schema.name().c_str(), is_done, numbers.data(), numbers.size());
  };
  show(false, call.arguments);
  run();
  show(true, call.results);
}

// The kernel may resize it, or give it other memory.
Tensor alias_of(const Tensor& host) {
  if (!host.has_storage() || !host.dim()) return host;
  Storage storage(Storage::use_byte_size_t(), host.storage().nbytes(), DataPtr(host.storage().mutable_data(), kCPU),
                  GetAllocator(kCPU), true);
  Tensor alias = host.alias();
  alias.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  return alias;
}

}  // namespace

extern "C" {

bool truth_has_sparse() {
  for (const IValue& value : running->arguments)
    for (const IValue& item : value.isList() ? value.toListRef() : ArrayRef<IValue>(value))
      if (item.isTensor() && is_sparse(item.toTensor())) return true;
  return false;
}

void truth_watch(decltype(tell) callback) { watch_kernels(watch, (tell = callback) != nullptr); }

// Runs the kernel that is about to run, on the same memory. Its results last until the next call. -1 if it raises.
int64_t truth_try(const int64_t** first) {
  static auto& stack = *new Stack;
  static Numbers numbers;
  InsideKernel inside;
  stack = running->on_host;
  try {
    for (IValue& value : stack)
      if (value.isTensor() && value.toTensor().defined()) value = alias_of(value.toTensor());
    Stack kept = stack;  // torch 2.11 drops a kernel's `out` arguments before it returns them.
    running->run_on(stack);
  } catch (const std::exception&) {
    return -1;
  }
  numbers = describe(stack, false);
  if (stack.size() == 1 && stack[0].isScalar()) {  // As from item() or equal(), shown as 16 bytes.
    static c10::complex<double> scalar;
    scalar = stack[0].toScalar().toComplexDouble();
    numbers = {0, int64_t(&scalar), sizeof scalar, 0};
  }
  *first = numbers.data();
  return numbers.size();
}
}
