#include "composites.h"

#include "lock.h"

namespace gpucheck {
namespace {

std::atomic<bool> may_leave_out{false};
auto& left_out = *new std::vector<c10::OperatorName>;  // By name, since a library can take its operator back.

// Returns whether that is a change.
bool set_observed(const c10::OperatorName& name, bool value) {
  auto handle = c10::Dispatcher::singleton().findSchema(name);
  return handle && std::exchange(is_observed(*handle), value) != value;
}

}  // namespace

void leave_out_from_now_on(const at::RecordFunction& composite) {
  if (!may_leave_out) return;
  auto name = composite.operator_name();
  Lock lock;
  if (may_leave_out && name && set_observed(*name, false)) left_out.push_back(*name);
}

void report_composites() {
  if (!may_leave_out) return;
  Lock lock;
  may_leave_out = false;
  for (const auto& name : std::exchange(left_out, {})) set_observed(name, true);
}

extern "C" void tap_leave_out_composites(bool allowed) {
  if (allowed) may_leave_out = true;
  else report_composites();
}

}  // namespace gpucheck
