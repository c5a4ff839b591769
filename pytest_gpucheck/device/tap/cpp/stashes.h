// NCCL keeps the tensors of an asynchronous collective until someone waits for it, or else until it is done.
// Its watchdog's release leaves no trace, so we take a tensor that dies unwaited to have been kept long enough.
#pragma once
#include <c10/core/Storage.h>

#include <cstdint>
#include <vector>

namespace gpucheck {

using WeakStorages = std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>;

// `stream` is the group's own. The next event that this thread records on it marks the collective's end.
void stash(const WeakStorages& storages, int stream);
void note_record_for_stash(uintptr_t event, int stream);
void unstash(uintptr_t event);
// Just before the block is freed.
void release_stash(uintptr_t address);

}  // namespace gpucheck
