#include "stashes.h"

#include <atomic>
#include <memory>
#include <unordered_map>
#include <utility>

#include "lock.h"
#include "memory.h"

namespace gpucheck {
namespace {

struct Shelf {
  int stream;
  bool was_waited_for = false;
};

struct Hold {
  std::shared_ptr<Shelf> shelf;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
};

auto& holds = *new std::unordered_map<uintptr_t, std::vector<Hold>>;  // By the block's address.
auto& shelves = *new std::unordered_map<uintptr_t, std::weak_ptr<Shelf>>;  // By the event that ends the work.
std::atomic<bool> any_stashed{false};
thread_local std::shared_ptr<Shelf> open_shelf;  // The calls of one batch share it.
thread_local int latest_stream = HOST;

}  // namespace

void stash(const WeakStorages& storages, int stream) {
  latest_stream = stream, any_stashed = true;
  if (!open_shelf || open_shelf->stream != stream) open_shelf = std::make_shared<Shelf>(Shelf{stream});
  for (const auto& weak : storages) {
    auto storage = weak.lock();
    if (!storage) continue;
    uintptr_t address = address_of(c10::Storage(storage));
    Lock lock;
    std::erase_if(holds[address], [&](const Hold& hold) { return hold.shelf->stream == stream; });
    holds[address].push_back({open_shelf, weak});
  }
}

void note_record_for_stash(uintptr_t event, int stream) {
  if (!any_stashed) return;
  Lock lock;
  shelves.erase(event);  // NCCL uses its events again.
  if (!open_shelf || open_shelf->stream != stream) return;
  if (shelves.size() > 2 * holds.size() + 64) std::erase_if(shelves, [](auto& entry) { return entry.second.expired(); });
  shelves[event] = std::exchange(open_shelf, nullptr);
}

void unstash(uintptr_t event) {
  if (!any_stashed) return;
  Lock lock;
  if (auto entry = shelves.extract(event))
    if (auto shelf = entry.mapped().lock()) shelf->was_waited_for = true;
}

void release_stash(uintptr_t address) {
  if (!any_stashed) return;
  std::vector<Hold> own;
  {
    Lock lock;
    if (auto entry = holds.extract(address)) own = std::move(entry.mapped());
    std::erase_if(own, [](const Hold& hold) { return hold.shelf->was_waited_for; });
  }
  // A storage that lives on has been resized, and keeping the tensor does not prevent that.
  for (const Hold& hold : own)
    if (hold.storage.expired()) on_record_stream(address, hold.shelf->stream);
}

// That of this thread's last asynchronous collective since the last call, or HOST.
extern "C" int tap_take_collective_stream() { return std::exchange(latest_stream, HOST); }

}  // namespace gpucheck
