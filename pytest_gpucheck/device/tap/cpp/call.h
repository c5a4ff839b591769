// One running operator.
#pragma once
#include <ATen/core/Tensor.h>

#include "frames.h"
#include "memory.h"
#include "plans.h"
#include "sites.h"

namespace gpucheck {

using Values = c10::ArrayRef<const c10::IValue>;
using Accesses = c10::SmallVector<Access, 4>;

struct Call : at::ObserverContext {
  Call(std::shared_ptr<const Plan> plan, Call* outer) : plan(std::move(plan)), outer(outer) {}

  std::shared_ptr<const Plan> plan;
  Call* outer;
  const void* frame = innermost_frame();
  int64_t tick = next_tick();  // Taken before it runs, so that a synchronize inside covers it.
  Accesses postponed;

  struct Copy {
    int stream = HOST, target_stream = HOST;
    bool downloads = false, may_overlap_host = false, keeps_strides = false;
  } copy;

  int site() { return site_ < 0 ? site_ = current_site() : site_; }

  // Whether what happens now is the operator's own doing, and not that of the program's code inside it.
  bool is_in_control() const { return plan->style != CUSTOM && !hook_started_since(frame); }

  void log(Access access) {
    Row& row = access.row;
    row.op = plan->op, row.site = site(), row.tick = tick, row.thread = current_thread();
    log_access(access);
  }

  void log_result(Access access, int stream) {
    access.row.kind = WRITE, access.row.arguments = 0;
    access.row.stream = copy.stream != HOST ? copy.stream : stream;
    log(access);
  }

 private:
  int site_ = -1;
};

template <class Visit>
void each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(*value.toTensor().unsafeGetTensorImpl());
  } else if (value.isList()) {
    for (const auto& member : value.toListRef()) each_tensor(member, visit);
  }
}

template <class Test>
bool any_tensor(Values values, Test&& test) {
  bool found = false;
  for (const auto& value : values) each_tensor(value, [&](auto& tensor) { found = found || test(tensor); });
  return found;
}

}  // namespace gpucheck
