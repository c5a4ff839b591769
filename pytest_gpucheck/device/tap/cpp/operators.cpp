#include "operators.h"

#include <ATen/Context.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "arguments.h"
#include "composites.h"
#include "copies.h"

namespace gpucheck {
namespace {

using Key = c10::DispatchKey;

thread_local Call* current = nullptr;
at::CallbackHandle callback;
bool nccl_hides_waits = false;

// The stack of TorchScript or of a transform has values of its own below those of the call.
Values last(size_t count, Values stack) { return stack.slice(stack.size() - std::min(count, stack.size())); }

bool is_faked() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  return Modes::any_modes_set() && Modes::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
}

// Between devices, a list is copied by one copy_ per tensor.
bool spans_devices(Values inputs) {
  std::optional<c10::Device> first;
  return any_tensor(inputs, [&](auto& tensor) { return tensor.device() != (first ? *first : *(first = tensor.device())); });
}

// A kernel's schema covers what the kernel runs, which is below autograd. It does not cover what autograd runs
// around it, such as the formulas of forward AD.
bool is_part_of(const Call& call, c10::DispatchKeySet excluded) {
  return (!call.enters_autograd || excluded.has(Key::AutogradFunctionality)) && call.is_in_control();
}

// These take the call before any kernel does, and then make calls of their own, which we see.
bool is_relayed(const Plan& plan, c10::impl::LocalDispatchKeySet local, c10::DispatchKeySet of_arguments) {
  constexpr c10::DispatchKeySet layers{
      Key::Python, Key::FuncTorchDynamicLayerFrontMode, Key::FuncTorchDynamicLayerBackMode, Key::Functionalize};
  return (local.included_ - local.excluded_).has_any(layers) ||
      (plan.autocasts && (of_arguments - local.excluded_).has(Key::AutocastCUDA));
}

bool has_sparse(Values values) {
  return std::ranges::any_of(values, [](const c10::IValue& value) {
    if (value.isList()) return has_sparse(Values(value.toListRef().data(), value.toListRef().size()));
    return value.isTensor() && is_sparse(*value.toTensor().unsafeGetTensorImpl());
  });
}

Style style_of(const Plan& plan, Values inputs, c10::impl::LocalDispatchKeySet local, c10::DispatchKeySet& keys) {
  auto is_wrapper = [&](auto& tensor) {
    keys = keys | tensor.key_set();
    return !is_plain(tensor) && (!tensor.is_nested() || tensor.key_set().has(Key::Python));
  };
  if (is_faked() || any_tensor(inputs, is_wrapper) || (plan.style == COPY_LIST && spans_devices(inputs))) return COMPOSITE;
  if (plan.style == RECORD_STREAM || plan.style == HOST_READ) return plan.style;
  if (is_relayed(plan, local, keys)) return RELAYED;
  // Their kernels are partly other operators, and partly not.
  bool has_parts = keys.has(Key::NestedTensor) || has_sparse(inputs);
  if (has_parts && (plan.style == COPY_INTO || plan.style == COPY_TO_NEW)) return COMPOSITE;
  return has_parts && plan.style != COLLECTIVE ? CUSTOM : plan.style;
}

void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (!tensor.is_cuda() || !tensor.has_storage() || !stream.device().is_cuda()) return;
  on_record_stream(address_of(tensor.storage()), stream_id(stream));
}

void log_arguments(Call& call, Values inputs) {
  bool copies = call.style == COPY_INTO || call.style == COPY_TO_NEW;
  if (copies && copies_to_meta(call, inputs)) return;
  collect_arguments(call, inputs, copies ? begin_copy(call, inputs) : HOST);
  if (call.style == COLLECTIVE && hint == ONLY_READS)
    for (auto& access : call.accesses) access.row.kind = READ;
  if (call.style == COLLECTIVE)
    for (const auto& input : inputs)
      each_tensor(input, [&](auto& tensor) {
        if (tensor.is_cuda() && is_plain(tensor)) call.storages.push_back(tensor.unsafe_storage().getWeakStorageImpl());
      });
  if (call.style == CUSTOM) call.site();  // While the innermost frame is still its caller's.
  if (call.looks_inside() || call.style == COLLECTIVE) return;
  for (auto& access : call.accesses)
    if (call.style != HOST_READ || access.device() < 0) call.log(access);
  call.accesses.clear();
}

// If the storage moves, its bytes are copied: see report_free and finish_resize.
void begin_resize(Call& call, const at::Tensor& tensor) {
  auto old = tensor.is_cuda() ? locate(tensor.storage(), tensor.storage().nbytes()) : std::nullopt;
  if (!old) return;
  old->row.kind = READ, old->row.arguments = 1, old->row.stream = current_stream(old->device());
  call.accesses.push_back(std::move(*old));
  call.resized = tensor.storage();
}

void finish_resize(Call& call) {
  Access old = call.accesses.pop_back_val();
  if (address_of(call.resized) == old.address) return;
  auto moved = locate(call.resized, std::min<size_t>(call.resized.nbytes(), span_of(old.layout)));
  if (moved) call.log_result(*moved, old.row.stream);
}

// TorchScript's fuser launches its kernels itself, and shows us only a label.
const Plan* plan_of_label(std::string_view label) {
  static const Plan* fused = new Plan{.op = operator_id("a kernel that TorchScript fused"), .style = FUSED};
  return label.starts_with("fused_") ? fused : nullptr;
}

std::unique_ptr<Call> begin(const at::RecordFunction& record) {
  auto local = c10::impl::tls_local_dispatch_key_set();
  if (current && is_part_of(*current, local.excluded_)) return nullptr;
  std::unique_ptr<const Plan> owned;
  const Plan* plan = plan_of(record, owned);
  if (!plan) plan = plan_of_label(record.name());
  if (plan && plan->style == COMPOSITE && !owned) leave_out_from_now_on(record);
  if (!plan || plan->style == COMPOSITE) return nullptr;
  Values inputs = last(plan->roles.size(), record.inputs());
  c10::DispatchKeySet keys;
  Style style = style_of(*plan, inputs, local, keys);
  if (style == COMPOSITE) return nullptr;
  auto call = std::make_unique<Call>(plan, style, current);
  call->owned_plan = std::move(owned);
  call->enters_autograd = style != COLLECTIVE && (keys - local.excluded_).has(Key::AutogradFunctionality);
  if (style == RECORD_STREAM) record_stream(inputs[0].toTensor(), inputs[1].toStream());
  else if (logging && style == RESIZE) begin_resize(*call, inputs[0].toTensor());
  else if (logging) log_arguments(*call, inputs);
  return style == HOST_READ ? nullptr : std::move(call);
}

// Whether what ran inside left this access out, so that a kernel which we cannot see must have made it.
bool is_missing(const BlockState& state, int64_t since, bool writes, int stream) {
  return state.last_used < since || (writes && state.last_written < since && state.last_stream == stream);
}

// Returns whether there were any.
bool log_results(Call& call, Values outputs) {
  int64_t began = call.tick;
  bool logged = false;
  for (const auto& output : outputs) {
    each_tensor(output, [&](auto& tensor) {
      if (!call.plan->returns_argument) on_new_result(tensor);
      Access access;
      if (!locate(tensor, access)) return;  // This also tells the block its size.
      auto state = access.device() >= 0 && call.plan->writes_results && logging ? state_of(access) : std::nullopt;
      if (!state) return;
      bool is_new = state->allocated >= began && is_missing(*state, began, true, state->owner);
      bool was_resized = std::ranges::any_of(call.outs, [&](auto out) { return out.first == &tensor && out.second != tensor.numel(); });
      if (!is_new && !was_resized) return;
      if (call.plan->waits_first) call.tick = next_tick();
      call.log_result(access, is_new ? state->owner : current_stream(access.device()));
      call.tick = began, logged = true;
    });
  }
  return logged;
}

void finish(Call& call, Values outputs) {
  if (call.style == COLLECTIVE && outputs.empty()) return;  // It has thrown, and so queued nothing.
  if (call.resized) finish_resize(call);
  bool made_results = log_results(call, outputs);
  // A relayed call has reached a kernel by itself only if a layer has gone round the dispatcher.
  bool was_relayed = call.style == RELAYED &&
      (call.logged_inside || !(made_results || std::ranges::any_of(call.accesses, &Access::writes)));
  if (was_relayed) return;
  for (auto& access : call.accesses) {
    auto state = state_of(access);
    if (state && (call.style == COLLECTIVE || is_missing(*state, call.tick, access.writes(), access.row.stream))) call.log(access);
  }
  if (call.copy.stream != HOST && !outputs.empty()) end_copy(call, outputs.back().toTensor());
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& record) {
  at::StepCallbacks& step = callbacks_of(record);
  if (step.callbacks_.size() > 1) guarded(report_composites);
  std::unique_ptr<Call> call;
  if (running && !hidden_depth) guarded([&] { call = begin(record); });
  if (!call) return nullptr;
  current = call.get();
  step.needs_outputs_ = true;  // Only now, since we need none from the many calls that are parts of another.
  return call;
}

void leave(const at::RecordFunction& record, at::ObserverContext* context) {
  if (!context) return;
  auto& call = *static_cast<Call*>(context);
  guarded([&] { finish(call, last(call.plan->result_count, Values(record.outputs().data(), record.outputs().size()))); });
  current = call.outer;
}

bool has_byte(const Access& access, int64_t offset) { return gpucheck::has_byte(access.layout, offset - access.row.start); }

// It looks for one byte that proves it, since the arguments can be slices that lie between each other.
bool breaks_schema(const Call& custom, const Access& constant, const Access& write) {
  auto is_marked = [&](int64_t byte) {
    return std::ranges::any_of(custom.accesses, [&](const Access& other) {
      return other.writes() && other.row.subject == write.row.subject && has_byte(other, byte);
    });
  };
  if (constant.writes() || constant.row.subject != write.row.subject) return false;
  int64_t first = write.row.start, last = first + span_of(write.layout) - 1;
  if (write.row.kind == WRITE_SOME) return has_byte(constant, first) && has_byte(constant, last) && !is_marked(first) && !is_marked(last);
  return (has_byte(constant, first) && !is_marked(first)) || (has_byte(constant, last) && !is_marked(last)) ||
      (has_byte(write, constant.row.start) && !is_marked(constant.row.start));
}

void log_if_undeclared(Call& custom, const Access& write) {
  auto constant = std::ranges::find_if(custom.accesses, [&](const Access& one) { return breaks_schema(custom, one, write); });
  if (constant == custom.accesses.end()) return;
  Row row = write.row;
  row.kind = UNDECLARED, row.op = custom.plan->op, row.arguments = constant->row.arguments, row.origin = custom.site();
  Lock lock;
  row.layout = layout_id(write.layout);
  append(row);
}

// A custom operator may launch what it likes on its arguments and results, since its schema tells us.
bool schema_covers(const Call& custom, const Access& unseen) {
  if (auto state = state_of(unseen); state && state->allocated > custom.tick) return state->owner == unseen.row.stream;
  return std::ranges::any_of(custom.accesses, [&](const Access& argument) {
    return argument.row.subject == unseen.row.subject && argument.row.stream == unseen.row.stream;
  });
}

}  // namespace

void start_operators() {
  if (!callback)  // A forked child has its parent's.
    callback = at::addGlobalCallback(
        at::RecordFunctionCallback(enter, leave).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

void stop_operators() {
  if (callback) at::removeCallback(std::exchange(callback, 0));
}

int site_here() { return current && current->is_in_control() ? current->site() : current_site(); }

int64_t tick_here() {
  for (Call* call = current; call; call = call->outer)  // It allocates its results.
    if (call->plan->style == FUSED)
      log_blind_spot("TorchScript fused operators into a kernel, whose reads and writes we cannot see");
  return current && current->is_in_control() ? current->tick : next_tick();
}

int64_t tick_of_result() { return current && !current->looks_inside() ? current->tick : next_tick(); }

Call* running_call() { return current; }

void log_inside(Call* call, const Access& access) {
  for (; call; call = call->outer) {
    bool is_custom = call->style == CUSTOM && call->plan->style == CUSTOM;
    if (access.is_unseen()) {
      if (is_custom && schema_covers(*call, access)) return;
      continue;
    }
    call->logged_inside = true;
    if (is_custom && access.writes()) log_if_undeclared(*call, access);
  }
  log_access(access);
}

void report_free(uintptr_t address) {
  // A storage has its new address before the old block is freed. With none, it was emptied and nothing is copied.
  if (current && current->resized && current->accesses[0].address == address && address_of(current->resized))
    current->log(current->accesses[0]);
  release_stash(address);
  on_free(address, logging ? site_here() : 0);
}

void on_stream_wait(int stream) {
  if (!current || current->style != COLLECTIVE || current->accesses.empty()) return;
  current->tick = next_tick();
  unname_stream(stream);
  stash(current->storages, stream);
  for (auto& access : current->accesses) {
    if (access.device() >= 0) access.row.stream = stream;
    if (nccl_hides_waits && hint == NO_HINT) access.row.kind = access.writes() ? UNSEEN : UNSEEN_READ;
    if (current->plan->records_stream) on_record_stream(access.address, stream);
    current->log(access);
  }
  current->accesses.clear();
}

extern "C" {

// A collective that C++ starts can then raise a doubt, and no race.
void tap_nccl_hides_waits() { nccl_hides_waits = true; }

void tap_hint(int value) { hint = Hint(value); }

// Through the context, which answers without waking CUDA. A forked child must not call it at all.
bool tap_is_pinned(const void* address) {
  bool pinned = false;
  if (running && address) guarded([&] { pinned = at::globalContext().isPinnedPtr(address, c10::kCUDA); });
  return pinned;
}

void tap_correct_style(const char* name, int style) {
  Lock lock;
  corrections[name].style = Style(style);
}

void tap_correct_argument(const char* name, const char* argument, int kind, const char* condition, int otherwise,
                          int selector, const char* index) {
  Lock lock;
  corrections[name].arguments.push_back({argument, condition, index, Kind(kind), Kind(otherwise), Selector(selector)});
}
}

}  // namespace gpucheck
