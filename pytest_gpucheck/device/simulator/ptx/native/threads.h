// The state of a running block and its warps, and the instruction that some lanes are at.
#pragma once
#include <memory>

#include "program.h"
#include "shadows.h"

namespace ptx {

// A finding that travels with a value, and is reported only if that value comes to matter.
struct Doubt {
  u16 id = 0;
  u8 bytes = 0;  // A bit for each byte of the register.
};
constexpr u16 kNeverWritten = 0xffff;  // In the place of a doubt's id, for a byte of shared memory.

// A storage or a variable.
struct Region {
  Space space;
  u64 start, size;
  u8* data;  // A local variable has `size` bytes for each thread.
  i64 variable = -1, device = -1;
  Element element = Element::OTHER;
  bool may_be_written = false, finds_races = false;
  Memory* room = std::pmr::new_delete_resource();
  History history{room};

  std::vector<u8> own_data = {};
  std::vector<u16> doubts = {};  // Of a shared or local variable's bytes. Empty while there are none.

  ByteSet read{room}, written{room}, updated{room};  // Of global memory; the last by atomics.
  u8* mask = nullptr;                                // Of its undefined bytes.
  bool asked_for_mask = false;
  u16 undefined = 0, carries = 0;  // The doubt about its undefined bytes, and one that was stored in it.
  u32 non_finite_read = 0, non_finite_written = 0;

  bool holds(u64 address, u64 bytes) const { return address - start < size && address - start + bytes <= size; }
};

// A stamp names one access in 32 bits: its Context, then its thread. 0 is none.
struct Stamps {
  struct Recent {
    u32 time, site, stamp;
  };
  Contexts contexts{std::pmr::new_delete_resource()};
  std::array<Recent, 256> recent{};
  u32 first_of_turn = 0;  // All from this one on are the running block's.
  u32 first_alive = 1;    // Those before it precede every access that is still to come.
  u32 last_change = 0;    // The newest that is no plain read.
  bool has_copies = false;
};

struct Warp {
  std::unique_ptr<Row[]> rows;
  u8* frame;
  int first_thread;
  alignas(64) i32 pc[32];
  u32 alive, at_barrier, at_collective;
  bool has_paused = false;  // Before the atomic that it is at.
  bool has_arrived;  // All its lanes are at a barrier, which has counted it.

  u32 synced = 0;  // When all its lanes last met.
  std::vector<std::array<u32, 32>> synced_lanes;  // [a][b]: lane a comes after all that lane b did before then.

  struct Copy {
    u32 context, lanes, group;
  };
  std::vector<Copy> copies;  // Asynchronous ones, not yet waited for.
  u32 groups[32];            // Of such copies, committed so far.
  u64 polls[8];              // What its last volatile loads and atomics saw.

  bool has_doubts = false;
  std::vector<u32> doubtful;  // For each row, the lanes for which `doubts` holds one.
  std::vector<std::array<Doubt, 32>> doubts;  // Empty until there is one.

  u32 ready() const { return alive & ~at_barrier & ~at_collective; }
  u32 doubtful_lanes(Operand operand) const { return has_doubts ? doubtful[operand.row()] : 0; }
  Doubt doubt(Operand operand, int lane) { return doubtful_lanes(operand) >> lane & 1 ? doubts[operand.row()][lane] : Doubt{}; }

  void set_doubt(Operand operand, int lane, Doubt doubt) {
    if (!doubt.id || !doubt.bytes) return;
    has_doubts = true;
    doubts.resize(doubtful.size());
    doubtful[operand.row()] |= 1u << lane;
    doubts[operand.row()][lane] = doubt;
  }
};

struct Block {
  u32 number;
  std::vector<Warp> warps;
  std::vector<Region> variables;  // By their numbers. Only those with a window are used.
  Stamps stamps;                  // Of its shared memory.
  u32 fenced, ordered;            // Times. All that it did before `ordered` precedes all that it does now.
  bool has_acquired;
  int arrived[16];                // Warps, at each barrier.
  int patience;                   // How many more rounds it may poll before other blocks get a turn.
};

struct Step {
  Block* block;
  Warp* warp;
  const Instruction* in;
  int pc;
  u32 lanes;

  Operand operator[](int i) const { return in->operands[i]; }
  template <class T = u32>
  T* row(int i) const { return (T*)(warp->frame + in->operands[i].offset()); }
  u64 value(int i, int lane) const { return value_in(row(i), in->operands[i].width(), lane); }
  bool is_whole() const { return lanes == warp->alive; }

  void drop_doubts(int i) const {
    if (warp->has_doubts) warp->doubtful[in->operands[i].row()] &= ~lanes;
  }
  template <class T>
  void put(int i, const T* values) const { blend(row<T>(i), values, lanes), drop_doubts(i); }
  void put(int i, const Row& values) const { blend(row<void>(i), &values, in->operands[i].width(), lanes), drop_doubts(i); }
  void put_predicate(int i, u32 set) const { *row(i) = (*row(i) & ~lanes) | (set & lanes), drop_doubts(i); }
};

// Ends the launch.
struct Stop {
  Status status;
};

}  // namespace ptx
