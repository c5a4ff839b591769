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
  int64_t id;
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

auto& device_blocks = *new Blocks;
auto& pinned_blocks = *new Blocks;
std::atomic<bool> any_pinned{false};
int64_t block_count = 0;
auto& freed_blocks = *new std::vector<int64_t>;  // Of those that are followed: each one's number, and the site.
bool follows_opaque = false;
std::atomic<int> open_captures{0};
thread_local std::vector<std::pair<int, int>> entered_pools;  // A device and a MemPool.

// An operator asks for each of its blocks several times, and the tree is slow to search.
Blocks::iterator& recent_block(uintptr_t address) {
  static auto& recent = *new std::vector<Blocks::iterator>(1 << 10, device_blocks.end());
  return recent[slot_of(address, 10)];
}

Blocks::iterator starting_at(Blocks& blocks, uintptr_t address) {
  if (&blocks != &device_blocks) return blocks.find(address);
  auto& entry = recent_block(address);
  return entry != blocks.end() && entry->first == address ? entry : entry = blocks.find(address);
}

Blocks::iterator erase(Blocks& blocks, Blocks::iterator entry) {
  recent_block(entry->first) = device_blocks.end();
  return blocks.erase(entry);
}

Blocks::iterator release(Blocks& blocks, Blocks::iterator entry, int site, int thread) {
  const Block& block = entry->second;
  if (block.is_followed) freed_blocks.insert(freed_blocks.end(), {block.id, site});
  if (block.is_logged) {
    Row row{.start = int64_t(entry->first), .site = site, .subject = block.id, .tick = next_tick(),
            .arguments = block.pool, .origin = block.origin, .thread = thread};
    auto log = [&](Kind kind, int stream) { row.kind = kind, row.stream = stream, append(row); };
    for (int stream : block.kept_for) log(KEEP_FOR, stream);
    log(FREE, block.storage ? HOST : block.state.owner);
  }
  return erase(blocks, entry);
}

bool has_ended(const Blocks::value_type& entry) {
  const auto& storage = entry.second.storage;
  return storage && (storage->expired() || uintptr_t(storage->_unsafe_get_target()->data()) != entry.first);
}

void release_ended(Blocks& blocks) {
  for (auto entry = blocks.begin(); entry != blocks.end();)
    entry = has_ended(*entry) ? release(blocks, entry, 0, 0) : std::next(entry);
}

// Call it before adding a block that is not traced.
void make_room(Blocks& blocks) {
  static size_t sweep_at[2] = {64, 64};
  size_t& limit = sweep_at[&blocks == &pinned_blocks];
  if (blocks.size() < limit) return;
  release_ended(blocks);
  limit = 64 + 2 * blocks.size();
}

// By range, since DLPack and NumPy give a block further storages.
Blocks::iterator containing(Blocks& blocks, uintptr_t address) {
  if (auto entry = starting_at(blocks, address); entry != blocks.end() && !has_ended(*entry)) return entry;
  for (auto entry = blocks.upper_bound(address); entry != blocks.begin();) {
    if (has_ended(*--entry)) {
      entry = release(blocks, entry, 0, 0);
      continue;
    }
    return address == entry->first || address < entry->first + entry->second.size ? entry : blocks.end();
  }
  return blocks.end();
}

std::optional<Access> locate_in_block(const c10::Storage* storage, uintptr_t base, uintptr_t address, Layout& layout) {
  int device = layout[LAYOUT_DEVICE];
  Blocks& blocks = device < 0 ? pinned_blocks : device_blocks;
  std::unique_lock lock(tables_mutex);
  auto entry = containing(blocks, device < 0 ? address : base);
  if (entry == blocks.end()) {
    if (device < 0) return {};
    lock.unlock();
    if (storage) adopt_if_untraced(*storage);
    lock.lock();
    entry = blocks.try_emplace(base, Block{++block_count, device}).first;
  }
  auto& [start, block] = *entry;
  if (storage && start == base) block.size = std::max(block.size, storage->nbytes());
  return Access{{.start = int64_t(address - start), .subject = block.id, .origin = block.origin}, start, std::move(layout)};
}

Block* block_of(const Access& access) {
  Blocks& blocks = access.device() < 0 ? pinned_blocks : device_blocks;
  auto entry = starting_at(blocks, access.address);
  return entry != blocks.end() && entry->second.id == access.row.subject ? &entry->second : nullptr;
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
  if (opaque) make_room(device_blocks);
  Block& block = (recent_block(address) = device_blocks.insert_or_assign(address, Block{++block_count, device, site}).first)->second;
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
  auto entry = starting_at(device_blocks, address);
  if (entry != device_blocks.end()) release(device_blocks, entry, site, thread);
}

void on_record_stream(uintptr_t address, int stream) {
  Lock lock;
  auto entry = starting_at(device_blocks, address);
  if (entry == device_blocks.end()) return;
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
  make_room(pinned_blocks);
  auto entry = containing(pinned_blocks, base);
  if (entry == pinned_blocks.end()) entry = pinned_blocks.emplace(base, Block{.id = ++block_count, .device = -1}).first;
  if (Block& block = entry->second; entry->first == base && !block.storage)
    block.size = storage.nbytes(), block.storage = storage.getWeakStorageImpl();
  return any_pinned = true;
}

void on_new_result(const c10::TensorImpl& tensor) {
  if (!open_captures || !tensor.is_cpu() || !is_plain(tensor) || !watch_if_pinned(tensor)) return;
  Lock lock;
  auto entry = containing(pinned_blocks, address_of(tensor.unsafe_storage()));
  if (entry != pinned_blocks.end())
    append({.kind = ALLOCATE, .start = int64_t(entry->first), .stream = HOST, .subject = entry->second.id, .tick = next_tick()});
}

std::optional<Access> locate(const c10::TensorImpl& tensor) {
  // A subclass may answer for its device in Python, so we ask the storage.
  const c10::Storage& storage = tensor.unsafe_storage();
  if (!storage) return {};
  c10::Device device = storage.device();
  uintptr_t base = address_of(storage);
  if (!base || !(device.is_cuda() || (any_pinned && device.is_cpu())) || tensor.has_symbolic_sizes_strides()) return {};
  if (tensor.is_nested()) return locate(storage, storage.nbytes());
  auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t item = tensor.itemsize();
  Layout layout{device.is_cuda() ? device.index() : -1, int64_t(tensor.dtype().toScalarType()), item, int64_t(sizes.size())};
  for (size_t i = 0; i < sizes.size(); i++) {
    if (!sizes[i]) return {};
    layout.push_back(sizes[i]), layout.push_back(strides[i] * item);
  }
  return locate_in_block(&storage, base, base + tensor.storage_offset() * item, layout);
}

std::optional<Access> locate(const c10::Storage& storage, size_t bytes) {
  uintptr_t base = address_of(storage);
  Layout layout{storage.device().is_cuda() ? storage.device().index() : -1, int64_t(c10::kByte), 1, 1, int64_t(bytes), 1};
  return base && bytes ? locate_in_block(&storage, base, base, layout) : std::nullopt;
}

std::optional<Access> locate(uintptr_t base, uintptr_t address, Layout layout) {
  return locate_in_block(nullptr, base, address, layout);
}

bool stands_for_device(const c10::TensorImpl& tensor) {
  if (!tensor.unsafe_storage() || !tensor.unsafe_storage().device().is_cpu()) return false;
  Lock lock;
  return containing(device_blocks, address_of(tensor.unsafe_storage())) != device_blocks.end();
}

std::pair<uintptr_t, uintptr_t> block_around(uintptr_t address) {
  Lock lock;
  auto next = device_blocks.upper_bound(address);
  return {next == device_blocks.begin() ? 0 : std::prev(next)->first, next == device_blocks.end() ? UINTPTR_MAX : next->first};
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
  auto entry = containing(pinned_blocks, start);
  if (entry == pinned_blocks.end()) entry = pinned_blocks.emplace(start, Block{.id = ++block_count, .device = -1}).first;
  if (entry->first == start) entry->second.size = std::max(entry->second.size, size);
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
  auto next = device_blocks.upper_bound(address);
  if (next != device_blocks.begin()) {
    const auto& [start, block] = *std::prev(next);
    if (!block.size || address < start + block.size) return true;
  }
  return containing(pinned_blocks, address) != pinned_blocks.end();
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
  for (const auto& entry : device_blocks)
    if (const auto& [address, block] = entry; block.state.allocated > since && !has_ended(entry))
      found.insert(found.end(), {block.state.allocated, block.device, int64_t(address), int64_t(block.size), block.origin});
  *numbers = found.data();
  return found.size();
}
}

}  // namespace gpucheck
