// Instructions that use memory. A warp's bytes pass through a stage, lane after lane.
#pragma once
#include "order.h"

namespace ptx {

class Transfers {
 public:
  Transfers(const Launch& launch, Addresses& addresses, Findings& findings, Order& order, Room& room)
      : launch_(launch), addresses_(addresses), findings_(findings), order_(order), room_(room) {}

  void load(const Step& step);
  void store(const Step& step);
  void atomic(const Step& step, const Computation& computation);
  void load_matrices(const Step& step);
  void copy(const Step& step);

  // Tells the shadow of undefined bytes what the launch has written.
  void finish(Region& region);

  i64 runs = 0;             // Of lanes, judged so far. Each costs about as much as an instruction.
  bool polled_in_vain = false;  // The last instruction may be waiting for another thread.

 private:
  static constexpr int kStage = 32 * 32;

  template <class Visit>
  void each_place(const Step& step, const Request& request, Visit visit);
  void make_room();
  Region* plain_variable(const Step& step, const Request& request, u32* offsets);
  void read(const Step& step, const Request& request);
  void read(const Step& step, const Request& request, const Place& place, u32 at);
  void write(const Step& step, const Request& request);
  void write(const Step& step, const Request& request, const Place& place);
  void note_changed_halves(const Step& step, const Request& request, const Place& place);
  void read_doubts(const Step& step, const Request& request, const Place& place, u32 at);
  void write_doubts(const Place& place, u32 at);
  void stage_doubts();
  Doubt staged_doubt(u32 at, u32 size) const;
  void open_mask(Region& region, bool create);
  void poll(const Step& step, int address, u32 size);

  const Launch& launch_;
  Addresses& addresses_;
  Findings& findings_;
  Order& order_;
  Room& room_;
  i64 room_when_packed_ = 0, room_allowed_ = 0;
  alignas(64) u8 stage_[kStage] = {};
  alignas(64) u16 doubts_[kStage];  // Of the stage's bytes, if `has_doubts_`.
  bool has_doubts_ = false;
};

}  // namespace ptx
