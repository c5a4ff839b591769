#include "allocators.h"

#include <string_view>
#include <typeinfo>

#include "memory.h"
#include "operators.h"

namespace gpucheck {
namespace {

std::atomic<c10::DeleterFnPtr> stream_ordered_free{nullptr};

void report_and_free(void* address) {
  if (running) guarded([&] { report_free(uintptr_t(address)); });
  stream_ordered_free.load()(address);
}

// The stream-ordered allocator never looks at a deleter, unlike the native one's record_stream.
bool watch_free(c10::DataPtr& pointer) {
  c10::DeleterFnPtr deleter = pointer.get_deleter();
  if (deleter == report_and_free) return true;
  if (pointer.get_context() != pointer.get()) return false;  // As for a copy-on-write tensor.
  stream_ordered_free = deleter;
  return pointer.compare_exchange_deleter(deleter, report_and_free);
}

}  // namespace

void adopt_if_untraced(const c10::Storage& storage) {
  c10::Allocator* allocator = storage.allocator();
  if (!allocator) return;  // The memory is borrowed.
  // The allocators' headers need CUDA's, which we build without.
  std::string_view type = typeid(*allocator).name();
  auto is = [&](std::string_view name) { return type.find(name) != type.npos; };
  if (is("NativeCachingAllocator") || is("simulator")) return;  // The block is older than the tap.
  bool sees_free = is("CudaMallocAsync") && watch_free(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks());
  on_allocation(address_of(storage), storage.device().index(), tick_of_result(), site_here(), sees_free ? nullptr : &storage);
}

}  // namespace gpucheck
