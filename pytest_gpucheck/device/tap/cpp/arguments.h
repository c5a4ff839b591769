// Turns an operator's arguments into accesses, by its plan.
#pragma once
#include "call.h"
#include "indexed.h"

namespace gpucheck {

inline bool is_set(const c10::IValue& value) {
  return value.isBool() ? value.toBool() : value.isTensor() ? value.toTensor().defined() : !value.isNone();
}

// A hook for saved tensors, or a formula of forward AD, gets an operator's result before that operator has returned.
inline void log_if_unreturned_result(const c10::TensorImpl& tensor, const Access& access, Call* maker) {
  auto state = maker ? state_of(access) : std::nullopt;
  if (!state || state->last_used) return;
  while (maker && maker->tick != state->allocated) maker = maker->outer;
  if (!maker || !maker->plan->writes_results) return;
  const c10::Storage& storage = tensor.unsafe_storage();
  bool is_all = tensor.numel() * tensor.itemsize() == storage.nbytes() && size_t(span_of(access.layout)) == storage.nbytes();
  Access result = is_all ? access : *locate(storage, storage.nbytes());
  maker->log_result(result, state->owner);
}

// A tensor that is passed twice is one access with two names.
inline void merge_last(Accesses& accesses) {
  const Access& access = accesses.back();
  const Row& row = access.row;
  for (size_t i = 0; i < std::min<size_t>(accesses.size() - 1, 8); i++) {
    Row& same = accesses[i].row;
    if (same.subject != row.subject || same.start != row.start || accesses[i].layout != access.layout) continue;
    auto [weaker, stronger] = std::minmax({same.kind, row.kind});
    if (weaker == READ_SOME || stronger == READ_SOME || stronger == WRITE_SOME) continue;
    same.arguments |= row.arguments, same.kind = weaker == READ && stronger == WRITE ? UPDATE : stronger;
    return accesses.pop_back();
  }
}

inline Indices indices_in(const c10::IValue& value) {
  Indices indices;
  for (const auto& item : value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(value))
    indices.push_back(is_set(item) ? item.toTensor().unsafeGetTensorImpl() : nullptr);
  return indices;
}

// On a GPU, masked_fill_ and masked_scatter_ load every element, and store it again if it is not selected. That loses
// another stream's write to it and harms no read, just as if they only read it. `x[mask] = 1` is a masked_fill_.
inline bool rewrites_the_rest(const Role& role, Kind kind, const Indices& indices, Values inputs) {
  if (kind != WRITE || role.selector != BY_INDICES) return kind == WRITE && role.selector == BY_MASK;
  const at::Tensor& value = inputs[role.index + 1].toTensor();
  auto count = [&](auto test) { return std::ranges::count_if(indices, [&](auto* index) { return index && test(*index); }); };
  return value.is_cpu() && value.numel() == 1 && count([](auto&) { return true; }) == 1 &&
      count([](auto& index) { return is_mask(index) && index.is_cuda(); }) == 1;
}

inline void add_selected(Call& call, Access&& access, const Role& role, Values inputs) {
  Indices indices = indices_in(inputs[role.index]);
  if (role.selector == BY_SHAPE) {
    auto sizes = indices[0]->sizes();
    for (size_t i = 0; i < std::min<size_t>(sizes.size(), access.layout[LAYOUT_RANK]); i++)
      access.layout[LAYOUT_SIZES + 2 * i] = std::min(access.layout[LAYOUT_SIZES + 2 * i], sizes[i]);
    if (indices[0]->numel()) call.accesses.push_back(std::move(access)), merge_last(call.accesses);
    return;
  }
  if (access.device() >= 0 && rewrites_the_rest(role, Kind(access.row.kind), indices, inputs)) {
    call.accesses.push_back(access);
    call.accesses.back().row.kind = READ;
  }
  if (call.style == RELAYED) indices.clear();  // The call inside reads them.
  bool has_dimension = role.dimension >= 0 && inputs[role.dimension].isInt();
  if (narrow(access, role.selector, has_dimension ? inputs[role.dimension].toInt() : 0, indices))
    call.accesses.push_back(std::move(access));
}

inline void collect_arguments(Call& call, Values inputs, int stream_for_pinned) {
  int device = -1, stream = call.copy.stream;
  for (size_t i = 0; i < inputs.size(); i++) {
    const Role& role = call.plan->roles[i];
    Kind kind = role.condition < 0 || is_set(inputs[role.condition]) ? role.kind : role.otherwise;
    if (kind == NOTHING) continue;
    each_tensor(inputs[i], [&](auto& tensor) {
      if (role.is_out && call.style == KERNEL) call.outs.push_back({&tensor, tensor.numel()});
      Access& access = call.accesses.emplace_back();
      if (!locate(tensor, access)) return call.accesses.pop_back();
      bool pinned = access.device() < 0;
      if (pinned && (call.style == RELAYED || any_tensor(inputs, stands_for_device))) return call.accesses.pop_back();
      if (!pinned && access.device() != device && call.copy.stream == HOST) stream = current_stream(device = access.device());
      Row& row = access.row;
      row.kind = tensor.is_nested() ? of_unknown_part(kind) : kind;
      row.arguments = 1 << std::min<size_t>(i, 30), row.stream = pinned ? stream_for_pinned : stream, row.tick = call.tick;
      log_if_unreturned_result(tensor, access, call.outer);
      if (role.selector == WHOLE || call.style == CUSTOM) merge_last(call.accesses);
      else add_selected(call, call.accesses.pop_back_val(), role, inputs);
    });
  }
}

}  // namespace gpucheck
