// What is known of a storage: the births that it carries, and whether anything has been written to it.
#pragma once
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "elements.h"

namespace numerics {

enum class Written { kAll, kPart, kPerhapsAll, kNothing };

struct Marks {
  long tag = 0;  // Python's number for a set of births.
  Written written = Written::kAll;
  size_t written_bytes = 0;
  std::string first_bytes;  // If these change behind our back, a raw kernel has filled the storage.
};

inline size_t bytes_in(const at::Tensor& tensor) { return tensor.numel() * tensor.itemsize(); }

inline bool covers_storage(const at::Tensor& tensor) {
  return std::min(bytes_in(tensor), span(tensor)) >= tensor.storage().nbytes();
}

inline std::string first_bytes(const at::Tensor& tensor) {
  return copy_bytes(tensor, 0, std::min<size_t>(64, tensor.storage().nbytes()));
}

// Holds storages weakly, so that their memory is freed just when it would be without us.
class Storages {
 public:
  Marks get(const at::Tensor& tensor) {
    if (empty_) return {};
    std::lock_guard lock(mutex_);
    auto found = entries_.find(tensor.storage().unsafeGetStorageImpl());
    return found == entries_.end() ? Marks{} : found->second.marks;
  }

  void set(const at::Tensor& tensor, Marks marks) {
    const bool plain = !marks.tag && marks.written == Written::kAll;
    if (plain && empty_) return;
    auto* key = tensor.storage().unsafeGetStorageImpl();
    std::lock_guard lock(mutex_);
    if (plain) entries_.erase(key);
    else entries_.insert_or_assign(key, Entry{tensor.storage().getWeakStorageImpl(), std::move(marks)});
    if (entries_.size() > sweep_at_) sweep();
    empty_ = entries_.empty();
  }

  void forget_tags() {
    std::lock_guard lock(mutex_);
    for (auto& [_, entry] : entries_) entry.marks.tag = 0;
    sweep();
    empty_ = entries_.empty();
  }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    Marks marks;
  };

  void sweep() {
    std::erase_if(entries_, [](const auto& item) {
      const auto& [storage, marks] = item.second;
      return storage.expired() || (!marks.tag && marks.written == Written::kAll);
    });
    sweep_at_ = 2 * entries_.size() + 256;
  }

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  std::atomic<bool> empty_ = true;
  size_t sweep_at_ = 256;
};

}  // namespace numerics
