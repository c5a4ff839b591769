#include "operators.h"

#include <ATen/Context.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "call.h"
#include "copies.h"

namespace gpucheck {
namespace {

thread_local Call* current = nullptr;
at::CallbackHandle callback;

bool is_set(const c10::IValue& value) {
  return value.isBool() ? value.toBool() : value.isTensor() ? value.toTensor().defined() : !value.isNone();
}

bool is_faked() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  return Modes::any_modes_set() && Modes::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
}

// A hook for saved tensors gets an operator's result before that operator has returned.
void log_if_unreturned_result(const Access& access, Call* maker) {
  auto state = maker ? state_of(access) : std::nullopt;
  if (!state || state->last_used) return;
  while (maker && maker->tick != state->allocated) maker = maker->outer;
  if (maker && maker->plan->writes_results) maker->log_result(access, state->owner);
}

// A tensor that is passed twice is one access with two names.
void add_access(Accesses& accesses, const Access& access) {
  const Row& row = access.row;
  for (size_t i = 0; i < std::min<size_t>(accesses.size(), 8); i++) {
    Row& same = accesses[i].row;
    if (same.subject != row.subject || same.start != row.start || same.layout != row.layout) continue;
    auto [weaker, stronger] = std::minmax({same.kind, row.kind});
    if (weaker == READ_SOME || stronger == READ_SOME || (stronger == WRITE_SOME && weaker != stronger)) continue;
    same.arguments |= row.arguments, same.kind = weaker == READ && stronger == WRITE ? UPDATE : stronger;
    return;
  }
  accesses.push_back(access);
}

Accesses arguments_of(Call& call, Values inputs, int stream_for_pinned = HOST) {
  Accesses accesses;
  int device = -1, stream = call.copy.stream;
  for (size_t i = 0; i < std::min(inputs.size(), call.plan->roles.size()); i++) {
    const Role& role = call.plan->roles[i];
    Kind kind = role.condition < 0 || is_set(inputs[role.condition]) ? role.kind : role.otherwise;
    bool indexed = kind == READ_SOME || kind == WRITE_SOME;
    if (kind == NOTHING || (indexed && any_tensor(inputs, [](auto& index) { return !index.numel(); }))) continue;
    each_tensor(inputs[i], [&](auto& tensor) {
      auto access = locate(tensor);
      if (!access) return;
      bool pinned = access->device < 0;
      if (!pinned && access->device != device && call.copy.stream == HOST) stream = current_stream(device = access->device);
      Row& row = access->row;
      row.kind = kind, row.arguments = 1 << std::min<size_t>(i, 30), row.stream = pinned ? stream_for_pinned : stream;
      log_if_unreturned_result(*access, call.outer);
      add_access(accesses, *access);
    });
  }
  return accesses;
}

// Between devices, a list is copied by one copy_ per tensor.
bool spans_devices(Values inputs) {
  std::optional<c10::Device> first;
  return any_tensor(inputs, [&](auto& tensor) { return tensor.device() != (first ? *first : *(first = tensor.device())); });
}

bool only_calls_others(const Plan& plan, Values inputs) {
  return plan.style == COMPOSITE || is_faked() || any_tensor(inputs, [](auto& tensor) { return !is_plain(tensor); }) ||
      (plan.style == COPY_LIST && spans_devices(inputs));
}

std::unique_ptr<Call> begin(const at::RecordFunction& record) {
  if (current && current->is_in_control()) return nullptr;
  auto plan = plan_of(record);
  Values inputs = record.inputs();
  if (!plan || only_calls_others(*plan, inputs)) return nullptr;
  Style style = plan->style;
  auto call = std::make_unique<Call>(std::move(plan), current);
  if (style == RECORD_STREAM) {
    const at::Tensor& tensor = inputs[0].toTensor();
    c10::Stream stream = inputs[1].toStream();
    if (tensor.is_cuda() && stream.device().is_cuda()) on_record_stream(uintptr_t(tensor.storage().data()), stream_id(stream));
  } else if (logging) {
    bool copies = style == COPY_INTO || style == COPY_TO_NEW;
    Accesses accesses = arguments_of(*call, inputs, copies ? begin_copy(*call, inputs) : HOST);
    if (style == COLLECTIVE && hint == ONLY_READS)
      for (auto& access : accesses) access.row.kind = READ;
    if (style == CUSTOM || style == COLLECTIVE) call->postponed = std::move(accesses);
    for (const auto& access : accesses)
      if (style != HOST_READ || access.device < 0) call->log(access);
  }
  return style == HOST_READ ? nullptr : std::move(call);
}

void finish(Call& call, Values outputs) {
  const Plan& plan = *call.plan;
  for (const auto& access : call.postponed) {
    auto state = state_of(access);
    if (state && (plan.style == COLLECTIVE || state->last_used < call.tick)) call.log(access);
  }
  int64_t began = call.tick;
  if (plan.waits_first) call.tick = next_tick();
  for (const auto& output : outputs) {
    each_tensor(output, [&](auto& tensor) {
      auto access = tensor.is_cuda() ? locate(tensor) : std::nullopt;  // This also tells the block its size.
      auto state = access && plan.writes_results && logging ? state_of(*access) : std::nullopt;
      if (state && state->allocated >= began && !state->last_used) call.log_result(*access, state->owner);
    });
  }
  if (call.copy.stream != HOST && !outputs.empty()) end_copy(call, outputs.back().toTensor());
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& record) {
  std::unique_ptr<Call> call;
  if (running && !hidden_depth) guarded([&] { call = begin(record); });
  if (call) current = call.get();
  return call;
}

void leave(const at::RecordFunction& record, at::ObserverContext* context) {
  if (!context) return;
  auto& call = *static_cast<Call*>(context);
  current = call.outer;
  guarded([&] { finish(call, Values(record.outputs().data(), record.outputs().size())); });
}

}  // namespace

void start_operators() {
  if (!callback)  // A forked child has its parent's.
    callback = at::addGlobalCallback(
        at::RecordFunctionCallback(enter, leave).needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
}

void stop_operators() {
  if (callback) at::removeCallback(std::exchange(callback, 0));
}

int site_here() { return current && current->is_in_control() ? current->site() : current_site(); }

int64_t tick_here() { return current && current->is_in_control() ? current->tick : next_tick(); }

void on_stream_wait(int stream) {
  if (!current || current->plan->style != COLLECTIVE || current->postponed.empty()) return;
  current->tick = next_tick();
  unname_stream(stream);
  for (auto access : std::exchange(current->postponed, {})) {
    if (access.device >= 0) access.row.stream = stream;
    if (current->plan->records_stream) on_record_stream(access.address, stream);
    current->log(access);
  }
}

extern "C" {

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

void tap_correct_argument(const char* name, const char* argument, int kind, const char* condition, int otherwise) {
  Lock lock;
  corrections[name].arguments.push_back({argument, condition, Kind(kind), Kind(otherwise)});
}
}

}  // namespace gpucheck
