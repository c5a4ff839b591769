#include "origins.h"

#include "kernels.h"

namespace simulator::origins {
namespace {

using Refused = void (*)(const char* error, const char* op, const char* argument, int dtype, const char* sizes, int device,
                         const void* base, bool is_first);
std::atomic<int (*)()> current_site = nullptr;
std::atomic<Refused> tell_python = nullptr;

// It needs no lock, and hears of no free: a later allocation takes the slot. Each has an address above a site.
constexpr int kSlotBits = 18, kSiteBits = 22, kAlignmentBits = 6;
std::atomic<uint64_t> slots[1 << kSlotBits];

uint64_t key_of(const void* start) { return uint64_t(start) >> kAlignmentBits << kSiteBits; }
std::atomic<uint64_t>& slot_of(const void* start) { return slots[uint64_t(start) * 0x9E3779B97F4A7C15 >> (64 - kSlotBits)]; }

}  // namespace

void allocated_on_host(const void* start) {
  auto* site_now = current_site.load(std::memory_order_relaxed);
  if (!site_now || !start) return;
  int site = InsideKernel::is_inside ? 0 : site_now();
  slot_of(start).store(key_of(start) | (site >> kSiteBits ? 0 : site), std::memory_order_relaxed);
}

void refused(const FunctionSchema& schema, const Stack& arguments, const char* error) {
  constexpr int kMostTensors = 64;
  Refused tell = tell_python;
  int count = 0;
  for (size_t i = 0; tell && i < arguments.size(); i++) {
    each_tensor(arguments[i], [&](const Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number() || !tensor.has_storage() || count == kMostTensors) return;
      bool is_own = tensor.is_cuda() || tensor.storage().resizable();  // NumPy's memory is not.
      tell(error, schema.name().c_str(), schema.arguments()[i].name().c_str(), int(tensor.scalar_type()),
           str(tensor.sizes()).c_str(), tensor.get_device(), is_own ? tensor.storage().data() : nullptr, !count++);
    });
  }
}

extern "C" {

void gpucheck_origins_follow(int (*site)(), Refused tell) { current_site = site, tell_python = tell; }

int gpucheck_origins_site_on_host(const void* start) {
  uint64_t slot = slot_of(start), site = slot & ((1 << kSiteBits) - 1);
  return start && slot - site == key_of(start) ? site : 0;
}
}

}  // namespace simulator::origins
