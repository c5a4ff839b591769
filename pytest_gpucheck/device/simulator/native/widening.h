// Runs a CPU kernel in a wider type than the call's, for the types that only CUDA's kernel has.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "effects.h"
#include "host_view.h"

namespace simulator {

// Runs on CPU tensors. The stack holds this call's arguments and nothing else.
using HostKernel = void (*)(const OperatorHandle&, Stack*);

inline TypePtr unless_none(const TypePtr& type) {
  auto* optional = type->castRaw<OptionalType>();
  return optional ? optional->getElementType() : type;
}

inline bool is_a_dtype(const Argument& argument) { return unless_none(argument.real_type())->kind() == TypeKind::ScalarTypeType; }

inline void run_cpu_kernel(const OperatorHandle& op, Stack* stack) {
  DispatchKeySet keys(DispatchKey::CPU);
  auto add_layout = [&](const IValue& value) {
    if (value.isTensor() && is_sparse(value.toTensor()))
      keys = keys.add(value.toTensor().is_sparse() ? DispatchKey::SparseCPU : DispatchKey::SparseCsrCPU);
  };
  for (const IValue& value : *stack) {
    add_layout(value);
    if (value.isList()) std::ranges::for_each(value.toListRef(), add_layout);
  }
  op.redispatchBoxed(keys, stack);
}

inline ScalarType half_to_float(ScalarType type) {
  return type == kHalf || type == kBFloat16 ? kFloat : type == kComplexHalf ? kComplexFloat : type;
}

// Results come back in the type that `dtype` asks for, or else in that of the first argument that was widened.
inline void run_widened(const OperatorHandle& op, Stack* stack, function_ref<ScalarType(ScalarType)> widen,
                        HostKernel kernel = run_cpu_kernel) {
  std::optional<ScalarType> narrow, asked_for;
  bool is_promoted = false;
  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < stack->size(); i++) {
    const Argument& argument = op.schema().arguments()[i];
    IValue& value = (*stack)[i];
    if (value.isInt() && is_a_dtype(argument)) {
      asked_for = value.toScalarType();
      value = widen(*asked_for);
    }
    if (argument.name().starts_with("ind")) continue;  // Indices stay integers.
    map_tensors(value, [&](const Tensor& tensor) {
      if (widen(tensor.scalar_type()) == tensor.scalar_type()) {
        is_promoted |= tensor.dim() && !argument.is_out() && !isIntegralType(tensor.scalar_type(), true);
        return tensor;
      }
      for (auto& [original, wide] : written)
        if (original.is_same(tensor)) return wide;
      if (!narrow) narrow = tensor.scalar_type();
      Tensor wide = tensor.to(widen(tensor.scalar_type()));
      if (is_written(argument)) written.emplace_back(tensor, wide);
      return wide;
    });
  }
  kernel(op, stack);
  for (auto& [original, wide] : written) {
    if (original.sizes() != wide.sizes()) original.resize_(wide.sizes());
    original.copy_(wide);
  }
  if (asked_for || (is_promoted && op.hasTag(at::Tag::pointwise))) narrow = asked_for;
  for (size_t i = 0; i < stack->size(); i++) {
    map_tensors((*stack)[i], [&](const Tensor& tensor) {
      for (auto& [original, wide] : written)
        if (wide.is_same(tensor)) return original;
      if (!narrow || op.schema().returns()[i].alias_info()) return tensor;
      if (tensor.scalar_type() == widen(*narrow)) return tensor.to(*narrow);
      if (*narrow == kHalf && tensor.scalar_type() == kComplexFloat) return tensor.to(kComplexHalf);
      return *narrow == kComplexHalf && tensor.scalar_type() == kFloat ? tensor.to(kHalf) : tensor;
    });
  }
}

}  // namespace simulator
