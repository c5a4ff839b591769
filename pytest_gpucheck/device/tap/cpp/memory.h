// The live blocks of device memory, and the pinned memory that copies have used.
#pragma once
#include <c10/core/TensorImpl.h>

#include <optional>

#include "layouts.h"
#include "log.h"

namespace gpucheck {

// Some bytes of one block, as a row that still lacks its operator's part.
struct Access {
  Access() {}  // So that the layout's room is not filled with zeros.

  Row row{};
  uintptr_t address = 0;  // Of the block.
  Layout layout;  // It gets its number when it is logged, since a sweep may come before that.
  bool is_declared = false;  // It is told to us, and comes from no operator.

  int device() const { return layout[LAYOUT_DEVICE]; }  // -1 for pinned memory.
  bool writes() const { return row.kind >= WRITE; }
  bool is_unseen() const { return row.kind == UNSEEN || row.kind == UNSEEN_READ; }
};

struct BlockState {
  int64_t allocated;  // The tick of the operator that allocated it.
  int64_t last_used, last_written;  // 0 if it never was.
  int last_stream;
  int owner;  // The stream that will reuse it; the host if none will, or we missed the allocation.
};

// With `opaque`, the block's allocator tells us nothing, and the block lasts as long as that storage has it.
void on_allocation(uintptr_t address, int device, int64_t tick, int site, const c10::Storage* opaque = nullptr);
void on_free(uintptr_t address, int site);
void on_record_stream(uintptr_t address, int stream);
void forget_blocks();

// False for wrappers, and for tensors whose bytes do not follow from sizes and strides.
bool is_plain(const c10::TensorImpl& tensor);
// Whether it is pinned. If so, the host's accesses to its storage are logged from now on.
bool watch_if_pinned(const c10::TensorImpl& tensor);
// An operator has made it. During a capture, pinned memory then gets an ALLOCATE row.
void on_new_result(const c10::TensorImpl& tensor);
uintptr_t address_of(const c10::Storage& storage);

// These give nothing for no bytes, or for host memory that is not watched.
bool locate(const c10::TensorImpl& tensor, Access& access);  // In place, since an access is slow to move.
std::optional<Access> locate(const c10::Storage& storage, size_t bytes);  // Its first bytes.
// A device block that we do not know starts at `base`.
std::optional<Access> locate(uintptr_t base, uintptr_t address, Layout layout);
// A CPU tensor over device memory. Only a stand-in for a GPU has those, to do the GPU's work with.
bool stands_for_device(const c10::TensorImpl& tensor);
// The start of the last device block at or below the address, or 0, and that of the next.
std::pair<uintptr_t, uintptr_t> block_around(uintptr_t address);

// Nothing once the block is freed.
std::optional<BlockState> state_of(const Access& access);
void log_access(const Access& access);
// Another library has an array over these bytes from now on.
void on_export(const Access& access);

}  // namespace gpucheck
