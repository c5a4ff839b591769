// What orders two accesses of a launch, and the races where nothing does.
#pragma once
#include "addresses.h"

namespace ptx {

// Releases and acquires count for a whole block and for any address. That can hide a race, but never invents one.
class Order {
 public:
  Order(const Launch& launch, Findings& findings, int threads, Room& room)
      : is_triton_(launch.is_triton),
        thread_bits_(std::bit_width(unsigned(std::max(threads, 32) - 1))),
        findings_(findings),
        global_{Contexts(&room)} {}

  void begin_block(Block& block);
  void begin_turn();
  void barrier(Block& block);
  void fence(Block& block) { block.fenced = tick(); }
  void release(Block& block);
  void acquire(Block& block);
  void sync(Warp& warp, u32 lanes);

  void pack() { global_.contexts.pack(); }
  void begin_store() { together_in_ = nullptr; }

  // Judges an access against earlier ones, and remembers it. A write gives the bytes that it is about to store.
  // A read gets the doubt about each byte that it races for, and the result says whether there was any.
  bool note(const Step& step, const Place& place, u32 size, Kind kind, const u8* incoming, u16* doubts);

  // The writes of an asynchronous copy go on until the thread has waited for them.
  void begin_copy(const Step& step);
  void wait_for_copies(const Step& step);

 private:
  struct Use {
    const Step& step;
    const Place& place;
    Stamps& stamps;
    Kind kind;
    u32 size, stamp = 0;
    int lane = 0;
  };

  u32 tick();
  u32 add(Stamps& stamps, const Step& step, Kind kind, u32 writers);
  u32 stamp_of(Stamps& stamps, const Step& step, Kind kind);
  Context context_of(const Use& use, u32 stamp) const { return use.stamps.contexts[stamp >> thread_bits_]; }
  u32 thread_of(u32 stamp) const { return stamp & ((1u << thread_bits_) - 1); }
  bool precedes(const Use& use, u32 earlier) const;
  u16 race(const Use& use, u32 earlier);
  u32 twin_of(const Use& use, u32 last);
  bool is_own_read(const Use& use, u32 stamp) const;
  bool may_be_spare(const Use& use, const StampPage& page, u64 cell) const;
  void overwrite(Use& use, StampPage& page, u64 cell, bool changes);
  u16 join(Use& use, StampPage& page, u64 cell);

  const bool is_triton_;
  const int thread_bits_;
  Findings& findings_;
  u32 now_ = 1;
  Stamps global_;
  std::vector<u32> published_;  // For each block, the time up to which it has released its work.
  u32 copy_stamp_ = 0;
  u32 together_ = 0;  // The warp's stamp for lanes that write one value in the running store, if any do.
  const Stamps* together_in_ = nullptr;
};

}  // namespace ptx
