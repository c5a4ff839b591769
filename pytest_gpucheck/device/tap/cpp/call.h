// One running operator.
#pragma once
#include <ATen/core/Tensor.h>

#include "frames.h"
#include "memory.h"
#include "operators.h"
#include "plans.h"
#include "sites.h"
#include "sparse.h"
#include "stashes.h"

namespace gpucheck {

using Values = c10::ArrayRef<const c10::IValue>;
using Accesses = c10::SmallVector<Access, 4>;

struct Call : at::ObserverContext {
  Call(const Plan* plan, Style style, Call* outer) : plan(plan), style(style), outer(outer) {}

  const Plan* plan;
  std::unique_ptr<const Plan> owned_plan;
  Style style;  // The plan's, unless this call's arguments or modes change it.
  Call* outer;
  const void* frame = innermost_frame();
  int thread = current_thread();
  int64_t tick = next_tick();  // Taken before it runs, so that a synchronize inside covers it.
  bool enters_autograd = false;
  bool logged_inside = false;
  Accesses accesses;  // Those that are not logged yet.
  c10::SmallVector<std::pair<const c10::TensorImpl*, int64_t>, 2> outs;  // Each `out=`, and its number of elements.
  c10::Storage resized;
  WeakStorages storages;  // Those of a collective.

  struct Copy {
    int stream = HOST, target_stream = HOST;
    bool downloads = false, may_overlap_host = false, keeps_strides = false;
  } copy;

  int site() { return site_ < 0 ? site_ = current_site() : site_; }

  bool looks_inside() const { return style == CUSTOM || style == RELAYED || style == FUSED; }

  // Whether what happens now is the operator's own doing, and not that of the program's code inside it.
  bool is_in_control() const { return !looks_inside() && !hook_started_since(frame); }

  void log(Access& access) {
    Row& row = access.row;
    row.op = plan->op, row.site = site(), row.tick = tick, row.thread = thread;
    log_inside(outer, access);
  }

  void log_result(Access& access, int stream) {
    access.row.kind = WRITE, access.row.arguments = 0;
    access.row.stream = copy.stream != HOST ? copy.stream : stream;
    log(access);
  }

 private:
  int site_ = -1;
};

// A sparse tensor is visited as its dense parts.
template <class Visit>
void each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (!value.toTensor().defined()) return;
    const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
    if (!is_sparse(tensor)) return visit(tensor);
    for (const auto* part : parts_of(tensor)) visit(*part);
  } else if (value.isList()) {
    for (const auto& member : value.toListRef()) {
      if (member.isInt()) break;
      each_tensor(member, visit);
    }
  }
}

template <class Test>
bool any_tensor(Values values, Test&& test) {
  bool found = false;
  for (const auto& value : values) each_tensor(value, [&](auto& tensor) { found = found || test(tensor); });
  return found;
}

}  // namespace gpucheck
