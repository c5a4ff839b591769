// A launch from start to end, and which block runs when.
#include <cfenv>

#include "machine.h"

namespace ptx {
namespace {

// As many as the largest card holds at once. A kernel that needs more to wait together hangs there too.
constexpr int kResidentThreads = 132 * 2048, kResidentBlocks = 132 * 32;
constexpr u64 kMostRuns = 1 << 17;  // A longer list would take far more room than the bytes that it names.
constexpr int kFirstPatience = 256, kLaterPatience = 2;

bool has_window(Space space) { return space != Space::GLOBAL && space != Space::CONST; }

u32 special_value(Special special, const Launch& launch, int thread) {
  const u32 own = 1u << thread % 32, lower = own - 1;
  switch (special) {
    case Special::TID_X: return thread % launch.block[0];
    case Special::TID_Y: return thread / launch.block[0] % launch.block[1];
    case Special::TID_Z: return thread / launch.block[0] / launch.block[1];
    case Special::NTID_X: case Special::NTID_Y: case Special::NTID_Z: return launch.block[int(special) - int(Special::NTID_X)];
    case Special::NCTAID_X: case Special::NCTAID_Y: case Special::NCTAID_Z: return launch.grid[int(special) - int(Special::NCTAID_X)];
    case Special::LANEID: return thread % 32;
    case Special::WARPID: return thread / 32;
    case Special::LANEMASK_EQ: return own;
    case Special::LANEMASK_LT: return lower;
    case Special::LANEMASK_LE: return lower | own;
    case Special::LANEMASK_GT: return ~(lower | own);
    case Special::LANEMASK_GE: return ~lower;
    case Special::DYNAMIC_SMEM_SIZE: return launch.shared_bytes;
    default: return 0;
  }
}

void fill(Warp& warp, Operand operand, u64 value) {
  u8* row = warp.frame + operand.offset();
  if (operand.width() == Width::WIDE) EACH_LANE(lane) ((u64*)row)[lane] = value;
  else EACH_LANE(lane) ((u32*)row)[lane] = value;
}

}  // namespace

Machine::Machine(const Program& program, const Launch& launch) : program_(program), launch_(launch) {}

void Machine::set_initial_values() {
  auto parameter = [&](u64 offset, u64 size) {
    u64 value = 0;
    return memcpy(&value, launch_.parameters + offset, size), value;
  };
  for (const auto& [operand, source, value, size] : program_.initials) {
    u64& result = initial_values_.emplace_back(value);
    switch (Source(source)) {
      case Source::PARAMETER: result = parameter(value, size); break;
      case Source::PARAMETER_ORIGIN: result = addresses_.origin_of(parameter(value, 8), value); break;
      case Source::VARIABLE: result = launch_.variables[value].address; break;
      case Source::VARIABLE_ORIGIN: result = addresses_.origin_of(launch_.variables[value].address); break;
      default: break;
    }
  }
  if (!launch_.written_parameters) return addresses_.expect_any_write();
  for (i64 offset : std::span(launch_.written_parameters, launch_.written_count))
    addresses_.expect_writes(addresses_.origin_of(parameter(offset, 8), offset), parameter(offset, 8));
}

std::unique_ptr<Block> Machine::make_block() {
  auto block = std::make_unique<Block>();
  block->warps.resize((threads_ + 31) / 32);
  for (size_t number = 0; number < block->warps.size(); number++) {
    Warp& warp = block->warps[number];
    warp.rows = std::make_unique<Row[]>(program_.frame_bytes / sizeof(Row) + 2);
    warp.frame = (u8*)warp.rows.get(), warp.first_thread = 32 * number;
    warp.doubtful.resize(program_.frame_bytes / kRowBytes);
    for (size_t i = 0; i < program_.initials.size(); i++) {
      const Initial& initial = program_.initials[i];
      const Operand operand{u32(initial.operand)};
      if (Source(initial.source) != Source::SPECIAL) fill(warp, operand, initial_values_[i]);
      else for (int lane = 0; lane < 32; lane++)
        ((u32*)(warp.frame + operand.offset()))[lane] = special_value(Special(initial.value), launch_, warp.first_thread + lane);
    }
  }
  block->variables.resize(launch_.variable_count);
  for (i64 number = 0; number < launch_.variable_count; number++) {
    const Space space = Space(launch_.variables[number].space);
    if (!has_window(space)) continue;
    Region& region = block->variables[number];
    region.space = space, region.variable = number, region.start = launch_.variables[number].address;
    region.size = launch_.variables[number].size;
    if (space == Space::SHARED && !region.size) region.size = launch_.shared_bytes;
    if (space != Space::PARAM) region.own_data.resize(region.size * (space == Space::LOCAL ? threads_ : 1));
    region.data = space == Space::PARAM ? const_cast<u8*>(launch_.parameters) : region.own_data.data();
    // Triton's compiler manages its shared memory.
    region.finds_races = space == Space::SHARED && launch_.finds_races && !launch_.is_triton && !launch_.variables[number].is_reserved;
  }
  return block;
}

void Machine::start(Block& block) {
  const u64 number = blocks_started_++;
  const u64 index[] = {number % launch_.grid[0], number / launch_.grid[0] % launch_.grid[1], number / launch_.grid[0] / launch_.grid[1]};
  block.number = number, block.patience = kFirstPatience;
  std::ranges::fill(block.arrived, 0);
  order_.begin_block(block);
  for (Region& region : block.variables) {
    region.history.clear();
    region.doubts.assign(region.finds_races ? region.size : 0, kNeverWritten);
  }
  for (Warp& warp : block.warps) {
    std::ranges::fill(warp.pc, 0), std::ranges::fill(warp.groups, 0), std::ranges::fill(warp.polls, 0);
    warp.alive = low_bits(threads_ - warp.first_thread), warp.at_barrier = warp.at_collective = 0, warp.has_arrived = false;
    warp.copies.clear();
    if (warp.has_doubts) std::ranges::fill(warp.doubtful, 0);
    warp.has_doubts = false;
  }
  // The lowering puts the special registers first.
  for (const Initial& initial : program_.initials) {
    if (Source(initial.source) != Source::SPECIAL) break;
    if (const u64 axis = initial.value - u64(Special::CTAID_X); axis < 3)
      for (Warp& warp : block.warps) fill(warp, {u32(initial.operand)}, index[axis]);
  }
}

bool Machine::take_next_block() {
  if (blocks_started_ < block_count_ && i64(suspended_.size()) < std::min(kResidentBlocks, kResidentThreads / threads_)) {
    block_ = spare_ ? std::move(spare_) : make_block();
    start(*block_);
  } else if (!suspended_.empty()) {
    block_ = std::move(suspended_.front());
    suspended_.pop_front();
    block_->patience = kLaterPatience;
  }
  order_.begin_turn();
  return bool(block_);
}

void Machine::run_round() {
  bool has_run = false, has_polled = false, is_alive = false;
  for (Warp& warp : block_->warps) {
    if (warp.ready()) {
      has_run = true;
      has_polled |= !run_turn(warp);
      settle(warp);
    }
    is_alive |= warp.alive != 0;
  }
  if (!is_alive) {
    spare_ = std::move(block_);
    steps_at_last_end_ = steps_;
  } else if (!has_run) {
    report_deadlock();
  } else if (steps_ - steps_at_last_end_ > launch_.budget) {
    throw Stop{Status::OVER_BUDGET};
  } else if (has_polled && --block_->patience <= 0) {
    suspended_.push_back(std::move(block_));
  }
}

Status Machine::run(i64 steps) {
  // The program may have asked the CPU to flush subnormal numbers, and may look at its flags.
  struct DefaultArithmetic {
    std::fenv_t saved;
    DefaultArithmetic() { std::fegetenv(&saved), std::fesetenv(FE_DFL_ENV); }
    ~DefaultArithmetic() { std::fesetenv(&saved); }
  } arithmetic;
  try {
    if (!blocks_started_) set_initial_values();
    for (const i64 end = steps_ + steps; steps_ < end; run_round())
      if (!block_ && !take_next_block()) return Status::DONE;
    return Status::RUNNING;
  } catch (const Stop& stop) {
    return stop.status;
  } catch (const std::bad_alloc&) {
    return Status::TOO_LARGE;
  }
}

const std::vector<i64>& Machine::finish() {
  addresses_.finish();
  const std::vector<Finding> findings = findings_.confirmed();
  report_ = {step_.pc, findings_.is_incomplete, 0, i64(findings.size())};
  report_.insert(report_.end(), (const i64*)findings.data(), (const i64*)(findings.data() + findings.size()));
  for (Region& region : addresses_.regions()) {
    ByteSet* sets[] = {&region.read, &region.written, &region.updated};
    if (region.variable >= 0 || std::ranges::none_of(sets, &ByteSet::size)) continue;
    transfers_.finish(region);
    report_.insert(report_.end(), {i64(region.start), i64(region.size), region.device, region.non_finite_read, region.non_finite_written});
    for (ByteSet* bytes : sets) {
      u64 count = 0, low = ~0ull, high = 0;
      bytes->each_run([&](u64 start, u64 end) { count++, low = std::min(low, start), high = end; });
      auto add = [&](u64 start, u64 end) { report_.push_back(region.start + start), report_.push_back(region.start + end); };
      report_.insert(report_.end(), {count <= kMostRuns, count <= kMostRuns ? i64(count) : 1});
      count <= kMostRuns ? bytes->each_run(add) : add(low, high);
    }
  }
  report_[2] = room_.peak;
  return report_;
}

#pragma GCC visibility push(default)
extern "C" {

Machine* ptx_start(const Program* program, const Launch* launch) { return new Machine(*program, *launch); }
Status ptx_run(Machine* machine, i64 steps) { return machine->run(steps); }
void ptx_end(Machine* machine) { delete machine; }

struct Report {
  const i64* numbers;
  i64 count;
  const char *output, *assertion;
};

void ptx_finish(Machine* machine, Report* report) {
  const auto& numbers = machine->finish();
  *report = {numbers.data(), i64(numbers.size()), machine->output.c_str(), machine->assertion.c_str()};
}
}
#pragma GCC visibility pop

}  // namespace ptx
