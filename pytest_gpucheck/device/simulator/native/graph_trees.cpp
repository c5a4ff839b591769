// What Inductor's graph trees need of the allocator: they free and restore a pool's blocks behind the tensors' backs.
#include <c10/core/TensorImpl.h>

#include "memory.h"

namespace simulator {
namespace {

// The restored blocks that no storage has claimed, by address. Only the thread that holds the GIL uses it.
auto& unclaimed = *new std::map<uintptr_t, DataPtr>;

DataPtr& pointer_of(StorageImpl* storage) { return storage->_mutable_data_ptr_no_checks(); }

}  // namespace

extern "C" {

// False if any of these bytes is in use.
bool gpucheck_trees_restore(uintptr_t start, size_t size, size_t requested) {
  DataPtr pointer = device_memory.allocate_at((char*)start, size, requested);
  return pointer && unclaimed.emplace(start, std::move(pointer)).second;
}

bool gpucheck_trees_free(uintptr_t start) { return unclaimed.erase(start); }

void gpucheck_trees_claim(StorageImpl* storage) {
  if (auto node = unclaimed.extract(uintptr_t(pointer_of(storage).get()))) pointer_of(storage) = std::move(node.mapped());
}

bool gpucheck_trees_owns(StorageImpl* storage) { return DeviceMemory::block_of(pointer_of(storage)); }

// Frees the block, and leaves the storage its address.
void gpucheck_trees_disown(StorageImpl* storage) {
  DataPtr& pointer = pointer_of(storage);
  pointer = DataPtr(pointer.get(), pointer.device());
}

void gpucheck_trees_forbid_tensor(TensorImpl* tensor, const char* message) {
  tensor->release_storage_and_set_meta_custom_data_ptr_error_msg_(message);
}

void gpucheck_trees_forbid_storage(StorageImpl* storage, const char* message) {
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

// Unlike `set_`, it is no operator, and leaves the version alone. `shape` has the sizes and then the strides.
void gpucheck_trees_place(TensorImpl* tensor, StorageImpl* storage, int64_t offset, const int64_t* shape, size_t dims) {
  tensor->set_storage_keep_dtype(Storage(intrusive_ptr<StorageImpl>::reclaim_copy(storage)));
  tensor->set_sizes_and_strides(IntArrayRef(shape, dims), IntArrayRef(shape + dims, dims), offset);
}
}

}  // namespace simulator
