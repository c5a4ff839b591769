// What an operator does with each argument: its schema, and the corrections in effects.py.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "lock.h"
#include "log.h"

namespace gpucheck {

struct Role {
  Kind kind;
  int condition = -1;  // An argument. Unless it is true or a tensor, `otherwise` applies.
  Kind otherwise = NOTHING;
};

struct Plan {
  int op;
  Style style;
  std::vector<Role> roles;
  bool writes_results = true;
  bool records_stream = false;  // NCCL's send and receive tell the allocator so, behind the dispatcher's back.
  bool waits_first = false;  // It reads a size back, and only then launches the kernel that writes.
};

struct Correction {
  std::optional<Style> style;
  struct Argument {
    std::string name, condition;
    Kind kind, otherwise;
  };
  std::vector<Argument> arguments;
};

inline auto& corrections = *new std::unordered_map<std::string, Correction>;

inline void correct(Plan& plan, const c10::FunctionSchema& schema) {
  Lock lock;
  auto found = corrections.find(schema.name());
  if (found == corrections.end()) return;
  plan.style = found->second.style.value_or(plan.style);
  for (const auto& [name, condition, kind, otherwise] : found->second.arguments) {
    if (name == "return") plan.writes_results = kind != NOTHING;
    Role role{kind, schema.argumentIndexWithName(condition).value_or(-1), otherwise};
    for (size_t i = 0; i < plan.roles.size(); i++) {
      const auto& argument = schema.arguments()[i];
      if (argument.name() == name || (name == "*" && !argument.is_out())) plan.roles[i] = role;
    }
  }
}

inline std::shared_ptr<const Plan> make_plan(const c10::OperatorHandle& handle, bool built_in) {
  using Key = c10::DispatchKey;
  const auto& schema = handle.schema();
  bool composite = handle.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
      !handle.hasKernelForDispatchKey(Key::CPU) && !handle.hasKernelForDispatchKey(Key::CUDA);
  Plan plan{.style = !built_in ? CUSTOM : composite ? COMPOSITE : KERNEL};
  std::string text = schema.name();
  for (const auto& argument : schema.arguments()) {
    const auto* alias = argument.alias_info();
    bool writes = alias && alias->isWrite() && !handle.hasTag(at::Tag::inplace_view);
    Kind write = built_in && !argument.is_out() ? UPDATE : WRITE;
    plan.roles.push_back({writes ? write : alias ? NOTHING : READ});
    text += "\n" + argument.name();
  }
  plan.op = operator_id(text);
  plan.waits_first = handle.hasTag(at::Tag::dynamic_output_shape);
  plan.records_stream = schema.name() == "c10d::send" || schema.name() == "c10d::recv_";
  correct(plan, schema);
  return std::make_shared<Plan>(std::move(plan));
}

// Null for a profiler's label. Operators outside aten can be redefined, so their plans are not kept.
inline std::shared_ptr<const Plan> plan_of(const at::RecordFunction& call) {
  static auto& by_name_address = *new std::unordered_map<const char*, std::shared_ptr<const Plan>>;
  const char* name = call.name();
  bool built_in = std::string_view(name).starts_with("aten::");
  if (built_in) {
    Lock lock;
    if (auto found = by_name_address.find(name); found != by_name_address.end()) return found->second;
  }
  auto full_name = call.operator_name();
  auto handle = full_name ? c10::Dispatcher::singleton().findSchema(*full_name) : std::nullopt;
  if (!handle) return nullptr;
  auto plan = make_plan(*handle, built_in);
  Lock lock;
  return built_in ? by_name_address[name] = plan : plan;
}

}  // namespace gpucheck
