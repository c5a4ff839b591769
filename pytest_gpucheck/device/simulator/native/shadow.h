// The shadow of device memory: which bytes are undefined, since nothing wrote them or they come from such bytes.
// It goes by address, and holds only the blocks that have such bytes, so defined memory costs nothing.
#pragma once
#include <c10/core/TensorImpl.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string_view>

#include "undefined.h"  // Made from device/undefined.py.

namespace simulator::shadow {

// The values of a mask's bytes.
constexpr uint8_t kUnwritten = 0, kCarried = 1, kDefined = 0xFF;

// Where undefined bytes come from. Sites are the tap's.
struct Origin {
  Birth birth = EMPTY;
  int site = 0;
  const char* computed_by = nullptr;  // The first operator that did more than move them.
  int computed_at = 0;

  Origin after(std::string_view op) const;
};

// One storage that has undefined bytes.
struct Region {
  char* start;
  size_t size;
  size_t settled = 0;  // All bytes below it are defined.
  std::shared_ptr<uint8_t> mask = nullptr;  // Without one, all bytes from `settled` on are kUnwritten.
  Origin own = {}, carried = {};  // Of its kUnwritten and its kCarried bytes.
  int launches = 0;  // Kernels that are writing to the mask.

  uint8_t* mask_at(const void* address) const { return mask.get() + ((const char*)address - start); }
  const Origin& origin(uint8_t state) const { return state == kUnwritten ? own : carried; }
};

// The bytes of a tensor: runs of equal length, which repeat by steps.
struct View {
  explicit View(const c10::TensorImpl& tensor);  // Empty unless it is strided and has memory.
  explicit View(const c10::StorageImpl& storage);
  View(const void* start, size_t bytes)
      : storage((char*)start), storage_size(bytes), first((char*)start), run(bytes), span(bytes) {}

  char* storage = nullptr;
  size_t storage_size = 0;
  char* first = nullptr;
  size_t run = 0, span = 0;
  c10::SmallVector<std::pair<size_t, size_t>, 4> steps;  // A stride in bytes and a count, the shortest first.
};

inline std::atomic<bool> is_on = false, has_regions = false;
inline thread_local int downloads_are_read = 0;  // Inside tolist().

inline bool any() { return has_regions.load(std::memory_order_relaxed); }

// False if the view is surely defined. It scans nothing.
bool may_be_undefined(const View& view);
// That of the view's first undefined byte.
std::optional<Origin> origin_in(const View& view);
// The view's region, with a mask; null if it has none.
std::shared_ptr<Region> masked(const View& view);
// The same, for the caller to mark bytes of the view as kCarried. Null only outside device memory.
std::shared_ptr<Region> receive(const View& view, const Origin& origin);
std::shared_ptr<Region> hold(std::shared_ptr<Region> region);  // For a caller that only defines bytes.
void release(Region& region);  // After `receive` or `hold`.

void define(const View& view);
void allocated(const c10::StorageImpl& storage);  // All of it is undefined.
void forget(const void* start, size_t bytes);

// A capture may free an input and allocate its block again. The bytes stay, and a replay reads them before it writes them.
void capture_uses(const View& storage);
void captures_ended();

// Made before a storage may be resized. The bytes that it keeps keep their state at the new address.
class Resizing {
 public:
  explicit Resizing(const c10::StorageImpl& storage);
  void finish(bool growth_is_written) const;

 private:
  const c10::StorageImpl* storage_;
  View before_;
  std::shared_ptr<Region> region_;
};

// Tells the check. What gpucheck's own code does is left out, but a replay is always the program's.
void report(Use use, std::string_view op, const Origin& origin, bool is_replay = false);

void follow_kernels(bool follows);  // In shadow_flow.cpp.

}  // namespace simulator::shadow

// For kernels that bypass the dispatcher. None of these is called while a graph captures the kernel.
extern "C" {
// The mask of a storage, valid until the close. Null if all of it is defined, unless it is to be created.
uint8_t* gpucheck_shadow_open(const void* start, size_t bytes, bool create);
// The kernel has stored kCarried bytes there, which come from the undefined byte at `loaded_from`.
void gpucheck_shadow_stored(const void* start, size_t bytes, const void* loaded_from, const char* kernel);
// The kernel has made an address of the undefined byte at `loaded_from`.
void gpucheck_shadow_used(const void* loaded_from, const char* kernel, const char* file, int line);
void gpucheck_shadow_close();
void gpucheck_shadow_define(const void* start, size_t bytes);
}
