// What an operator does with each argument: its schema, and the corrections in effects.py.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "lock.h"
#include "log.h"

namespace gpucheck {

struct Role {  // See Effect in effects.py. Here arguments are known by their positions.
  Kind kind;
  int condition = -1;
  Kind otherwise = NOTHING;
  Selector selector = WHOLE;
  int index = -1, dimension = -1;
  bool is_out = false;
};

struct Plan {
  const char* name = nullptr;  // The dispatcher's own string.
  int op;
  Style style;
  std::vector<Role> roles{};
  size_t result_count = 0;
  bool writes_results = true;
  bool returns_argument = false;
  bool records_stream = false;  // NCCL's send and receive tell the allocator so, behind the dispatcher's back.
  bool waits_first = false;  // It reads a size back, and only then launches the kernel that writes.
  bool autocasts = false;
};

struct Correction {
  std::optional<Style> style;
  struct Argument {
    std::string name, condition, index;
    Kind kind, otherwise;
    Selector selector;
  };
  std::vector<Argument> arguments;
};

inline auto& corrections = *new std::unordered_map<std::string, Correction>;

inline void correct(Plan& plan, const c10::FunctionSchema& schema) {
  Lock lock;
  auto found = corrections.find(schema.name());
  if (found == corrections.end()) return;
  plan.style = found->second.style.value_or(plan.style);
  auto position = [&](std::string_view name) { return schema.argumentIndexWithName(name).value_or(-1); };
  for (const auto& [name, condition, index, kind, otherwise, selector] : found->second.arguments) {
    if (name == "return") plan.writes_results = kind != NOTHING;
    bool lacks_condition = !condition.empty() && position(condition) < 0;  // In this overload.
    Role role{lacks_condition ? otherwise : kind, position(condition), otherwise, selector, position(index), position("dim")};
    for (size_t i = 0; i < plan.roles.size(); i++) {
      const auto& argument = schema.arguments()[i];
      if (argument.name() == name || (name == "*" && !argument.is_out())) plan.roles[i] = role;
    }
  }
}

inline std::unique_ptr<Plan> make_plan(const c10::OperatorHandle& handle, bool built_in) {
  using Key = c10::DispatchKey;
  const auto& schema = handle.schema();
  bool composite = handle.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
      !handle.hasKernelForDispatchKey(Key::CPU) && !handle.hasKernelForDispatchKey(Key::CUDA);
  const auto* view = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  Plan plan{.op = 0, .style = !built_in ? CUSTOM : composite || (view && !view->isWrite()) ? COMPOSITE : KERNEL};
  std::string text = schema.name();
  for (const auto& argument : schema.arguments()) {
    const auto* alias = argument.alias_info();
    bool writes = alias && alias->isWrite() && !handle.hasTag(at::Tag::inplace_view);
    Kind write = built_in && !argument.is_out() ? UPDATE : WRITE;
    plan.roles.push_back({.kind = writes ? write : alias ? NOTHING : READ, .is_out = argument.is_out()});
    text += "\n" + argument.name();
  }
  plan.op = operator_id(text);
  plan.returns_argument = view;
  plan.result_count = schema.returns().size();
  plan.waits_first = handle.hasTag(at::Tag::dynamic_output_shape);
  plan.autocasts = handle.hasKernelForDispatchKey(Key::AutocastCUDA);
  plan.records_stream = schema.name() == "c10d::send" || schema.name() == "c10d::recv_";
  correct(plan, schema);
  return std::make_unique<Plan>(std::move(plan));
}

// Null for a profiler's label. Operators outside aten can be redefined, so their plans go to `owner`, and are not kept.
inline const Plan* plan_of(const at::RecordFunction& call, std::unique_ptr<const Plan>& owner) {
  static std::atomic<const Plan*> recent[2048];  // A look-up that needs no lock.
  static auto& by_name_address = *new std::unordered_map<const char*, const Plan*>;
  const char* name = call.name();
  auto& slot = recent[slot_of(uintptr_t(name), 11)];
  if (const Plan* plan = slot.load(std::memory_order_acquire); plan && plan->name == name) return plan;
  auto full_name = call.operator_name();
  if (!full_name) return nullptr;
  {
    Lock lock;
    if (auto found = by_name_address.find(name); found != by_name_address.end()) return slot = found->second;
  }
  auto handle = c10::Dispatcher::singleton().findSchema(*full_name);
  if (!handle) return nullptr;
  bool built_in = std::string_view(name).starts_with("aten::");
  auto plan = make_plan(*handle, built_in);
  plan->name = name;
  if (!built_in) return (owner = std::move(plan)).get();
  Lock lock;
  return by_name_address[name] = plan.release();
}

}  // namespace gpucheck
