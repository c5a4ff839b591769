#include "memory.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include <deque>
#include <map>
#include <unordered_map>
#include <vector>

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
  std::vector<int> kept_for;
  // Pinned blocks are not traced. A strong reference would move the free.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> pinned;
};

using Blocks = std::map<uintptr_t, Block>;
using Layout = c10::SmallVector<int64_t, 16>;  // Device, dtype, item size, then each size and byte stride.

auto& device_blocks = *new Blocks;
auto& pinned_blocks = *new Blocks;
auto& layout_ids = *new std::unordered_map<std::string_view, int>;
auto& layouts = *new std::deque<std::vector<int64_t>>;
std::atomic<bool> any_pinned{false};
int64_t block_count = 0;

int layout_id(const Layout& layout) {
  auto bytes = [](const auto& numbers) {
    return std::string_view(reinterpret_cast<const char*>(numbers.data()), numbers.size() * 8);
  };
  if (auto found = layout_ids.find(bytes(layout)); found != layout_ids.end()) return found->second;
  layouts.emplace_back(layout.begin(), layout.end());
  return layout_ids[bytes(layouts.back())] = layouts.size() - 1;
}

Blocks::iterator release(Blocks& blocks, Blocks::iterator entry, int site, int thread) {
  const Block& block = entry->second;
  if (block.state.last_used) {
    Row row{.start = int64_t(entry->first), .site = site, .subject = block.id, .tick = next_tick(), .origin = block.origin,
            .thread = thread};
    auto log = [&](Kind kind, int stream) { row.kind = kind, row.stream = stream, append(row); };
    for (int stream : block.kept_for) log(KEEP_FOR, stream);
    log(FREE, block.state.owner);
  }
  return blocks.erase(entry);
}

bool has_ended(const Blocks::value_type& entry) {
  const auto& storage = entry.second.pinned;
  return storage && (storage->expired() || uintptr_t(storage->_unsafe_get_target()->data()) != entry.first);
}

// By range, since DLPack and NumPy give a block further storages.
Blocks::iterator containing(Blocks& blocks, uintptr_t address) {
  for (auto entry = blocks.upper_bound(address); entry != blocks.begin();) {
    if (has_ended(*--entry)) {
      entry = release(blocks, entry, 0, 0);
      continue;
    }
    return address == entry->first || address < entry->first + entry->second.size ? entry : blocks.end();
  }
  return blocks.end();
}

std::optional<Access> locate(uintptr_t base, size_t size, uintptr_t address, const Layout& layout) {
  int device = layout[0];
  Lock lock;
  Blocks& blocks = device < 0 ? pinned_blocks : device_blocks;
  auto entry = containing(blocks, device < 0 ? address : base);
  if (entry == blocks.end()) {
    if (device < 0) return {};
    entry = blocks.emplace(base, Block{++block_count, device}).first;
  }
  auto& [start, block] = *entry;
  if (start == base) block.size = std::max(block.size, size);
  Row row{.layout = layout_id(layout), .start = int64_t(address - start), .subject = block.id, .origin = block.origin};
  return Access{row, start, device};
}

Block* block_of(const Access& access) {
  Blocks& blocks = access.device < 0 ? pinned_blocks : device_blocks;
  auto entry = blocks.find(access.address);
  return entry != blocks.end() && entry->second.id == access.row.subject ? &entry->second : nullptr;
}

}  // namespace

void on_allocation(uintptr_t address, int64_t tick, int site) {
  int device = current_device(), stream = current_stream(device), thread = current_thread();
  Lock lock;
  Block& block = device_blocks[address] = {++block_count, device, site};
  block.state.owner = stream;
  if (hidden_depth || site == EXPLAINING) return;
  block.state.allocated = tick;
  append({.kind = ALLOCATE, .start = int64_t(address), .stream = stream, .site = site, .subject = block.id, .tick = tick,
          .thread = thread});
}

void on_free(uintptr_t address, int site) {
  int thread = current_thread();
  Lock lock;
  auto entry = device_blocks.find(address);
  if (entry != device_blocks.end()) release(device_blocks, entry, site, thread);
}

void on_record_stream(uintptr_t address, int stream) {
  Lock lock;
  auto entry = device_blocks.find(address);
  if (entry == device_blocks.end()) return;
  auto& streams = entry->second.kept_for;
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
}

void forget_blocks() {
  Lock lock;
  device_blocks.clear();
}

bool is_plain(const c10::TensorImpl& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet wrappers{
      Key::Python, Key::Functionalize, Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Batched, Key::NestedTensor};
  return !tensor.key_set().has_any(wrappers) && tensor.unsafe_storage() && !tensor.has_symbolic_sizes_strides();
}

bool watch_if_pinned(const c10::TensorImpl& tensor) {
  const c10::Storage& storage = tensor.unsafe_storage();
  auto base = uintptr_t(storage.data());
  if (!base || !at::detail::getCUDAHooks().isPinnedPtr(storage.data())) return false;
  Lock lock;
  static size_t sweep_at = 64;
  if (pinned_blocks.size() >= sweep_at) {
    for (auto entry = pinned_blocks.begin(); entry != pinned_blocks.end();)
      entry = has_ended(*entry) ? release(pinned_blocks, entry, 0, 0) : std::next(entry);
    sweep_at = 64 + 2 * pinned_blocks.size();
  }
  if (containing(pinned_blocks, base) == pinned_blocks.end()) {
    Block block{++block_count, -1};
    block.size = storage.nbytes();
    block.pinned = storage.getWeakStorageImpl();
    pinned_blocks.emplace(base, std::move(block));
  }
  return any_pinned = true;
}

std::optional<Access> locate(const c10::TensorImpl& tensor) {
  bool on_device = tensor.is_cuda();
  if (!(on_device || (any_pinned && tensor.is_cpu())) || !is_plain(tensor) || !tensor.numel()) return {};
  const c10::Storage& storage = tensor.unsafe_storage();
  auto base = uintptr_t(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
  if (!base) return {};
  int64_t item = tensor.itemsize();
  Layout layout{on_device ? tensor.device().index() : -1, int64_t(tensor.dtype().toScalarType()), item};
  auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t i = 0; i < sizes.size(); i++) layout.append({sizes[i], strides[i] * item});
  return locate(base, storage.nbytes(), base + tensor.storage_offset() * item, layout);
}

std::optional<BlockState> state_of(const Access& access) {
  Lock lock;
  Block* block = block_of(access);
  return block ? std::optional(block->state) : std::nullopt;
}

void log_access(const Access& access) {
  Lock lock;
  Block* block = block_of(access);
  if (!block || access.row.site == EXPLAINING) return;
  block->state.last_used = std::max(block->state.last_used, access.row.tick);
  append(access.row);
}

extern "C" {

// For what bypasses the dispatcher. `layout` is as in Layout; a block that we do not know starts at `base`.
void tap_touch(int kind, int op, int argument, uintptr_t base, uintptr_t address, const int64_t* layout, int length) {
  if (observing()) guarded([&] {
    auto access = locate(base, 0, address, Layout(layout, layout + length));
    if (!access) return;
    Row& row = access->row;
    row.kind = kind, row.op = op, row.arguments = 1 << std::min(argument, 30);
    row.stream = access->device < 0 ? HOST : current_stream(access->device);
    row.site = current_site(), row.thread = current_thread(), row.tick = next_tick();
    log_access(*access);
  });
}

int tap_dtype_of(const c10::TensorImpl* tensor) { return int(tensor->dtype().toScalarType()); }

const char* tap_dtype_name(int dtype) {
  thread_local std::string name;
  name.clear();
  if (dtype >= 0) guarded([&] { name = c10::getDtypeNames(c10::ScalarType(dtype)).first; });
  return name.c_str();
}

// The numbers stay valid until the layouts are forgotten.
int tap_read_layout(int layout, const int64_t** numbers) {
  Lock lock;
  *numbers = layouts[layout].data();
  return layouts[layout].size();
}

// For a graph's private pool, from which no stream takes memory.
void tap_disown_blocks(int64_t since) {
  Lock lock;
  for (auto& [address, block] : device_blocks)
    if (block.state.allocated > since) block.state.owner = HOST;
}

void tap_forget_pinned() {
  Lock lock;
  pinned_blocks.clear();
  any_pinned = false;
}

void tap_forget_layouts() {
  Lock lock;
  layout_ids.clear();
  layouts.clear();
}

// Five numbers per block, as in LiveBlock. They stay valid until this thread's next call.
int tap_live_blocks(int64_t since, const int64_t** numbers) {
  thread_local std::vector<int64_t> found;
  found.clear();
  Lock lock;
  for (const auto& [address, block] : device_blocks)
    if (block.state.allocated > since)
      found.insert(found.end(), {block.state.allocated, block.device, int64_t(address), int64_t(block.size), block.origin});
  *numbers = found.data();
  return found.size();
}
}

}  // namespace gpucheck
