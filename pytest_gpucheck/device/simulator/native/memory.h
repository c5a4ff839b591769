// Device memory, in host memory. Sizes, reuse and statistics follow torch's caching allocator: segments
// belong to a stream and a pool, and are split into blocks.
#pragma once
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/TensorImpl.h>
#include <sys/mman.h>

#include <cstring>
#include <list>
#include <map>

#include "host_memory.h"
#include "shadow.h"
#include "streams.h"

namespace simulator {

using PoolId = std::pair<unsigned long long, unsigned long long>;  // {0, 0} is the ordinary pool.
constexpr size_t kMiB = 1 << 20;

struct Block;
using FreeBlocks = std::map<std::pair<size_t, char*>, Block*>;

struct Segment {
  std::shared_ptr<char> memory;  // A graph that uses it shares it, so a replay never hits unmapped pages.
  size_t size;
  Stream stream;
  PoolId pool;
  bool small;
  FreeBlocks* free_blocks;
  Block* first = nullptr;
};

struct Block {
  enum State { kFree, kAllocated, kAwaitingStreams };
  Segment* segment;
  char* start;
  size_t size;
  Block* previous = nullptr;
  Block* next = nullptr;
  State state = kFree;
  size_t requested = 0;
  uint64_t serial = 0;
  std::vector<Stream> recorded = {};
  // What it was made for, if that was a tensor. A kernel of the user's passes only its address.
  std::optional<weak_intrusive_ptr<StorageImpl>> storage = {};
  ScalarType dtype = ScalarType::Undefined;

  bool is_split() const { return previous || next; }
};

class DeviceMemory final : public DeviceAllocator {
 public:
  using Stats = CachingDeviceAllocator::DeviceStats;
  using Filter = std::function<bool(Stream)>;  // Called under state_mutex.

  size_t capacity = 0;
  double fractions[kMaxDevices] = {1, 1, 1, 1, 1, 1, 1, 1};
  std::map<char*, Segment> segments;
  std::multimap<const char*, std::pair<size_t, DeviceIndex>> shared;  // Storages that other processes map too.
  // Told of each block while memory history is recorded.
  std::atomic<void (*)(const Block&, bool allocated)> historian = nullptr;

  DataPtr allocate(size_t bytes) override { return holding::is_on && bytes ? holding::allocate(bytes) : allocate_best_fit(bytes); }

  DataPtr allocate_best_fit(size_t bytes) {
    Stream stream = current_stream();
    has_context[stream.device_index()].store(true, std::memory_order_relaxed);
    if (bytes == 0) return DataPtr(nullptr, stream.device());
    Block* block;
    {
      std::lock_guard lock(state_mutex);
      block = take(bytes, stream);
    }
    return hand_out(block);
  }

  // Takes a block back that a checkpoint had. Null unless all of its bytes are free.
  DataPtr allocate_at(char* start, size_t size, size_t bytes) {
    Block* block;
    {
      std::lock_guard lock(state_mutex);
      Segment* segment = segment_at(start);
      block = segment ? segment->first : nullptr;
      while (block && block->start + block->size <= start) block = block->next;
      if (!block || block->state != Block::kFree || block->start + block->size < start + size) return {};
      set_listed(block, false);
      if (Block* front = block; front->start < start) {
        block = split(front, start - front->start);
        set_listed(front, true);
      }
      if (block->size > size) set_listed(split(block, size), true);
      claim(block, bytes);
    }
    return hand_out(block);
  }

  static Block* block_of(const DataPtr& pointer) { return pointer.cast_context<Block>(&release); }

  static void introduce(const TensorImpl& tensor) {
    Block* block = tensor.unsafe_storage() ? block_of(tensor.unsafe_storage().data_ptr()) : nullptr;
    if (!block || block->storage) return;
    std::lock_guard lock(state_mutex);
    block->storage = tensor.unsafe_storage().getWeakStorageImpl();
    block->dtype = tensor.dtype().toScalarType();
  }

  void recordStream(const DataPtr& pointer, Stream stream) override {
    std::lock_guard lock(state_mutex);
    Block* block = block_of(pointer);
    if (!block || stream == block->segment->stream) return;
    if (std::ranges::find(block->recorded, stream) == block->recorded.end()) block->recorded.push_back(stream);
  }

  void emptyCache(MempoolId_t) override {
    std::lock_guard lock(state_mutex);
    if (streams.open_captures) return;
    for (int device = 0; device < device_count; device++) unmap_unused(device);
  }

  Stats getDeviceStats(DeviceIndex device) override {
    std::lock_guard lock(state_mutex);
    return stats_[gpu(device).index()];
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    std::lock_guard lock(state_mutex);
    Stats& stats = each_stat(device, &CachingAllocator::Stat::reset_accumulated);
    stats.num_ooms = stats.num_alloc_retries = stats.num_device_alloc = stats.num_device_free = 0;
  }
  void resetPeakStats(DeviceIndex device) override {
    std::lock_guard lock(state_mutex);
    each_stat(device, &CachingAllocator::Stat::reset_peak);
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    std::lock_guard lock(state_mutex);
    return {capacity - reserved(gpu(device).index()), capacity};
  }
  bool initialized() override { return true; }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

  // The caller holds state_mutex.
  Segment* segment_at(const void* address) {
    auto after = segments.upper_bound((char*)address);
    if (after == segments.begin()) return nullptr;
    auto& [start, segment] = *--after;
    return address < start + segment.size ? &segment : nullptr;
  }

  // The caller holds state_mutex.
  void require_host_room(size_t bytes) {
    if (host_has_room(bytes)) return;
    for (int device = 0; device < device_count && !streams.open_captures; device++) unmap_unused(device);
    if (!host_has_room(bytes)) not_simulated(kHostIsFull);
  }

  // Until end_routing, the allocations that `filter` accepts come from `pool`.
  void begin_routing(PoolId pool, Filter filter) {
    std::lock_guard lock(state_mutex);
    pool_users_[pool]++;
    routes_.emplace_front(pool, std::move(filter));
  }
  void end_routing(PoolId pool) {
    std::lock_guard lock(state_mutex);
    auto route = std::ranges::find(routes_, pool, &Route::first);
    if (route != routes_.end()) routes_.erase(route);
  }
  bool is_routing() {
    std::lock_guard lock(state_mutex);
    return !routes_.empty();
  }
  void reclaim_parked() {
    std::lock_guard lock(state_mutex);
    awaiting_.merge(parked_);
  }
  int add_pool_users(PoolId pool, int change) {
    std::lock_guard lock(state_mutex);
    return pool_users_[pool] += change;
  }

 private:
  using Route = std::pair<PoolId, Filter>;

  static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
  size_t reserved(DeviceIndex device) const { return stats_[device].reserved_bytes[0].current; }

  bool host_has_room(size_t bytes) const {
    size_t spare = host_bytes_to_spare(), at_most = bytes;
    for (int device = 0; device < device_count; device++) at_most += reserved(device);
    if (at_most <= spare) return true;
    for (auto& [start, segment] : segments) bytes += untouched_bytes(start, segment.size);
    return bytes <= spare;
  }

  void count(const Segment& segment, CachingAllocator::StatArray Stats::* which, int64_t change) {
    auto& all = stats_[segment.stream.device_index()].*which;
    for (auto* stat : {&all[0], &all[segment.small ? 1 : 2]})
      change < 0 ? stat->decrease(-change) : stat->increase(change);
  }

  Stats& each_stat(DeviceIndex device, void (CachingAllocator::Stat::*reset)()) {
    Stats& s = stats_[gpu(device).index()];
    for (auto* all : {&s.allocation, &s.segment, &s.active, &s.inactive_split, &s.allocated_bytes,
                      &s.reserved_bytes, &s.active_bytes, &s.inactive_split_bytes, &s.requested_bytes})
      for (auto& stat : *all) (stat.*reset)();
    return s;
  }

  void set_listed(Block* block, bool listed) {
    Segment& segment = *block->segment;
    if (listed) segment.free_blocks->emplace(std::pair(block->size, block->start), block);
    else segment.free_blocks->erase({block->size, block->start});
    if (!block->is_split()) return;
    count(segment, &Stats::inactive_split, listed ? 1 : -1);
    count(segment, &Stats::inactive_split_bytes, listed ? block->size : -block->size);
  }

  Block* take(size_t bytes, Stream stream) {
    if (!awaiting_.empty()) reclaim_awaiting(streams.now());
    size_t size = round_up(bytes, 512);
    bool small = size <= kMiB;
    auto route = std::ranges::find_if(routes_, [&](Route& route) { return route.second(stream); });
    PoolId pool = route == routes_.end() ? PoolId() : route->first;
    FreeBlocks& free_blocks = free_[{stream.device_index(), stream.id(), pool, small}];
    auto best = free_blocks.lower_bound({size, nullptr});
    Block* block = best == free_blocks.end() ? map({nullptr, size, stream, pool, small, &free_blocks}) : best->second;
    set_listed(block, false);
    if (size_t spare = block->size - size; small ? spare > 0 : spare > kMiB) set_listed(split(block, size), true);
    claim(block, bytes);
    return block;
  }

  // Returns the rest.
  static Block* split(Block* block, size_t size) {
    auto* rest = new Block{block->segment, block->start + size, block->size - size, block, block->next};
    if (rest->next) rest->next->previous = rest;
    block->next = rest;
    block->size = size;
    return rest;
  }

  void claim(Block* block, size_t bytes) {
    block->state = Block::kAllocated;
    block->requested = bytes;
    block->storage.reset();
    block->serial = ++allocations_;
    count_allocated(*block, 1);
    count_active(*block, 1);
  }

  DataPtr hand_out(Block* block) {
    Device device = block->segment->stream.device();
    if (shadow::any()) shadow::forget(block->start, block->size);  // A replay writes to free blocks too.
    if (auto note = historian.load()) note(*block, true);
    trace(device.index(), &Trace::trace_gpu_memory_allocation, block->start);
    return DataPtr(block->start, block, &release, device);
  }

  void count_allocated(const Block& block, int sign) {
    count(*block.segment, &Stats::allocation, sign);
    count(*block.segment, &Stats::allocated_bytes, sign * block.size);
  }
  void count_active(const Block& block, int sign) {
    count(*block.segment, &Stats::active, sign);
    count(*block.segment, &Stats::active_bytes, sign * block.size);
    count(*block.segment, &Stats::requested_bytes, sign * block.requested);
  }

  // `wanted.size` is the size of the block that the new segment must hold.
  Block* map(Segment wanted) {
    DeviceIndex device = wanted.stream.device_index();
    size_t needed = wanted.size, limit = capacity * fractions[device];
    size_t size = wanted.small ? 2 * kMiB : needed < 10 * kMiB ? 20 * kMiB : round_up(needed, 2 * kMiB);
    if (size > limit || reserved(device) + size > limit) {
      stats_[device].num_alloc_retries++;
      if (!streams.open_captures) unmap_unused(device);
      if (auto best = wanted.free_blocks->lower_bound({needed, nullptr}); best != wanted.free_blocks->end())
        return best->second;
      if (reserved(device) + size > limit) size = needed;  // A device of a few MiB has no room to spare.
      if (size > limit || reserved(device) + size > limit) out_of_memory(device, needed);
    }
    require_host_room(size);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) not_simulated(kHostIsFull);
    wanted.memory.reset((char*)start, [size](char* pages) { munmap(pages, size); });
    wanted.size = size;
    Segment& segment = segments.emplace((char*)start, std::move(wanted)).first->second;
    segment.first = new Block{&segment, (char*)start, size};
    set_listed(segment.first, true);
    count(segment, &Stats::segment, 1);
    count(segment, &Stats::reserved_bytes, size);
    stats_[device].num_device_alloc++;
    return segment.first;
  }

  [[noreturn]] void out_of_memory(DeviceIndex device, size_t needed) {
    using CachingAllocator::format_size;
    stats_[device].num_ooms++;
    size_t allocated = stats_[device].allocated_bytes[0].current;
    C10_THROW_ERROR(
        OutOfMemoryError,
        str("CUDA out of memory. Tried to allocate ", format_size(needed), ". GPU ", int(device),
            " has a total capacity of ", format_size(capacity), " of which ", format_size(capacity - reserved(device)),
            " is free. Of the allocated memory ", format_size(allocated), " is allocated by PyTorch, and ",
            format_size(reserved(device) - allocated), " is reserved by PyTorch but unallocated. ",
            "This GPU is simulated: gpucheck_sim_gpu and gpucheck_sim_memory in pytest's ini file set its size."));
  }

  void unmap_unused(DeviceIndex device) {
    if (!awaiting_.empty()) streams.skip_to(awaiting_.rbegin()->first);
    reclaim_awaiting(std::numeric_limits<double>::infinity());
    std::erase_if(segments, [&](auto& entry) {
      const Segment& segment = entry.second;
      Block* block = segment.first;
      if (segment.stream.device_index() != device || block->state != Block::kFree || block->next) return false;
      if (pool_users_[segment.pool] > 0) return false;
      set_listed(block, false);
      count(segment, &Stats::segment, -1);
      count(segment, &Stats::reserved_bytes, -segment.size);
      stats_[device].num_device_free++;
      delete block;
      return true;
    });
  }

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    auto& self = forever<DeviceMemory>();
    if (shadow::any()) shadow::forget(block->start, block->size);
    if (auto note = self.historian.load()) note(*block, false);
    trace(block->segment->stream.device_index(), &Trace::trace_gpu_memory_deallocation, block->start);
    std::lock_guard lock(state_mutex);
    self.count_allocated(*block, -1);
    if (block->recorded.empty()) return self.reclaim(block);
    double done_at = 0;
    bool is_held = holding::is_on && std::ranges::any_of(block->recorded, holding::is_behind);
    for (Stream stream : std::exchange(block->recorded, {})) done_at = std::max(done_at, streams.state(stream).busy_until);
    block->state = Block::kAwaitingStreams;
    (is_held ? self.parked_ : self.awaiting_).emplace(done_at, block);
  }

  void reclaim_awaiting(double now) {
    while (!awaiting_.empty() && awaiting_.begin()->first <= now) reclaim(awaiting_.extract(awaiting_.begin()).mapped());
  }

  void reclaim(Block* block) {
    count_active(*block, -1);
    block->state = Block::kFree;
    if (block->next && block->next->state == Block::kFree) {
      set_listed(block->next, false);
      absorb_next(block);
    }
    if (block->previous && block->previous->state == Block::kFree) {
      block = block->previous;
      set_listed(block, false);
      absorb_next(block);
    }
    set_listed(block, true);
  }

  static void absorb_next(Block* block) {
    std::unique_ptr<Block> next(block->next);
    block->size += next->size;
    block->next = next->next;
    if (block->next) block->next->previous = block;
  }

  std::map<std::tuple<DeviceIndex, StreamId, PoolId, bool>, FreeBlocks> free_;
  std::multimap<double, Block*> awaiting_;  // Freed after record_stream, by the time their streams are done.
  std::multimap<double, Block*> parked_;    // The same, while their streams have work that is held back.
  std::list<Route> routes_;
  std::map<PoolId, int> pool_users_;
  Stats stats_[kMaxDevices];
  uint64_t allocations_ = 0;
};

inline DeviceMemory& device_memory = forever<DeviceMemory>();

}  // namespace simulator
