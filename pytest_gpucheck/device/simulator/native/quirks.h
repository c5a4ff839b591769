// Where a GPU's operator differs from the CPU's: the devices that it accepts, when it makes the host wait,
// and how it computes. The types that it takes are in rules.h.
#pragma once
#include "widening.h"

namespace simulator {

inline bool is_named(const OperatorHandle& op, std::initializer_list<std::string_view> names) {
  std::string_view full = op.schema().name();
  return full.starts_with("aten::") && std::ranges::find(names, full.substr(6)) != names.end();
}

inline bool uses_blas(const OperatorHandle& op) {
  return is_named(op, {"mm", "bmm", "addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addbmm", "addbmm_",
                       "addmv", "addmv_", "dot", "vdot"});
}

inline bool are_dense_and_filled(const Stack& arguments) {
  return std::ranges::none_of(arguments, [](const IValue& value) {
    return value.isTensor() && (is_sparse(value.toTensor()) || !value.toTensor().numel());
  });
}

// ---- Devices ----

inline void require_same_device(Device first, Device second, std::string_view name) {
  TORCH_CHECK(first == second, "Expected all tensors to be on the same device, but found at least two devices, ", first,
              " and ", second, "! (in ", name, ")");
}

// For the operators that take tensors from several devices.
using DeviceRule = void (*)(const Stack& arguments);

inline void check_indices(const Stack& arguments) {
  Device device = arguments[0].toTensor().device();
  for (const IValue& index : arguments[1].toListRef())
    TORCH_CHECK(!index.isTensor() || !index.toTensor().defined() || index.toTensor().is_cpu() || index.toTensor().device() == device,
                "indices should be either on cpu or on the same device as the indexed tensor (", device, ")");
}

inline void check_assigned_value(const Stack& arguments) {
  const Tensor& value = arguments[2].toTensor();
  if (value.numel() > 1) require_same_device(arguments[0].toTensor().device(), value.device(), "aten::index_put_");
}

inline DeviceRule device_rule(const OperatorHandle& op) {
  if (is_named(op, {"index"})) return check_indices;
  if (is_named(op, {"_index_put_impl_"})) return check_assigned_value;
  if (is_named(op, {"copy_", "_ctc_loss", "_ctc_loss_backward", "is_set_to"})) return [](const Stack&) {};
  return nullptr;
}

// ---- Hidden synchronisation ----

using WaitRule = bool (*)(const Stack& arguments);

// A mask is turned into indices by nonzero, and CPU indices are uploaded by a blocking copy.
inline bool indexing_waits(const Stack& arguments) {
  for (const IValue& index : arguments[1].toListRef()) {
    if (!index.isTensor() || !index.toTensor().defined()) continue;
    const Tensor& tensor = index.toTensor();
    if (tensor.is_cpu() || tensor.scalar_type() == kBool || tensor.scalar_type() == kByte) return true;
  }
  return false;
}

// `x[mask] = 1` is a masked_fill_.
inline bool index_put_waits(const Stack& arguments) {
  const Tensor& value = arguments[2].toTensor();
  int masks = 0, others = 0;
  for (const IValue& index : arguments[1].toListRef()) {
    if (!index.isTensor() || !index.toTensor().defined()) continue;
    const Tensor& tensor = index.toTensor();
    (tensor.is_cuda() && (tensor.scalar_type() == kBool || tensor.scalar_type() == kByte) ? masks : others)++;
  }
  if (value.is_cpu() && value.numel() == 1 && masks == 1 && !others && !arguments[3].toBool()) return false;
  return indexing_waits(arguments) || value.is_cpu();
}

inline bool copy_waits(const Stack& arguments) {
  const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
  return !arguments[2].toBool() && to.numel() && to.is_cuda() != from.is_cuda();
}

// Sorting the indices tells the host how many differ.
inline bool coalescing_waits(const Stack& arguments) {
  return std::ranges::any_of(arguments, [](const IValue& value) {
    if (!value.isTensor() || !value.toTensor().is_sparse()) return false;
    return !coordinates(value.toTensor()).coalesced() && coordinates(value.toTensor()).nnz() > 1;
  });
}

inline WaitRule wait_rule(const OperatorHandle& op) {
  if (is_named(op, {"_coalesce", "_sparse_sparse_matmul", "_sparse_softmax", "_sparse_log_softmax", "hspmm", "mm", "addmm",
                    "addmm_", "bmm", "mv"}))
    return coalescing_waits;
  if (op.schema().name().starts_with("aten::_to_sparse"))  // It calls nonzero.
    return [](const Stack& arguments) { return !is_sparse(arguments[0].toTensor()) || coalescing_waits(arguments); };
  if (is_named(op, {"copy_"})) return copy_waits;
  if (is_named(op, {"index"})) return indexing_waits;
  if (is_named(op, {"_index_put_impl_"})) return index_put_waits;
  if (is_named(op, {"repeat_interleave"})) return [](const Stack& arguments) { return arguments[1].isNone(); };
  // It reads the deviations on the host, to check them.
  if (is_named(op, {"normal"}))
    return [](const Stack& arguments) { return arguments[1].isTensor() && arguments[1].toTensor().is_cuda(); };
  if (is_named(op, {"isin"}))
    return [](const Stack& arguments) {  // For many candidates it sorts, and calls unique.
      return arguments[0].isTensor() && arguments[1].isTensor() && !arguments[2].toBool() &&
             arguments[1].toTensor().numel() >= int64_t(10 * std::pow(arguments[0].toTensor().numel(), 0.145));
    };
  if (is_named(op, {"histc"}))
    return [](const Stack& arguments) { return arguments[2].toScalar().toDouble() == arguments[3].toScalar().toDouble(); };
  if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
      is_named(op, {"_linalg_eigh", "linalg_eig", "linalg_eigvals", "_linalg_eigvals", "_linalg_svd", "linalg_matrix_exp",
                    "embedding_renorm_"}))
    return [](const Stack&) { return true; };
  return nullptr;
}

// ---- Bad values ----

// The CPU raises these at once. A GPU's kernel asserts instead, and every later call of the process fails.
inline bool is_a_device_side_assert(std::string_view error) {
  constexpr std::string_view kWords[] = {"out of bounds", "index out of range", "out of DATA bounds", "should be between 0 and 1",
                                         "probability tensor contains", "invalid multinomial distribution"};
  return std::ranges::any_of(kWords, [&](std::string_view words) { return error.find(words) != error.npos; });
}

inline bool asserts_on_values(const OperatorHandle& op) {
  return is_named(op, {"binary_cross_entropy", "multinomial"}) ||
         std::ranges::any_of(op.schema().arguments(), [](const Argument& argument) {
           bool has_tensors = argument.type()->kind() == TypeKind::TensorType || argument.type()->kind() == TypeKind::ListType;
           return has_tensors && !argument.is_out() && (argument.name().starts_with("ind") || argument.name() == "target");
         });
}

// ---- Computing ----

inline bool all_tensors_are(ScalarType type, Stack* stack) {
  return std::ranges::all_of(*stack, [&](const IValue& value) {
    return !value.isTensor() || !value.toTensor().defined() || value.toTensor().scalar_type() == type;
  });
}

// Most CPUs have no half-precision arithmetic, and torch's fallback is up to a hundred times slower.
inline void run_product(const OperatorHandle& op, Stack* stack) {
  bool is_half = all_tensors_are(kHalf, stack) || all_tensors_are(kBFloat16, stack);
  is_half ? run_widened(op, stack, half_to_float) : run_cpu_kernel(op, stack);
}

// The CPU adds a float32 norm up in one long chain, which loses more than a GPU's tree does.
inline void run_norm(const OperatorHandle& op, Stack* stack) {
  const Tensor& input = (*stack)[0].toTensor();
  if (input.numel() < 1024 || !(*stack)[4].isNone() || !all_tensors_are(kFloat, stack)) return run_cpu_kernel(op, stack);
  run_widened(op, stack, [](ScalarType) { return kDouble; });
}

inline void run_integer_product(const OperatorHandle& op, Stack* stack) {
  const Tensor &left = (*stack)[0].toTensor(), &right = (*stack)[1].toTensor();
  if (left.dim() == 2 && right.dim() == 2) {
    TORCH_CHECK(left.size(0) > 16, "self.size(0) needs to be greater than 16, but got ", left.size(0));
    TORCH_CHECK(left.size(1) % 8 == 0, "self.size(1) needs to be greater than 0 and a multiple of 8, but got ", left.size(1));
    TORCH_CHECK(right.size(1) % 8 == 0, "mat2.size(1) needs to be greater than 0 and a multiple of 8, but got ", right.size(1));
  }
  run_cpu_kernel(op, stack);
}

inline void run_scaled_product(const OperatorHandle& op, Stack* stack) {
  TORCH_CHECK(compute_capability >= 89,
              "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9, or ROCm MI300+");
  run_cpu_kernel(op, stack);
}

// A GPU raises no error for an integer division by zero, whose result is undefined.
inline void run_division(const OperatorHandle& op, Stack* stack) {
  auto is_integral = [](const IValue& value) { return value.isTensor() && isIntegralType(value.toTensor().scalar_type(), true); };
  bool rounds = op.schema().name().find("::div") == std::string::npos || (stack->size() > 2 && (*stack)[2].isString());
  if (rounds && is_integral((*stack)[0]) && is_integral((*stack)[1])) {
    Tensor divisor = (*stack)[1].toTensor();
    if (!is_sparse(divisor) && !divisor.unsafeGetTensorImpl()->is_wrapped_number() && !divisor.all().item<bool>())
      (*stack)[1] = divisor.masked_fill(divisor.eq(0), 1);
  }
  run_cpu_kernel(op, stack);
}

// The CPU wants the weights and the statistics of a half-precision input in one type.
inline void run_batch_norm(const OperatorHandle& op, Stack* stack) {
  Stack arguments = *stack;
  try {
    run_cpu_kernel(op, stack);
  } catch (const Error& error) {
    std::string_view text = error.what_without_backtrace();
    ScalarType type = arguments[0].toTensor().scalar_type();
    if (half_to_float(type) == type || (!text.starts_with("expected scalar type") && !text.starts_with("mixed dtype"))) throw;
    *stack = std::move(arguments);
    run_widened(op, stack, half_to_float);
  }
}

inline void run_nansum(const OperatorHandle& op, Stack* stack) {
  Tensor input = (*stack)[0].toTensor();
  if (!input.is_complex()) return run_cpu_kernel(op, stack);
  (*stack)[0] = input.masked_fill(input.isnan(), 0);
  run_cpu_kernel(Dispatcher::singleton().findSchemaOrThrow("aten::sum", op.schema().is_mutable() ? "IntList_out" : "dim_IntList"), stack);
}

inline void run_least_squares(const OperatorHandle& op, Stack* stack) {
  if ((*stack)[3].isNone()) (*stack)[3] = "gels";  // CUDA's only driver, which finds no rank.
  run_cpu_kernel(op, stack);
}

inline void run_softmax(const OperatorHandle& op, Stack* stack) {
  if (IValue& half_to_float = (*stack)[2]; half_to_float.toBool()) {
    (*stack)[0] = (*stack)[0].toTensor().to(kFloat);
    half_to_float = false;
  }
  run_cpu_kernel(op, stack);
}

inline void run_softmax_backward(const OperatorHandle& op, Stack* stack) {
  ScalarType wanted = (*stack)[3].toScalarType(), given = (*stack)[0].toTensor().scalar_type();
  bool has_out = stack->size() > 4;
  if (!has_out) (*stack)[3] = given;
  run_cpu_kernel(op, stack);
  if (!has_out && wanted != given) (*stack)[0] = (*stack)[0].toTensor().to(wanted);
}

inline void run_assert(const OperatorHandle& op, Stack* stack) {
  bool is_scalar = (*stack)[0].toTensor().numel() == 1;
  try {
    run_cpu_kernel(op, stack);
  } catch (const Error& error) {
    if (!is_scalar) throw;
    sticky_error = new std::string(str("device-side assert triggered (", error.what_without_backtrace(), ")"));
    check_context();
  }
}

inline HostKernel host_kernel(const OperatorHandle& op) {
  if (is_named(op, {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv", "_convolution",
                    "convolution_backward", "sparse_sampled_addmm"}))
    return run_product;
  if (is_named(op, {"linalg_vector_norm"})) return run_norm;
  if (is_named(op, {"_int_mm"})) return run_integer_product;
  if (is_named(op, {"_scaled_mm", "_scaled_mm_v2"})) return run_scaled_product;
  if (is_named(op, {"div", "div_", "floor_divide", "floor_divide_", "fmod", "fmod_", "remainder", "remainder_"})) return run_division;
  if (is_named(op, {"native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update", "native_batch_norm_backward"}))
    return run_batch_norm;
  if (is_named(op, {"nansum"})) return run_nansum;
  if (is_named(op, {"linalg_lstsq"})) return run_least_squares;
  if (is_named(op, {"_softmax", "_log_softmax"})) return run_softmax;
  if (is_named(op, {"_softmax_backward_data", "_log_softmax_backward_data"})) return run_softmax_backward;
  if (is_named(op, {"_assert_async"})) return run_assert;
  return run_cpu_kernel;
}

}  // namespace simulator
