// The kernel behind nearly every operator: alias the arguments as CPU tensors, run the CPU's kernel, and move
// the results to the device.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "origins.h"
#include "pinned.h"
#include "quirks.h"
#include "rules.h"
#include "workspaces.h"

namespace simulator {

// A result is made in host memory first, so one far too large for the device or the host must be refused there.
struct LimitedCpuAllocator final : Allocator {
  Allocator* original = GetAllocator(kCPU);

  DataPtr allocate(size_t bytes) override {
    if (InsideKernel::is_inside && bytes >= std::min(32 * kMiB, device_memory.capacity)) {
      // A half-precision kernel may work in single precision.
      bool is_too_large = bytes / 2 > device_memory.capacity || (bytes > device_memory.capacity && bytes > host_bytes_to_spare());
      if (is_too_large) device_memory.allocate(bytes);  // Throws.
      std::lock_guard lock(state_mutex);
      device_memory.require_host_room(bytes);
    }
    DataPtr memory = original->allocate(bytes);
    origins::allocated_on_host(memory.get());
    return memory;
  }
  bool is_simple_data_ptr(const DataPtr& pointer) const override { return original->is_simple_data_ptr(pointer); }
  DeleterFnPtr raw_deleter() const override { return original->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { original->copy_data(to, from, bytes); }
};

// Never changed in place, so that a kernel needs no lock to read it.
inline std::atomic<const std::vector<KernelWatcher>*> kernel_watchers = nullptr;

inline void run_watched(ArrayRef<KernelWatcher> watchers, const KernelCall& call, function_ref<void()> run) {
  if (watchers.empty()) return run();
  watchers.front()(call, [&] { run_watched(watchers.slice(1), call, run); });
}

// The CPU's kernel for one call, with the random numbers that the call has drawn.
struct Launch {
  const OperatorHandle& op;
  HostKernel kernel;
  const OperatorRules& rules;
  int generator_index;
  std::optional<uint32_t> seed;

  void operator()(Stack& call) const {
    InsideKernel inside;
    if (seed) call[generator_index] = at::detail::createCPUGenerator(*seed);
    rules.run(op, kernel, &call);
  }

  // An operator's rules last as long as its kernel, which is for ever.
  std::function<void(Stack&)> detached() const {
    return [op = op, kernel = kernel, &rules = rules, index = generator_index, seed = seed](Stack& call) {
      Launch{op, kernel, rules, index, seed}(call);
    };
  }
};

class OnHost : public OperatorKernel {
 public:
  explicit OnHost(const OperatorHandle& op)
      : kernel_(host_kernel(op)),
        rules_(op.schema()),
        waits_(wait_rule(op)),
        check_devices_(device_rule(op)),
        uses_blas_(uses_blas(op)),
        touches_data_(!only_changes_metadata(op.schema())) {
    for (const Argument& argument : op.schema().arguments()) {
      if (argument.name() == "generator") generator_index_ = written_.size();
      written_.push_back(is_written(argument));
    }
  }

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    check_context();
    auto first = stack->end() - written_.size();
    Stack arguments(std::make_move_iterator(first), std::make_move_iterator(stack->end()));
    stack->erase(first, stack->end());
    Device device = device_of(op, arguments);
    rules_.check_determinism(arguments);
    OnDevice selected(device.index());
    Stream stream = current_stream();
    bool waits = waits_ && waits_(arguments);
    HostView view;
    view.graph = touches_data_ ? Graph::capturing(stream) : nullptr;
    if (view.graph && waits) streams.synchronize(stream);  // Raises CUDA's error.

    auto random = random_state(arguments);
    if (view.graph) prepare_capture(*view.graph, arguments, random);
    Launch launch{op, kernel_, rules_, generator_index_, draw(random)};
    Stack call = on_host(view, arguments);
    auto run = [&] {
      try {
        launch(call);
      } catch (const std::exception& error) {
        if (asserts_on_values(op) && is_a_device_side_assert(error.what()))
          note_gap("going on after a bad index or probability, which is a device-side assert on a GPU");
        throw;
      }
      if (op.schema().is_mutable()) view.write_back();
      for (size_t i = 0; i < call.size(); i++) {
        bool is_argument = op.schema().returns()[i].alias_info();
        map_tensors(call[i], [&](const Tensor& host) { return is_argument ? view.argument_of(host) : view.to_device(host); });
        each_tensor(call[i], [](const Tensor& result) { DeviceMemory::introduce(*result.unsafeGetTensorImpl()); });
      }
    };
    if (auto* watchers = kernel_watchers.load()) {
      auto phase = view.graph ? KernelCall::kCapture : KernelCall::kEager;
      auto detached = [&] { return launch.detached(); };
      run_watched(*watchers, {op, op.schema(), stream, phase, arguments, Stack(call), call, launch, detached, waits}, run);
    } else {
      run();
    }
    if (view.graph) view.graph->add_kernel(stream, replayable(op, arguments, call, random));
    else if (uses_blas_ && are_dense_and_filled(arguments)) workspaces.use(stream);
    std::ranges::move(call, std::back_inserter(*stack));
    if (waits) streams.synchronize(stream);
  }

 private:
  // Also raises the errors that a GPU raises for these arguments.
  Device device_of(const OperatorHandle& op, const Stack& arguments) const {
    std::optional<Device> device, stray;
    bool has_cpu_scalar = false;
    for (size_t i = 0; i < written_.size(); i++) {
      each_tensor(arguments[i], [&](const Tensor& tensor) {
        if (!tensor.is_cuda()) {
          if (tensor.dim() > 0 || written_[i]) stray = tensor.device();
          else has_cpu_scalar = true;
          return;
        }
        if (touches_data_ && tensor.numel() && !tensor.storage().data() && !tensor._is_zerotensor())
          fail(kIllegalAddress, "an illegal memory access was encountered (the tensor's storage has been freed)");
        (device && *device != tensor.device() ? stray : device) = tensor.device();
      });
      if (arguments[i].isDevice() && arguments[i].toDevice().is_cuda()) device = gpu(arguments[i].toDevice().index());
    }
    TORCH_CHECK(device, "Expected a 'cpu' device type for generator but found 'cuda'");
    try {
      if (check_devices_) check_devices_(arguments);
      else if (stray) require_same_device(*device, *stray, op.schema().name());
      for (size_t i = 0; has_cpu_scalar && i < written_.size(); i++)
        if (arguments[i].isTensor() && arguments[i].toTensor().defined() && arguments[i].toTensor().is_cpu())
          rules_.check_cpu_scalar(op.schema().arguments()[i], arguments[i].toTensor(), *device);
    } catch (const Error& error) {
      origins::refused(op.schema(), arguments, error.what_without_backtrace());
      throw;
    }
    return *device;
  }

  std::shared_ptr<RandomState> random_state(const Stack& arguments) const {
    if (generator_index_ < 0) return nullptr;
    const IValue& given = arguments[generator_index_];
    at::Generator generator = given.isNone() ? default_generators[current_device] : given.toGenerator();
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    return generator.get<Generator>()->state;
  }

  static std::optional<uint32_t> draw(const std::shared_ptr<RandomState>& random) {
    return random ? std::optional(random->draw()) : std::nullopt;
  }

  static Stack on_host(HostView& view, Stack values) {
    for (IValue& value : values) {
      map_tensors(value, [&](const Tensor& tensor) { return view.to_host(tensor); });
      if (value.isDevice() && value.toDevice().is_cuda()) value = Device(kCPU);
      if (value.isStorage() && value.toStorage().device().is_cuda()) value = view.to_host(value.toStorage());
    }
    return values;
  }

  void prepare_capture(Graph& graph, Stack& arguments, const std::shared_ptr<RandomState>& random) const {
    InsideKernel inside;
    if (random) graph.will_draw(random);
    for (size_t i = 0; i < arguments.size(); i++) {
      each_tensor(arguments[i], [&](const Tensor& tensor) {
        written_[i] ? graph.will_write(tensor.storage()) : graph.will_use(tensor.storage());
      });
      map_tensors(arguments[i], [&](const Tensor& tensor) {
        if (tensor.is_cuda() || check_devices_) return tensor;
        Tensor frozen = tensor.clone();  // A CPU scalar is passed to a kernel by value.
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) frozen.unsafeGetTensorImpl()->set_wrapped_number(true);
        return frozen;
      });
    }
  }

  // Holds addresses and no device tensor, as a GPU's graph does.
  std::function<void()> replayable(const OperatorHandle& op, const Stack& arguments, const Stack& results,
                                   std::shared_ptr<RandomState> random) const {
    HostView view;
    view.aliases_pinned = true;
    return [op, random, kernel = kernel_, &rules = rules_, generator_index = generator_index_, inputs = on_host(view, arguments),
            outputs = on_host(view, results)] {
      Launch launch{op, kernel, rules, generator_index, draw(random)};
      auto run = [&] {
        InsideKernel inside;
        InferenceMode any_tensor_is_writable;
        Stack call = inputs;
        launch(call);
        std::vector<Tensor> fresh, captured;
        for (const IValue& value : call) each_tensor(value, [&](const Tensor& tensor) { fresh.push_back(tensor); });
        for (const IValue& value : outputs) each_tensor(value, [&](const Tensor& tensor) { captured.push_back(tensor); });
        for (size_t i = 0; i < captured.size(); i++)
          if (!captured[i].is_same(fresh.at(i))) captured[i].copy_(fresh[i]);
      };
      auto* watchers = kernel_watchers.load();
      if (!watchers) return run();
      auto detached = [&] { return launch.detached(); };
      run_watched(*watchers, {op, op.schema(), current_stream(), KernelCall::kReplay, inputs, inputs, outputs, launch, detached}, run);
    };
  }

  HostKernel kernel_;
  OperatorRules rules_;
  WaitRule waits_;
  DeviceRule check_devices_;
  bool uses_blas_, touches_data_;
  int generator_index_ = -1;
  std::vector<bool> written_;
};

// A copy between two devices is fenced both ways, as in torch.
struct Copy final : OnHost {
  using OnHost::OnHost;

  void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    const Tensor &target = stack->end()[-3].toTensor(), &source = stack->end()[-2].toTensor();
    Device to = target.device(), from = source.device();
    TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
    bool is_between_gpus = to.is_cuda() && from.is_cuda() && to != from && target.numel();
    if (streams.open_captures && to.is_cpu() != from.is_cpu() && target.numel())
      Graph::require_pinned((to.is_cpu() ? target : source).storage(), to.is_cpu() ? from : to);
    if (is_between_gpus) streams.fence(to, from);
    OnHost::operator()(op, keys, stack);
    if (is_between_gpus) streams.fence(from, to);
  }
};

}  // namespace simulator
