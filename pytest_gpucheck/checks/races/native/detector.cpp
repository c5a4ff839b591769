// Finds the pairs of accesses that nothing orders. This loop is most of what checking would cost in Python.
// detector.py judges each pair, and there are few of those.
#include "clocks.h"

namespace races {
namespace {

using Rows = std::vector<Row>;

bool writes(const Row& row) { return row.kind >= WRITE; }
bool is_unseen(const Row& row) { return row.kind == UNSEEN || row.kind == UNSEEN_READ; }
int64_t pair_of(int32_t first, int32_t second) { return int64_t(first) << 32 | uint32_t(second); }

// One stream's reads, or its writes, of one block.
struct History {
  int stream;
  bool writes;
  Rows rows{};  // The last access to each view, oldest first.
  struct {
    int64_t tick = 0, start = INT64_MAX, end = 0;
  } forgotten{};  // What was dropped when it was full.
};

struct Freed {
  Row use, free;  // The use's tick is 0 if there is none.
};

struct Block {
  Freed born{};  // The owner's last use of a block that this one may be.
  std::vector<History> histories{};
};

struct Endangered : Freed {
  std::vector<int32_t> kept_for;
};

// The freed blocks of one stream, or of one of its MemPools.
struct Cache {
  Freed last{};  // The owner's latest use of one.
  std::vector<Endangered> endangered{};  // Another stream may still use these. The latest for each pair of lines.
};

struct Wait {
  Row wait, record;  // The record's tick is 0 for a wait for a whole stream or device.
};

// As in library.py.
struct Judge {
  int64_t (*span_of)(void* owner, int32_t layout);
  bool (*conflict)(void* owner, const Row* earlier, const Row* later);
  void (*race)(void* owner, const Row* earlier, const Row* later, const Row* free, const int32_t* kept_for, size_t count);
  void (*forgot)(void* owner);
};

using Blocks = std::unordered_map<int64_t, Block>;

struct Detector {
  Judge judge;
  void* owner;
  Clocks clocks{};
  Blocks blocks{};
  // Most blocks last a few operators, so the memory of a freed one serves the next.
  std::vector<Blocks::node_type> spare_blocks{};
  std::vector<Rows> spare_rows{};
  std::unordered_map<int64_t, Cache> caches{};
  std::unordered_map<int64_t, Wait> waits{};  // By waiter and source, which may be ANY.
  std::unordered_map<int64_t, int64_t> spans{};  // By layout.
  std::vector<int32_t> kept_for{}, layouts{};
  Rows uses{};
  struct {
    bool* marks;
    size_t count;
  } used{};

  int64_t end_of(const Row& row) {
    int64_t& span = spans[row.layout];
    return row.start + (span ? span : span = judge.span_of(owner, row.layout));
  }

  const Row* latest_conflict(const Row& row, const History& history) {
    for (auto earlier = history.rows.rbegin(); earlier != history.rows.rend(); earlier++) {
      if (clocks.precedes(*earlier, row.stream)) break;
      if (earlier->start < end_of(row) && row.start < end_of(*earlier) && judge.conflict(owner, &*earlier, &row)) return &*earlier;
    }
    return nullptr;
  }

  // Of each stream, `uses` holds the latest row, and apart from that the latest that is only possible.
  void keep_latest(const Row& row, bool unseen_apart) {
    for (Row& kept : uses) {
      if (kept.stream != row.stream || (unseen_apart && is_unseen(kept) != is_unseen(row))) continue;
      if (kept.tick < row.tick || (kept.tick == row.tick && writes(row))) kept = row;
      return;
    }
    uses.push_back(row);
  }

  void check(const Row& row, const Block& block) {
    bool meets_forgotten = false, meets_born = writes(row) && !clocks.precedes(block.born.use, row.stream);
    uses.clear();  // One conflict for each other stream: waiting for it settles the earlier ones.
    for (const History& history : block.histories) {
      if (history.stream == row.stream || !(history.writes || writes(row))) continue;
      if (const Row* earlier = latest_conflict(row, history)) keep_latest(*earlier, false);
      auto [tick, start, end] = history.forgotten;
      meets_forgotten |= !clocks.precedes(history.stream, tick, row.stream) && start < end_of(row) && row.start < end;
    }
    for (const Row& earlier : uses) {
      judge.race(owner, &earlier, &row, nullptr, nullptr, 0);
      meets_born &= earlier.stream != block.born.use.stream;
    }
    if (meets_forgotten && uses.empty()) judge.forgot(owner);
    if (meets_born) judge.race(owner, &block.born.use, &row, &block.born.free, nullptr, 0);
  }

  Block& block_of(const Row& row) {
    if (auto known = blocks.find(row.subject); known != blocks.end()) return known->second;
    if (spare_blocks.empty()) return blocks[row.subject];
    spare_blocks.back().key() = row.subject;
    Block& block = blocks.insert(std::move(spare_blocks.back())).position->second;
    spare_blocks.pop_back();
    return block;
  }

  void recycle(Blocks::iterator entry) {
    Block& block = entry->second;
    for (History& history : block.histories)
      if (history.rows.capacity() <= 2) history.rows.clear(), spare_rows.push_back(std::move(history.rows));
    block.born = {}, block.histories.clear();
    spare_blocks.push_back(blocks.extract(entry));
  }

  History& history_for(const Row& row, Block& block) {
    for (History& history : block.histories)
      if (history.stream == row.stream && history.writes == writes(row)) return history;
    if (block.histories.empty()) block.histories.reserve(2);
    block.histories.push_back({row.stream, writes(row)});
    if (!spare_rows.empty()) block.histories.back().rows.swap(spare_rows.back()), spare_rows.pop_back();
    return block.histories.back();
  }

  void access(const Row& row) {
    Block& block = block_of(row);
    check(row, block);
    if (row.stream == HOST) return;  // Done on return, so it precedes all that is queued later.
    History& history = history_for(row, block);
    Rows& rows = history.rows;
    for (auto same = rows.end(); same != rows.begin();) {
      if ((--same)->start != row.start || same->layout != row.layout || same->kind != row.kind) continue;
      rows.erase(same);
      break;
    }
    rows.push_back(row);
    if (rows.size() <= MAX_VIEWS) return;
    auto& [tick, start, end] = history.forgotten;
    tick = rows[0].tick, start = std::min(start, rows[0].start), end = std::max(end, end_of(rows[0]));
    rows.erase(rows.begin());
  }

  void allocate(const Row& row) {
    Cache& cache = caches[pair_of(row.stream, row.arguments)];
    for (const Endangered& one : cache.endangered)
      if (!clocks.precedes(one.use, row.stream)) judge.race(owner, &one.use, &row, &one.free, one.kept_for.data(), one.kept_for.size());
    cache.endangered.clear();
    if (cache.last.use.tick) block_of(row).born = cache.last;
  }

  void free_after(const Row& use, const Row& row, Cache& cache) {
    if (use.stream == row.stream && cache.last.use.tick < use.tick) cache.last = {use, row};
    if (clocks.precedes(use, row.stream)) return;
    // The allocator waits for all that a recorded stream has queued by now, its waits included.
    for (int waiter : kept_for)
      if (clocks.precedes(use, waiter)) return;
    for (Endangered& known : cache.endangered) {
      if (known.use.stream != use.stream || known.use.site != use.site || known.free.site != row.site) continue;
      if (known.use.tick < use.tick) known = {{use, row}, kept_for};
      return;
    }
    cache.endangered.push_back({{use, row}, kept_for});
  }

  void free(const Row& row) {
    if (auto block = blocks.find(row.subject); block != blocks.end()) {
      uses.clear();
      for (const History& history : block->second.histories) {
        for (auto use = history.rows.rbegin(); use != history.rows.rend(); use++) {
          keep_latest(*use, true);
          if (!is_unseen(*use)) break;  // One that is only possible must not hide one that is certain.
        }
      }
      recycle(block);
      if (row.stream != HOST)
        for (const Row& use : uses) free_after(use, row, caches[pair_of(row.stream, row.arguments)]);
    }
    kept_for.clear();
  }

  void order(const Row& row) {
    if (const Row* record = clocks.apply(row)) waits[pair_of(row.stream, record->stream)] = waits[pair_of(row.stream, ANY)] = {row, *record};
    else if (row.kind == SYNC_STREAM) waits[pair_of(HOST, row.stream)] = waits[pair_of(HOST, ANY)] = {row, {}};
    else if (row.kind == SYNC_DEVICE) waits[pair_of(HOST, ANY)] = {row, {}};
  }

  void withdraw(const Row& notice) {
    auto block = blocks.find(notice.subject);
    if (block == blocks.end()) return;
    for (History& history : block->second.histories)
      std::erase_if(history.rows, [&](const Row& row) { return row.stream == notice.stream && is_unseen(row) && row.tick >= notice.start; });
  }

  // It first drops the accesses that the host has waited for, which can race with nothing.
  void list_layouts() {
    spans.clear(), layouts.clear();
    for (const auto& [key, cache] : caches) {
      layouts.push_back(cache.last.use.layout);
      for (const Endangered& one : cache.endangered) layouts.push_back(one.use.layout);
    }
    for (auto& [subject, block] : blocks) {
      layouts.push_back(block.born.use.layout);
      for (History& history : block.histories) {
        std::erase_if(history.rows, [&](const Row& row) { return clocks.precedes(row, HOST); });
        for (const Row& row : history.rows) layouts.push_back(row.layout);
      }
    }
  }
};

}  // namespace

extern "C" {

void* detector_new(const Judge* judge, void* owner) { return new Detector{*judge, owner}; }

void detector_delete(Detector* detector) { delete detector; }

// `used` gets a mark for each stream that uses memory.
void detector_prepare(Detector* detector, const int32_t* devices, bool* used, size_t count) {
  detector->used = {used, count};
  detector->clocks.know_devices(devices, count);
}

// Stops after a notice, which Python must read too, and returns it. Null if it has come to the end.
const Row* detector_feed(Detector* detector, const Row* row, const Row* end) {
  for (; row != end; row++) {
    detector->clocks.make_room(row->stream);
    if (row->kind <= FREE && size_t(row->stream) < detector->used.count) detector->used.marks[row->stream] = true;
    if (row->kind <= WRITE_SOME) detector->access(*row);
    else if (row->kind == ALLOCATE) detector->allocate(*row);
    else if (row->kind == FREE) detector->free(*row);
    else if (row->kind == KEEP_FOR) detector->kept_for.push_back(row->stream);
    else if (row->kind <= FORGET_EVENT) detector->order(*row);
    else if (row->kind == WITHDRAW) return detector->withdraw(*row), row;
    else if (row->kind == BLIND_SPOT) return row;
  }
  return nullptr;
}

const Wait* detector_last_wait(Detector* detector, int32_t waiter, int32_t source) {
  auto found = detector->waits.find(pair_of(waiter, source));
  return found == detector->waits.end() ? nullptr : &found->second;
}

// The numbers stay valid until the next call.
size_t detector_layouts(Detector* detector, const int32_t** numbers) {
  detector->list_layouts();
  *numbers = detector->layouts.data();
  return detector->layouts.size();
}
}

}  // namespace races
