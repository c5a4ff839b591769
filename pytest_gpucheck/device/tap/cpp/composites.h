// Most calls are views and other composites, which touch no memory themselves. While we are the only observer of
// operators, we tell torch not to report them. See composites.py.
#pragma once
#include "private.h"

namespace gpucheck {

// The call must have no other observer.
void leave_out_from_now_on(const at::RecordFunction& composite);
// It lasts until Python allows leaving them out again.
void report_composites();

}  // namespace gpucheck
