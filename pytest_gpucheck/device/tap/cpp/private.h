// What we use of torch's that is closed to others. Include it before any header of ATen's.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

// To derive from it, since it forwards every method that this version of torch has.
#define final
#include <c10/core/impl/VirtualGuardImpl.h>
#undef final

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

namespace gpucheck {

at::StepCallbacks& callbacks_of(const at::RecordFunction& record);
bool& is_observed(const c10::OperatorHandle& handle);

// An explicit instantiation may name private members.
template <auto callbacks, auto definition, auto observed>
struct Expose {
  friend at::StepCallbacks& callbacks_of(const at::RecordFunction& record) {
    return const_cast<at::RecordFunction&>(record).*callbacks;
  }
  friend bool& is_observed(const c10::OperatorHandle& handle) { return const_cast<bool&>((handle.*definition)->op.*observed); }
};

template struct Expose<&at::RecordFunction::step_callbacks_, &c10::OperatorHandle::operatorDef_,
                       &c10::impl::OperatorEntry::is_observed_>;

}  // namespace gpucheck
