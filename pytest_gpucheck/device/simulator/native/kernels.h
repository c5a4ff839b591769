// What other units see of the kernels that stand in for CUDA's. kernels.cpp defines them.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include "errors.h"

namespace c10 {
class OperatorHandle;
}

namespace simulator {
using at::Tensor;
using torch::jit::Stack;

// What happens inside a kernel is no business of autograd's, autocast's, the tracer's or an observer's.
struct InsideKernel {
  impl::ExcludeDispatchKeyGuard plain{autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset |
                                      DispatchKeySet(DispatchKey::Tracer)};
  at::DisableRecordFunctionGuard unobserved;
  bool was_inside = std::exchange(is_inside, true);
  ~InsideKernel() { is_inside = was_inside; }

  static inline thread_local bool is_inside = false;
};

inline bool is_sparse(const Tensor& tensor) {
  return tensor.key_set().has_any(DispatchKeySet({DispatchKey::Sparse, DispatchKey::SparseCsr}));
}

// The dense tensors that hold a sparse one: its indices, and then its values.
SmallVector<Tensor, 3> parts_of(const Tensor& sparse);

// Visits dense tensors. A list is known by its items, since TorchScript gives its lists types of its own.
template <class Visit>
void each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor() && is_sparse(value.toTensor())) {
    for (const Tensor& part : parts_of(value.toTensor())) visit(part);
  } else if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
  }
}

struct KernelCall {
  enum Phase { kEager, kCapture, kReplay };  // What a kernel writes during a capture is undone at its end.

  const OperatorHandle& op;
  const FunctionSchema& schema;
  Stream stream;
  Phase phase;
  const Stack& arguments;  // As the caller gave them. A replay has only addresses, so there they are `on_host`.
  const Stack& on_host;    // The same, with CPU tensors over the same bytes.
  const Stack& results;    // Filled by `run`, in device memory. In a replay, CPU tensors over those bytes.
  // Runs the CPU's kernel, with this call's random numbers, on other CPU arguments, and leaves its results there.
  function_ref<void(Stack&)> run_on;
  function_ref<std::function<void(Stack&)>()> detached;  // Makes a `run_on` that outlives the call.
  bool waits = false;                                    // The host waits for its stream afterwards.
};

// It must call `run` once, and let its exceptions pass. Hold an InsideKernel while using torch's operators.
using KernelWatcher = void (*)(const KernelCall& call, function_ref<void()> run);

// Views, `empty` and composite operators have no kernel of their own, and are not seen.
void watch_kernels(KernelWatcher watcher, bool watches);

}  // namespace simulator
