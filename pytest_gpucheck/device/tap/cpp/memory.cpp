#include "memory.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <map>
#include <vector>

#include "allocators.h"
#include "lock.h"
#include "sites.h"

namespace gpucheck {
namespace {

struct Block {
  int64_t id;  // 0 once it is freed. Its entry stays, since the allocator soon hands the address out again.
  int device;
  int origin = 0;
  size_t size = 0;  // The trace gives none, so it is 0 until a tensor shows it.
  BlockState state{};
  std::vector<int> kept_for{};
  // For pinned blocks and those of an opaque allocator, which are not traced. A strong reference would move the free.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage{};
  int pool = 0;  // The MemPool that it came from, if any.
  bool is_logged = false;
  bool is_followed = false;  // A graph uses it, so its free matters even between tests.
  // A kernel's accesses are declared just before or after its addresses are taken, on the same stream.
  bool was_declared = false;
  int64_t unseen_since = 0;
  int exported_on = HOST;  // The stream that was current then.
};

using Blocks = std::map<uintptr_t, Block>;
using Entry = Blocks::value_type;

auto& device_blocks = *new Blocks;
auto& pinned_blocks = *new Blocks;
std::atomic<bool> any_pinned{false};
int64_t block_count = 0;
auto& freed_blocks = *new std::vector<int64_t>;  // Of those that are followed: each one's number, and the site.
bool follows_opaque = false;
std::atomic<int> open_captures{0};
thread_local std::vector<std::pair<int, int>> entered_pools;  // A device and a MemPool.

// An operator asks for each of its blocks several times, and the tree is slow to search.
Entry*& recent_block(uintptr_t address) {
  static Entry* recent[1 << 11];
  return recent[slot_of(address, 11)];
}

Entry* starting_at(Blocks& blocks, uintptr_t address) {
  Entry*& recent = recent_block(address);
  bool is_device = &blocks == &device_blocks;
  if (is_device && recent && recent->first == address) return recent;
  auto found = blocks.find(address);
  if (found == blocks.end()) return nullptr;
  return is_device ? recent = &*found : &*found;
}

void release(Entry& entry, int site, int thread) {
  Block& block = entry.second;
  if (block.is_followed) freed_blocks.insert(freed_blocks.end(), {block.id, site});
  if (block.is_logged) {
    Row row{.start = int64_t(entry.first), .site = site, .subject = block.id, .tick = next_tick(),
            .arguments = block.pool, .origin = block.origin, .thread = thread};
    auto log = [&](Kind kind, int stream) { row.kind = kind, row.stream = stream, append(row); };
    for (int stream : block.kept_for) log(KEEP_FOR, stream);
    log(FREE, block.storage ? HOST : block.state.owner);
  }
  block.id = 0, block.is_logged = block.is_followed = false;
}

Blocks::iterator erase(Blocks& blocks, Blocks::iterator entry) {
  recent_block(entry->first) = nullptr;
  return blocks.erase(entry);
}

bool has_ended(const Entry& entry) {
  const auto& storage = entry.second.storage;
  if (!entry.second.id) return true;
  return storage && (storage->expired() || uintptr_t(storage->_unsafe_get_target()->data()) != entry.first);
}

// Returns the first from `entry` on that has not ended.
Blocks::iterator skip_ended(Blocks& blocks, Blocks::iterator entry) {
  while (entry != blocks.end() && has_ended(*entry)) release(*entry, 0, 0), entry = erase(blocks, entry);
  return entry;
}

void release_ended(Blocks& blocks) {
  for (auto entry = blocks.begin(); (entry = skip_ended(blocks, entry)) != blocks.end();) entry++;
}

// Call it before adding an entry.
void make_room(Blocks& blocks) {
  static size_t sweep_at[2] = {64, 64};
  size_t& limit = sweep_at[&blocks == &pinned_blocks];
  if (blocks.size() < limit) return;
  release_ended(blocks);
  limit = 64 + 4 * blocks.size();
}

Entry* last_up_to(Blocks& blocks, uintptr_t address) {
  for (auto entry = blocks.upper_bound(address); entry != blocks.begin(); entry = erase(blocks, entry)) {
    if (!has_ended(*--entry)) return &*entry;
    release(*entry, 0, 0);
  }
  return nullptr;
}

// By range, since DLPack and NumPy give a block further storages.
Entry* containing(Blocks& blocks, uintptr_t address) {
  if (Entry* entry = starting_at(blocks, address); entry && !has_ended(*entry)) return entry;
  Entry* entry = last_up_to(blocks, address);
  return entry && address < entry->first + entry->second.size ? entry : nullptr;
}

Entry& pinned_at(uintptr_t start) {
  make_room(pinned_blocks);
  Entry* entry = containing(pinned_blocks, start);
  return entry ? *entry : *pinned_blocks.emplace(start, Block{.id = ++block_count, .device = -1}).first;
}

// Completes an access that has its layout. False for host memory that is not watched.
bool find_block(Access& access, const c10::Storage* storage, uintptr_t base, uintptr_t address) {
  int device = access.device();
  Blocks& blocks = device < 0 ? pinned_blocks : device_blocks;
  std::unique_lock lock(tables_mutex);
  Entry* entry = containing(blocks, device < 0 ? address : base);
  if (!entry) {
    if (device < 0) return false;
    lock.unlock();
    if (storage) adopt_if_untraced(*storage);
    lock.lock();
    if (!(entry = containing(blocks, base))) entry = &*blocks.emplace(base, Block{++block_count, device}).first;
  }
  auto& [start, block] = *entry;
  if (storage && start == base) block.size = std::max(block.size, storage->nbytes());
  access.address = start;
  access.row.start = address - start, access.row.subject = block.id, access.row.origin = block.origin;
  return true;
}

Block* block_of(const Access& access) {
  Blocks& blocks = access.device() < 0 ? pinned_blocks : device_blocks;
  Entry* entry = starting_at(blocks, access.address);
  return entry && entry->second.id == access.row.subject ? &entry->second : nullptr;
}

// Returns whether the access is news.
bool remember(Block& block, const Access& access) {
  const Row& row = access.row;
  BlockState& state = block.state;
  bool same_stream = state.last_stream == row.stream;
  if (access.is_unseen()) {
    if (block.was_declared && same_stream) return false;
    if (!block.unseen_since || !same_stream) block.unseen_since = row.tick;
    block.was_declared = false;
  } else {
    if (access.is_declared && block.unseen_since && same_stream) {
      append({.kind = WITHDRAW, .start = block.unseen_since, .stream = row.stream, .subject = block.id, .tick = row.tick});
      block.exported_on = HOST;
    }
    block.was_declared = access.is_declared && row.stream != HOST, block.unseen_since = 0;
    state.last_used = std::max(state.last_used, row.tick);
    if (access.writes()) state.last_written = std::max(state.last_written, row.tick);
  }
  state.last_stream = row.stream;
  return block.is_logged = true;
}

}  // namespace

void on_allocation(uintptr_t address, int device, int64_t tick, int site, const c10::Storage* opaque) {
  int stream = current_stream(device), thread = current_thread();
  Lock lock;
  Entry* entry = starting_at(device_blocks, address);
  if (!entry) make_room(device_blocks);
  Block& block = entry ? entry->second : device_blocks[address];
  block = {++block_count, device, site};
  block.state.owner = stream;
  for (auto [on, pool] : entered_pools) block.pool = on == device ? pool : block.pool;
  if (opaque) block.storage = opaque->getWeakStorageImpl();
  if (hidden_depth || site == EXPLAINING) return;
  block.state.allocated = tick;
  append({.kind = ALLOCATE, .start = int64_t(address), .stream = stream, .site = site, .subject = block.id, .tick = tick,
          .arguments = block.pool, .thread = thread});
}

void on_free(uintptr_t address, int site) {
  int thread = current_thread();
  Lock lock;
  if (Entry* entry = starting_at(device_blocks, address)) release(*entry, site, thread);
}

void on_record_stream(uintptr_t address, int stream) {
  Lock lock;
  Entry* entry = starting_at(device_blocks, address);
  if (!entry) return;
  auto& streams = entry->second.kept_for;
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
}

void forget_blocks() {
  Lock lock;
  while (!device_blocks.empty()) erase(device_blocks, device_blocks.begin());
}

uintptr_t address_of(const c10::Storage& storage) {
  return uintptr_t(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
}

bool is_plain(const c10::TensorImpl& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet wrappers{
      Key::Functionalize, Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Batched, Key::NestedTensor};
  if (tensor.key_set().has_any(wrappers) || !tensor.unsafe_storage() || tensor.has_symbolic_sizes_strides()) return false;
  // A subclass with bytes of its own switches its __torch_dispatch__ off to run a kernel on them.
  return !tensor.key_set().has(Key::Python) ||
      (c10::impl::tls_is_dispatch_key_excluded(Key::Python) && address_of(tensor.unsafe_storage()));
}

bool watch_if_pinned(const c10::TensorImpl& tensor) {
  const c10::Storage& storage = tensor.unsafe_storage();
  auto base = uintptr_t(storage.data());
  if (!base || !at::detail::getCUDAHooks().isPinnedPtr(storage.data())) return false;
  Lock lock;
  if (auto& [start, block] = pinned_at(base); start == base && !block.storage)
    block.size = storage.nbytes(), block.storage = storage.getWeakStorageImpl();
  return any_pinned = true;
}

void on_new_result(const c10::TensorImpl& tensor) {
  if (!open_captures || !tensor.is_cpu() || !is_plain(tensor) || !watch_if_pinned(tensor)) return;
  Lock lock;
  if (Entry* entry = containing(pinned_blocks, address_of(tensor.unsafe_storage())))
    append({.kind = ALLOCATE, .start = int64_t(entry->first), .stream = HOST, .subject = entry->second.id, .tick = next_tick()});
}

bool locate(const c10::TensorImpl& tensor, Access& access) {
  // A subclass may answer for its device in Python, so we ask the storage.
  const c10::Storage& storage = tensor.unsafe_storage();
  if (!storage) return false;
  c10::Device device = storage.device();
  uintptr_t base = address_of(storage);
  if (!base || !(device.is_cuda() || (any_pinned && device.is_cpu())) || tensor.has_symbolic_sizes_strides()) return false;
  if (tensor.is_nested()) {
    auto whole = locate(storage, storage.nbytes());
    if (whole) access = *whole;
    return whole.has_value();
  }
  auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t item = tensor.itemsize();
  access.layout.resize_for_overwrite(LAYOUT_SIZES + 2 * sizes.size());
  int64_t* next = access.layout.data();
  *next++ = device.is_cuda() ? device.index() : -1, *next++ = int64_t(tensor.dtype().toScalarType());
  *next++ = item, *next++ = sizes.size();
  for (size_t i = 0; i < sizes.size(); i++) *next++ = sizes[i], *next++ = strides[i] * item;
  return tensor.numel() && find_block(access, &storage, base, base + tensor.storage_offset() * item);
}

std::optional<Access> locate(const c10::Storage& storage, size_t bytes) {
  uintptr_t base = address_of(storage);
  Access access;
  access.layout = {storage.device().is_cuda() ? storage.device().index() : -1, int64_t(c10::kByte), 1, 1, int64_t(bytes), 1};
  return base && bytes && find_block(access, &storage, base, base) ? std::optional(access) : std::nullopt;
}

std::optional<Access> locate(uintptr_t base, uintptr_t address, Layout layout) {
  Access access;
  access.layout = std::move(layout);
  return find_block(access, nullptr, base, address) ? std::optional(std::move(access)) : std::nullopt;
}

bool stands_for_device(const c10::TensorImpl& tensor) {
  if (!tensor.unsafe_storage() || !tensor.unsafe_storage().device().is_cpu()) return false;
  Lock lock;
  return containing(device_blocks, address_of(tensor.unsafe_storage()));
}

std::pair<uintptr_t, uintptr_t> block_around(uintptr_t address) {
  Lock lock;
  Entry* last = last_up_to(device_blocks, address);
  auto next = skip_ended(device_blocks, device_blocks.upper_bound(address));
  return {last ? last->first : 0, next == device_blocks.end() ? UINTPTR_MAX : next->first};
}

std::optional<BlockState> state_of(const Access& access) {
  Lock lock;
  Block* block = block_of(access);
  return block ? std::optional(block->state) : std::nullopt;
}

void log_access(const Access& access) {
  const char* blind_spot = nullptr;
  {
    Lock lock;
    Block* block = block_of(access);
    if (!block || access.row.site == EXPLAINING || !remember(*block, access)) return;
    Row row = access.row;
    row.layout = layout_id(access.layout);
    append(row);
    if (block->storage && block->device >= 0)
      blind_spot = "the CUDA allocator is neither of PyTorch's own two, so we cannot see when it reuses memory";
    else if (block->exported_on != HOST && block->exported_on != row.stream)
      blind_spot = "a tensor that several streams use was given to another library, whose kernels we cannot see";
  }
  if (blind_spot) log_blind_spot(blind_spot);
}

void on_export(const Access& access) {
  Lock lock;
  if (Block* block = block_of(access); block && block->unseen_since) block->exported_on = access.row.stream;
}

extern "C" {

// For pinned memory that a kernel has reached. Its end is known only once a tensor shows its storage.
void tap_watch_pinned(uintptr_t start, size_t size) {
  Lock lock;
  if (auto& [first, block] = pinned_at(start); first == start) block.size = std::max(block.size, size);
  any_pinned = true;
}

void tap_enter_pool(int device, int pool) { entered_pools.emplace_back(device, pool); }

void tap_leave_pool(int device, int pool) {
  auto last = std::find(entered_pools.rbegin(), entered_pools.rend(), std::pair(device, pool));
  if (last != entered_pools.rend()) entered_pools.erase(std::prev(last.base()));
}

// Returns the number of the latest block.
int64_t tap_begin_capture() {
  open_captures++;
  Lock lock;
  return block_count;
}

// Each number is replaced by the block's size. One that is gone already is reported as freed.
void tap_follow_blocks(int64_t* numbers, int count) {
  std::map<int64_t, int64_t*> wanted;
  for (int i = 0; i < count; i++) wanted[numbers[i]] = numbers + i, numbers[i] = 0;
  Lock lock;
  for (Blocks* blocks : {&device_blocks, &pinned_blocks}) {
    for (auto& [address, block] : *blocks) {
      auto found = wanted.extract(block.id);
      if (!found) continue;
      *found.mapped() = block.size, block.is_followed = true;
      follows_opaque = follows_opaque || (block.storage && block.device >= 0);
    }
  }
  for (auto [gone, size] : wanted) freed_blocks.insert(freed_blocks.end(), {gone, 0});
}

// The numbers stay valid until this thread's next call.
int tap_take_freed_blocks(const int64_t** numbers) {
  thread_local std::vector<int64_t> taken;
  Lock lock;
  release_ended(pinned_blocks);
  if (follows_opaque) release_ended(device_blocks);
  taken = std::exchange(freed_blocks, {});
  *numbers = taken.data();
  return taken.size();
}

// What it has allocated since that tick is in a private pool, from which no stream takes memory.
void tap_end_capture(int64_t since) {
  open_captures--;
  Lock lock;
  for (auto& [address, block] : device_blocks)
    if (block.state.allocated > since) block.state.owner = HOST;
}

// False only if it is surely the address of pageable memory, or of pinned memory that no copy has used.
bool tap_is_watched(uintptr_t address) {
  Lock lock;
  Entry* last = last_up_to(device_blocks, address);
  return (last && (!last->second.size || address < last->first + last->second.size)) || containing(pinned_blocks, address);
}

void tap_forget_pinned() {
  Lock lock;
  release_ended(pinned_blocks);
  std::erase_if(pinned_blocks, [](const auto& entry) { return !entry.second.is_followed; });
  any_pinned = !pinned_blocks.empty();
}

// Five numbers per block, as in LiveBlock. They stay valid until this thread's next call.
int tap_live_blocks(int64_t since, const int64_t** numbers) {
  thread_local std::vector<int64_t> found;
  found.clear();
  Lock lock;
  release_ended(device_blocks);
  for (const auto& [address, block] : device_blocks)
    if (block.state.allocated > since)
      found.insert(found.end(), {block.state.allocated, block.device, int64_t(address), int64_t(block.size), block.origin});
  *numbers = found.data();
  return found.size();
}
}

}  // namespace gpucheck
