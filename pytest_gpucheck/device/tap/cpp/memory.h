// The live blocks of device memory, and the pinned memory that copies have used.
#pragma once
#include <c10/core/TensorImpl.h>

#include <optional>

#include "log.h"

namespace gpucheck {

// The bytes of one tensor, as a row that still lacks its operator's part.
struct Access {
  Row row;
  uintptr_t address;  // Of the block.
  int device;  // -1 for pinned memory.
};

struct BlockState {
  int64_t allocated;  // The tick of the operator that allocated it.
  int64_t last_used;  // 0 if it never was.
  int owner;  // The stream that will reuse it; the host if none will, or we missed the allocation.
};

void on_allocation(uintptr_t address, int64_t tick, int site);
void on_free(uintptr_t address, int site);
void on_record_stream(uintptr_t address, int stream);
void forget_blocks();

// False for wrappers, and for tensors whose bytes do not follow from sizes and strides.
bool is_plain(const c10::TensorImpl& tensor);
// Whether it is pinned. If so, the host's accesses to its storage are logged from now on.
bool watch_if_pinned(const c10::TensorImpl& tensor);
// Nothing for an empty tensor, or one in host memory that is not watched.
std::optional<Access> locate(const c10::TensorImpl& tensor);
// Nothing once the block is freed.
std::optional<BlockState> state_of(const Access& access);
void log_access(const Access& access);

}  // namespace gpucheck
