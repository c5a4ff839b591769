// What this machine can still give. Device memory is the host's, and a card may have more than the host.
#pragma once
#include <cstddef>

namespace simulator {

constexpr const char* kHostIsFull = "a test that needs more memory than this machine has free";

// Half of what is free stays so: a result exists twice while it is moved, and other workers ask at the same time.
size_t host_bytes_to_spare();

// The part of a mapping that was never touched, which the host has promised but still counts as free.
size_t untouched_bytes(void* start, size_t size);

}  // namespace simulator
