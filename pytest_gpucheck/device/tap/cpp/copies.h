// Copies between devices, or between a device and the host, as ATen's Copy.cu makes them.
#pragma once
#include "call.h"

namespace gpucheck {

inline void log_fence(Call& call, int waiter, int source) {
  constexpr int64_t EVENT = 1;  // No real event has this address.
  log_ordering(RECORD, source, EVENT + 2 * (current_thread() + 1), call.site());
  log_ordering(WAIT, waiter, EVENT + 2 * (current_thread() + 1), call.site());
}

inline bool copies_to_meta(const Call& call, Values inputs) {
  return call.style == COPY_INTO ? inputs[0].toTensor().is_meta() : inputs[3].isDevice() && inputs[3].toDevice().is_meta();
}

// Returns the stream that uses the host's side. That is the host itself where torch first gathers
// the bytes into a temporary, since they are then done with when the call returns.
inline int begin_copy(Call& call, Values inputs) {
  bool into = call.style == COPY_INTO;
  const at::Tensor& source = inputs[into ? 1 : 0].toTensor();
  const at::Tensor* target = into ? &inputs[0].toTensor() : nullptr;
  c10::Device from = source.device();
  c10::Device to = into ? target->device() : inputs[3].isNone() ? from : inputs[3].toDevice();
  if (to.is_cuda() && !to.has_index()) to.set_index(current_device());
  bool supported = (from.is_cuda() || from.is_cpu()) && (to.is_cuda() || to.is_cpu());
  if (!supported || (from.is_cpu() && to.is_cpu()) || from == to || !source.numel()) return HOST;

  auto& copy = call.copy;
  copy.stream = current_stream((from.is_cuda() ? from : to).index());
  if (from.is_cuda() && to.is_cuda()) {
    // torch makes this fence too, but only after we have logged the accesses.
    log_fence(call, copy.stream, copy.target_stream = current_stream(to.index()));
    call.tick = next_tick();
    return HOST;
  }
  copy.keeps_strides = source.is_non_overlapping_and_dense() &&
      (into ? source.dtype() == target->dtype() && source.strides() == target->strides()
            : inputs[1].isNone() || inputs[1].toScalarType() == source.scalar_type());
  copy.downloads = to.is_cpu();
  copy.may_overlap_host = inputs[into ? 2 : 5].toBool();
  if (copy.downloads && !into) return HOST;  // The result does not exist yet.
  const at::Tensor& host = copy.downloads ? *target : source;
  bool direct = copy.keeps_strides || (host.is_contiguous() && (!into || host.numel() == target->numel()));
  copy.may_overlap_host &= watch_if_pinned(*host.unsafeGetTensorImpl()) && direct;
  return direct || copy.downloads ? copy.stream : HOST;
}

inline void end_copy(Call& call, const at::Tensor& result) {
  auto& copy = call.copy;
  if (copy.target_stream != HOST) log_fence(call, copy.target_stream, copy.stream);
  if (!copy.downloads) return;
  if (call.style == COPY_TO_NEW && copy.may_overlap_host) {
    const auto& host = *result.unsafeGetTensorImpl();
    copy.may_overlap_host = (copy.keeps_strides || result.is_contiguous()) && is_plain(host) && watch_if_pinned(host);
    if (Access access; copy.may_overlap_host && locate(host, access)) call.log_result(access, HOST);
  }
  // A download to pageable memory blocks in CUDA itself, which the trace does not report.
  if (!copy.may_overlap_host) log_ordering(SYNC_STREAM, copy.stream, 0, call.site());
}

}  // namespace gpucheck
