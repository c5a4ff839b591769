// Accesses that Python tells us of, since they bypass the dispatcher. Each is on the current stream, or by the host.
#include <algorithm>
#include <vector>

#include "memory.h"
#include "operators.h"
#include "sites.h"

namespace gpucheck {
namespace {

thread_local int kernel_stream = HOST;  // Set while the accesses are those of a kernel, wherever the memory is.

struct Touch {
  int kind, op, argument;
  int64_t tick = next_tick();

  void operator()(Access& access) const {
    Row& row = access.row;
    row.kind = kind, row.op = op, row.arguments = 1 << std::min(argument, 30);
    row.stream = kernel_stream != HOST || access.device() < 0 ? kernel_stream : current_stream(access.device());
    row.site = current_site(), row.thread = current_thread(), row.tick = tick;
    access.is_declared = true;
    log_inside(running_call(), access);
  }
};

Layout layout_from(const int64_t* numbers, int length) {
  Layout layout;
  for (int i = 0; i < length; i++) layout.push_back(numbers[i]);
  return layout;
}

struct Run {
  uintptr_t start, end;
};

// `layout` is that of the tensor which the report names.
std::optional<Access> locate_runs(uintptr_t base, c10::ArrayRef<Run> sorted, Layout layout) {
  layout.push_back(0);
  for (auto [start, end] : sorted) layout.append({int64_t(start - sorted[0].start), int64_t(end - sorted[0].start)});
  return locate(base, sorted[0].start, std::move(layout));
}

}  // namespace

extern "C" {

void tap_touch_as_kernel(int stream) { kernel_stream = stream; }

void tap_touch_tensor(int kind, int op, int argument, const c10::TensorImpl* tensor, bool exports) {
  if (observing()) guarded([&] {
    if (kernel_stream != HOST && tensor->is_cpu()) watch_if_pinned(*tensor);
    Access access;
    if (!locate(*tensor, access)) return;
    Touch{kind, op, argument}(access);
    if (exports) on_export(access);
  });
}

void tap_touch_storage(int kind, int op, c10::StorageImpl* storage, size_t bytes) {
  if (observing()) guarded([&] {
    auto access = locate(c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)), bytes);
    if (access) Touch{kind, op, 0}(*access);
  });
}

// A device block that we do not know starts at `base`.
void tap_touch(int kind, int op, int argument, uintptr_t base, uintptr_t address, const int64_t* layout, int length) {
  if (observing()) guarded([&] {
    if (auto access = locate(base, address, layout_from(layout, length))) Touch{kind, op, argument}(*access);
  });
}

// The runs may lie in several device blocks, or in one pinned block.
void tap_touch_runs(int kind, int op, int argument, const Run* first, size_t count, const int64_t* layout, int length) {
  if (observing()) guarded([&] {
    std::vector<Run> runs(first, first + count);
    std::erase_if(runs, [](Run run) { return run.end <= run.start; });
    std::ranges::sort(runs, {}, &Run::start);
    Touch touch{kind, op, argument};
    bool pinned = layout[LAYOUT_DEVICE] < 0;
    for (c10::ArrayRef<Run> left = runs; !left.empty();) {
      auto [base, next] = pinned ? std::pair(left[0].start, UINTPTR_MAX) : block_around(left[0].start);
      size_t inside = std::ranges::lower_bound(left, next, {}, &Run::start) - left.begin();
      auto access = base ? locate_runs(base, left.slice(0, inside), layout_from(layout, length)) : std::nullopt;
      if (access) touch(*access);
      left = left.slice(inside);
    }
  });
}

// Makes the tensor's block known, whatever its allocator, and returns its dtype.
int tap_introduce(const c10::TensorImpl* tensor) {
  if (running) guarded([&] {
    if (kernel_stream != HOST && tensor->is_cpu()) watch_if_pinned(*tensor);
    Access unused;
    locate(*tensor, unused);
  });
  return int(tensor->dtype().toScalarType());
}

const char* tap_dtype_name(int dtype) {
  thread_local std::string name;
  name.clear();
  if (dtype >= 0) guarded([&] { name = c10::getDtypeNames(c10::ScalarType(dtype)).first; });
  return name.c_str();
}
}

}  // namespace gpucheck
