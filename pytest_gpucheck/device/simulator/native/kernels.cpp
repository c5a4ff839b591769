// Registers a CUDA kernel for each operator, over torch's own where the build has them.
#include <torch/library.h>

#include <thread>

#include "attention.h"
#include "entries.h"
#include "on_host.h"

namespace simulator {
namespace {

Tensor unwritten(Tensor tensor) {
  DeviceMemory::introduce(*tensor.unsafeGetTensorImpl());
  shadow::allocated(*tensor.storage().unsafeGetStorageImpl());
  return tensor;
}

Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool> pinned, std::optional<MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  OnDevice selected(gpu(device ? device->index() : -1).index());
  return unwritten(
      at::detail::empty_generic(size, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format));
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  OnDevice selected(gpu(device ? device->index() : -1).index());
  return unwritten(at::detail::empty_strided_generic(size, stride, &device_memory, DispatchKeySet(DispatchKey::CUDA),
                                                     dtype_or_default(dtype)));
}

// The next three are boxed, since each signature that torch must box itself lengthens the build.
void record_stream(const OperatorHandle&, Stack* stack) {
  Stream stream = torch::jit::pop(*stack).toStream();
  device_memory.recordStream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

// The value may be on any device, since the host reads it.
void masked_fill(const OperatorHandle&, Stack* stack) {
  Tensor value = torch::jit::pop(*stack).toTensor(), mask = torch::jit::pop(*stack).toTensor();
  const Tensor& self = stack->back().toTensor();
  TORCH_CHECK(value.dim() == 0, "masked_fill_ only supports a 0-dimensional value tensor, but got tensor with ", value.dim(),
              " dimension(s).");
  TORCH_CHECK(!self.is_cpu(), "masked_fill_: Expected inputs to be on same device");
  self.masked_fill_(mask, value.item());
}

void fill(const OperatorHandle&, Stack* stack) {
  Tensor value = torch::jit::pop(*stack).toTensor();
  const Tensor& self = stack->back().toTensor();
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ", value.dim(), " dimensions.");
  if (self.device() != value.device()) self.fill_(value.item());
  else self.copy_(self.is_alias_of(value) ? value.clone() : value);
}

void refuse_operator(const OperatorHandle& op, Stack*) {
  not_simulated(str(op.operator_name(), ", which has no CPU kernel"));
}

void refuse_layout(const OperatorHandle&, DispatchKeySet keys, Stack*) {
  not_simulated(keys.has(DispatchKey::NestedTensor) ? "nested tensors" : "quantized tensors");
}

// For a CPU kernel that touches no bytes itself, and so takes CUDA tensors as they are.
template <DispatchKey key>
void run_as_it_is(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(key), stack);
}

// A new sparse tensor takes the current device for its own.
template <DispatchKey key>
void run_on_its_device(const OperatorHandle& op, Stack* stack) {
  std::optional<Device> device;
  for (const IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (value.isDevice() && value.toDevice().is_cuda()) device = value.toDevice();
    else if (!device && value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda()) device = value.toTensor().device();
  }
  OnDevice selected(gpu(device ? device->index() : -1).index());
  run_as_it_is<key>(op, stack);
}

bool is_view(const OperatorHandle& op) {
  auto& returns = op.schema().returns();
  return !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
}

template <DispatchKey host, DispatchKey device>
std::optional<torch::CppFunction> sparse_kernel(const OperatorHandle& op) {
  using torch::CppFunction;
  if (rule_book.is_missing(op, device)) return std::nullopt;
  if (!op.hasKernelForDispatchKey(host))
    return op.hasKernelForDispatchKey(device) ? std::optional(CppFunction::makeFromBoxedFunction<&refuse_operator>()) : std::nullopt;
  // These leave the bytes to dense operators on the parts.
  if (is_view(op) ||
      is_named(op, {"_nnz", "_dimI", "_dimV", "dense_dim", "sparse_dim", "is_coalesced", "_coalesced_", "is_pinned", "_pin_memory",
                    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty", "empty_like", "zeros",
                    "zero_", "clone", "copy_", "copy_sparse_to_sparse_", "resize_", "resize_as_sparse_", "sparse_resize_",
                    "sparse_resize_and_clear_"}))
    return CppFunction::makeFromBoxedFunction<&run_on_its_device<host>>();
  return CppFunction::makeFromBoxedFunctor(std::make_unique<OnHost>(op));
}

std::optional<torch::CppFunction> cuda_kernel(const OperatorHandle& op) {
  using torch::CppFunction;
  std::string name = toString(op.operator_name());
  if (name == "aten::empty.memory_format") return CppFunction(TORCH_FN(empty));
  if (name == "aten::empty_strided") return CppFunction(TORCH_FN(empty_strided));
  if (name == "aten::record_stream") return CppFunction::makeFromBoxedFunction<&record_stream>();
  if (name == "aten::masked_fill_.Tensor") return CppFunction::makeFromBoxedFunction<&masked_fill>();
  if (name == "aten::fill_.Tensor") return CppFunction::makeFromBoxedFunction<&fill>();
  if (name == "aten::index_fill_.int_Tensor") return CppFunction::makeFromBoxedFunction<&run_as_it_is<DispatchKey::CPU>>();
  if (rule_book.is_missing(op, DispatchKey::CUDA)) return std::nullopt;
  if (name == "aten::copy_") return CppFunction::makeFromBoxedFunctor(std::make_unique<Copy>(op));
  // The bodies of these composite operators choose a CUDA-only path by the device's type.
  // Not `convolution`: the tracer passes over it, and records the `_convolution` that it calls.
  bool runs_on_cpu = op.hasKernelForDispatchKey(DispatchKey::CPU) ||
                     is_named(op, {"_convolution", "convolution_backward", "ldexp", "ldexp_"});
  if (runs_on_cpu && !is_view(op)) return CppFunction::makeFromBoxedFunctor(std::make_unique<OnHost>(op));
  if (!runs_on_cpu && !op.hasKernelForDispatchKey(DispatchKey::CUDA)) return std::nullopt;
  if (runs_on_cpu || op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
      op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
    return CppFunction::makeFromBoxedFunction<&run_as_it_is<DispatchKey::CPU>>();
  return CppFunction::makeFromBoxedFunction<&refuse_operator>();
}

// In a CPU build, that holds for an operator that only a GPU runs. Jagged tensors bring theirs when they are first used.
bool has_no_kernel(const OperatorHandle& op) {
  using enum DispatchKey;
  for (auto key : {CUDA, CPU, SparseCUDA, SparseCsrCUDA, NestedTensorCPU, NestedTensorCUDA, QuantizedCPU, QuantizedCUDA, MkldnnCPU,
                   CompositeImplicitAutograd, CompositeExplicitAutograd, CompositeExplicitAutogradNonFunctional})
    if (op.hasKernelForDispatchKey(key)) return false;
  return op.operator_name().name.find("_nested_") == std::string::npos;
}

void register_kernel(const OperatorName& name, DispatchKey key, torch::CppFunction kernel) {
  struct Quiet : WarningHandler {
    void process(const Warning&) override {}
  } quiet;
  WarningUtils::WarningHandlerGuard overriding_is_intended(&quiet);
  // Never destroyed, since a registration lasts as long as its library.
  auto* library = new torch::Library(torch::Library::IMPL, std::string(*name.getNamespace()), key, __FILE__, __LINE__);
  library->impl(toString(name).c_str(), std::move(kernel));
}

}  // namespace

void install_kernels() {
  SetAllocator(kCPU, new LimitedCpuAllocator, 0);
  choose_attention_kernels();
}

void read_operator_rules(const std::string& text, const std::string& doubt) {
  rule_book.read(text);
  rule_book.doubt = doubt;
}

bool attention_fits(int backend, const std::vector<uintptr_t>& tensors, bool is_causal) {
  auto tensor = [&](size_t index) {
    return Tensor::wrap_tensor_impl(intrusive_ptr<TensorImpl, UndefinedTensorImpl>::reclaim_copy((TensorImpl*)tensors.at(index)));
  };
  auto mask = tensors.size() > 3 ? std::optional(tensor(3)) : std::nullopt;
  return Attention{tensor(0), tensor(1), tensor(2), mask, is_causal}.fits(at::SDPBackend(backend));
}

void register_kernels(const std::vector<std::string>& names) {
  for (const std::string& text : names) {
    size_t dot = std::min(text.find('.'), text.size());
    OperatorName name(text.substr(0, dot), text.substr(std::min(dot + 1, text.size())));
    auto op = Dispatcher::singleton().findSchema(name);
    if (!op) continue;
    if (auto kernel = cuda_kernel(*op)) register_kernel(name, DispatchKey::CUDA, std::move(*kernel));
    using enum DispatchKey;
    if (auto kernel = sparse_kernel<SparseCPU, SparseCUDA>(*op)) register_kernel(name, SparseCUDA, std::move(*kernel));
    if (auto kernel = sparse_kernel<SparseCsrCPU, SparseCsrCUDA>(*op)) register_kernel(name, SparseCsrCUDA, std::move(*kernel));
    if (has_no_kernel(*op)) register_kernel(name, CUDA, torch::CppFunction::makeFromBoxedFunction<&refuse_operator>());
    for (auto [host, device] : {std::pair(NestedTensorCPU, NestedTensorCUDA), {QuantizedCPU, QuantizedCUDA}})
      if (op->hasKernelForDispatchKey(host) || op->hasKernelForDispatchKey(device))
        register_kernel(name, device, torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
  }
}

SmallVector<Tensor, 3> parts_of(const Tensor& sparse) {
  if (sparse.layout() == kSparse) return {coordinates(sparse).indices(), coordinates(sparse).values()};
  return {compressed(sparse).compressed_indices(), compressed(sparse).plain_indices(), compressed(sparse).values()};
}

void watch_kernels(KernelWatcher watcher, bool watches) {
  std::lock_guard lock(state_mutex);
  auto* known = kernel_watchers.load();
  auto watchers = known ? *known : std::vector<KernelWatcher>();
  std::erase(watchers, watcher);
  if (watches) watchers.push_back(watcher);
  // Another thread may still be reading the old list, so each list that was ever used is kept.
  kernel_watchers = watchers.empty() ? nullptr : &*forever<std::set<std::vector<KernelWatcher>>>().insert(watchers).first;
}

// An engine thread that is still dropping Python objects when the interpreter exits aborts the process.
// Each finishes that before it takes a new task, so give each one a task that holds no Python.
void drain_autograd_threads() {
  impl::GPUTrace::haveState = false;
  sticky_error = nullptr;
  std::thread([] {
    for (int device = 0; device < device_count; device++) {
      try {
        if (has_context[device]) empty({0}, kFloat, {}, gpu(device), {}, {}).requires_grad_().sum().backward();
      } catch (const std::exception&) {  // As in a forked child, which has no such threads.
      }
    }
  }).join();
}

bool kernels_work() {
  bool works = empty({2}, kFloat, {}, gpu(0), {}, {}).fill_(2).sum().item<float>() == 4;
  device_memory.emptyCache({});
  device_memory.resetPeakStats(0);
  device_memory.resetAccumulatedStats(0);
  has_context[0] = false;
  return works;
}

}  // namespace simulator
