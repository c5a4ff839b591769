// A generator whose state is CUDA's, a seed and an offset: DTensor and others edit those 16 bytes.
// Its numbers are neither a GPU's nor those that the CPU draws from the same seed.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

#include "streams.h"

namespace simulator {

// The seed of the CPU generator that stands in for one operator.
inline uint32_t host_seed(uint64_t seed, uint64_t offset) {
  uint64_t mixed = (seed ^ (seed >> 32)) * 0xBF58476D1CE4E5B9 + (offset / 4 + 1) * 0x9E3779B97F4A7C15;
  return (mixed ^ (mixed >> 31)) * 0x94D049BB133111EB >> 32;
}

struct RandomState {
  std::atomic<uint64_t> seed = default_rng_seed_val;
  std::atomic<uint64_t> offset = 0;

  uint32_t draw() { return host_seed(seed, offset.fetch_add(4)); }
};

inline bool is_capturing() { return streams.open_captures && streams.capture_of(current_stream()); }

inline void refuse_in_capture(const char* method) {
  TORCH_CHECK(!is_capturing(), "Cannot call CUDAGeneratorImpl::", method, " during CUDA graph capture. If you need this call ",
              "to be captured, please file an issue. Current cudaStreamCaptureStatus: cudaStreamCaptureStatusActive");
}

struct Generator final : GeneratorImpl {
  std::shared_ptr<RandomState> state;

  explicit Generator(Device device, std::shared_ptr<RandomState> shared = std::make_shared<RandomState>())
      : GeneratorImpl(device, DispatchKeySet(DispatchKey::CUDA)), state(std::move(shared)) {}

  void set_current_seed(uint64_t seed) override {
    if (is_capturing()) {
      TORCH_CHECK(seed == state->seed, "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if ",
                  "new seed is the same as the original seed.");
      return;
    }
    state->seed = seed;
    state->offset = 0;
  }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t seed() override {
    refuse_in_capture("seed");
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  void set_offset(uint64_t offset) override {
    refuse_in_capture("set_offset");
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }
  uint64_t get_offset() const override {
    refuse_in_capture("get_offset");
    return state->offset;
  }

  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == 8 || bytes.numel() == 16, "RNG state is wrong size");
    uint64_t words[2] = {};
    memcpy(words, bytes.data(), bytes.numel());
    if (is_capturing()) return set_current_seed(words[0]);
    state->seed = words[0];
    state->offset = words[1];
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    uint64_t words[2] = {state->seed, state->offset};
    at::TensorBase bytes = at::detail::empty_cpu({sizeof words}, kByte);
    memcpy(bytes.mutable_data_ptr(), words, sizeof words);
    return bytes.getIntrusivePtr();
  }

  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state = static_cast<Generator&>(*other).state;
  }
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override { return make_intrusive<Generator>(device(), state); }

  Generator* clone_impl() const override {
    auto* clone = new Generator(device());
    clone->state->seed = current_seed();
    clone->state->offset = state->offset.load();
    return clone;
  }
};

inline auto& default_generators = forever<std::array<at::Generator, kMaxDevices>>();

}  // namespace simulator
