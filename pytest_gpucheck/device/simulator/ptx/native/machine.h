// Runs a launch: blocks in order, warps in turn, and in each warp the lanes that are furthest behind.
#pragma once
#include <string>

#include "transfers.h"

namespace ptx {

class Machine {
 public:
  Machine(const Program& program, const Launch& launch);

  // Returns RUNNING after about that many steps, so that the caller can hear of signals.
  Status run(i64 steps);

  // The numbers that outcome.py reads.
  const std::vector<i64>& finish();

  std::string output, assertion;

 private:
  // blocks.cpp
  void set_initial_values();
  std::unique_ptr<Block> make_block();
  void start(Block& block);
  bool take_next_block();
  void run_round();

  // warps.cpp
  bool run_turn(Warp& warp);
  u32 guarded(u32 group);
  void compute();
  void execute();
  void leave_for(int pc);

  // meetings.cpp
  void meet();
  void settle(Warp& warp);
  void arrive(u32 barrier, u32 wanted);
  void open(u32 barrier);
  [[noreturn]] void report_deadlock();
  Step waiting(Warp& warp, u32 among) const;
  void diverges(Cause cause, const Step& step, const Step* other);

  const Program& program_;
  const Launch launch_;
  const int threads_ = launch_.block[0] * launch_.block[1] * launch_.block[2];
  const u64 block_count_ = launch_.grid[0] * launch_.grid[1] * launch_.grid[2];
  Findings findings_;
  Room room_;  // Of what is noted about global memory.
  Addresses addresses_{launch_, findings_, room_};
  Order order_{launch_, findings_, threads_, room_};
  Transfers transfers_{launch_, addresses_, findings_, order_, room_};

  std::vector<u64> initial_values_;  // For each of the program's Initials that all threads share.
  std::unique_ptr<Block> block_, spare_;
  std::deque<std::unique_ptr<Block>> suspended_;  // They seem to wait for another block.
  u64 blocks_started_ = 0;
  i64 steps_ = 0, steps_at_last_end_ = 0;
  Step step_{};
  u32 left_ = 0;  // The lanes that the running instruction has parted from their group.
  std::vector<i64> report_;
};

}  // namespace ptx
