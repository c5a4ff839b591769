// Pinned memory: ordinary host memory whose addresses are known.
#pragma once
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>

#include "holding.h"
#include "origins.h"

namespace simulator {

class PinnedMemory final : public at::HostAllocator {
 public:
  DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return DataPtr(nullptr, nullptr, &release, kCPU);
    void* start = alloc_cpu(bytes);
    origins::allocated_on_host(start);
    if (holding::is_on) memset(start, holding::kUnwritten, std::min(bytes, holding::kMostUnwritten));
    std::lock_guard lock(state_mutex);
    ranges_[(const char*)start] = bytes;
    owned_[start].reset(start, free_cpu);
    for (auto* stat : {&stats_.active_requests, &stats_.allocations}) stat->increase(1);
    for (auto* stat : {&stats_.active_bytes, &stats_.allocated_bytes}) stat->increase(bytes);
    stats_.num_host_alloc++;
    return DataPtr(start, start, &release, kCPU);
  }

  // As cudaHostRegister and cudaHostUnregister: false if the range already is, or is not, pinned.
  bool pin(const void* start, size_t bytes) {
    std::lock_guard lock(state_mutex);
    return ranges_.emplace((const char*)start, bytes).second;
  }
  bool unpin(const void* start) {
    std::lock_guard lock(state_mutex);
    return ranges_.erase((const char*)start);
  }

  // The start and size of the pinned range that holds `address`; the size is 0 if there is none.
  std::pair<const char*, size_t> range_at(const void* address) {
    std::lock_guard lock(state_mutex);
    auto after = ranges_.upper_bound((const char*)address);
    if (after == ranges_.begin()) return {};
    auto [start, bytes] = *--after;
    return {start, address < start + bytes ? bytes : 0};
  }
  bool contains(const void* address) { return range_at(address).second; }

  // Keeps the pages of an allocation, but not its tensor. Null for any other address.
  std::shared_ptr<void> memory_at(const void* start) {
    std::lock_guard lock(state_mutex);
    auto found = owned_.find(start);
    return found == owned_.end() ? nullptr : found->second;
  }

  at::HostStats get_stats() override {
    std::lock_guard lock(state_mutex);
    return stats_;
  }
  void reset_accumulated_stats() override { each_stat(&CachingAllocator::Stat::reset_accumulated); }
  void reset_peak_stats() override { each_stat(&CachingAllocator::Stat::reset_peak); }
  bool record_event(void* address, void*, Stream) override { return contains(address); }
  void empty_cache() override {}
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

 private:
  static void release(void* start) {
    auto& self = forever<PinnedMemory>();
    std::lock_guard lock(state_mutex);
    if (auto range = self.ranges_.extract((const char*)start)) {
      for (auto* stat : {&self.stats_.active_requests, &self.stats_.allocations}) stat->decrease(1);
      for (auto* stat : {&self.stats_.active_bytes, &self.stats_.allocated_bytes}) stat->decrease(range.mapped());
      self.stats_.num_host_free++;
    }
    self.owned_.erase(start);
  }

  void each_stat(void (CachingAllocator::Stat::*reset)()) {
    std::lock_guard lock(state_mutex);
    for (auto* stat : {&stats_.active_requests, &stats_.allocations, &stats_.active_bytes, &stats_.allocated_bytes})
      (stat->*reset)();
  }

  std::map<const char*, size_t> ranges_;
  std::map<const void*, std::shared_ptr<void>> owned_;
  at::HostStats stats_;
};

inline PinnedMemory& pinned_memory = forever<PinnedMemory>();

}  // namespace simulator
