// cuBLAS keeps a workspace for each thread and stream, which torch counts as allocated.
#pragma once
#include <thread>

#include "memory.h"

namespace simulator {

class Workspaces {
 public:
  std::atomic<size_t> bytes = 0;

  void use(Stream stream) {
    Key key(std::this_thread::get_id(), stream.device_index(), stream.id());
    {
      std::lock_guard lock(state_mutex);
      if (!bytes || kept_.contains(key)) return;
    }
    DataPtr made = device_memory.allocate(bytes);
    std::lock_guard lock(state_mutex);
    kept_.emplace(key, std::move(made));
  }

  void clear() {
    decltype(kept_) dropped;  // Freed once the lock is released.
    std::lock_guard lock(state_mutex);
    dropped.swap(kept_);
  }

 private:
  using Key = std::tuple<std::thread::id, DeviceIndex, StreamId>;
  std::map<Key, DataPtr> kept_;
};

inline Workspaces& workspaces = forever<Workspaces>();

}  // namespace simulator
