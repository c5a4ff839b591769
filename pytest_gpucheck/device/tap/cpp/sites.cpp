#include "sites.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "frames.h"
#include "lock.h"
#include "shared.h"

namespace torch::autograd {
int get_current_graph_task_id();  // Its header takes seconds to compile.
}

namespace gpucheck {
namespace {

constexpr size_t DEPTH = 6;

struct Function {
  std::wstring file, name;
  Origin origin;
  bool intercepts;  // __torch_dispatch__ or __torch_function__.
};

struct Line {
  const Function* function;
  int number;
  Origin origin;  // The function's, which the walk then need not fetch from memory.
};

struct SiteKey {
  std::array<std::pair<const Function*, int>, DEPTH> lines{};
  int caller = 0;
  bool operator==(const SiteKey&) const = default;
};

struct HashSiteKey {
  size_t operator()(const SiteKey& key) const {
    size_t hash = key.caller;
    for (auto [function, line] : key.lines) hash = (hash * 1000003 + size_t(function)) * 31 + line;
    return hash;
  }
};

// Never destroyed: tensors are freed until the very end of the process.
auto& prefixes = *new std::vector<std::pair<std::wstring, Origin>>;
auto& functions = *new std::map<std::pair<std::wstring, std::wstring>, Function>;
auto& site_ids = *new std::unordered_map<SiteKey, int, HashSiteKey>{{SiteKey{}, 0}, {SiteKey{.caller = EXPLAINING}, EXPLAINING}};
auto& sites = *new std::deque<std::vector<Line>>(2);

std::atomic<int> backward_site{0};
thread_local int backward_depth = 0;

std::wstring text_of(const void* text) {
  wchar_t buffer[4096];
  return {buffer, copy_text(text, buffer, std::size(buffer))};
}

const Function* function_of(const PythonFrame& frame) {
  auto [entry, added] = functions.try_emplace({text_of(frame.file), text_of(frame.function)});
  if (added) {
    const auto& [file, name] = entry->first;
    entry->second = {file, name, USER, name == L"__torch_dispatch__" || name == L"__torch_function__"};
    for (const auto& [prefix, origin] : prefixes) {
      if (!file.starts_with(prefix)) continue;
      entry->second.origin = origin;
      break;
    }
  }
  return &entry->second;
}

// We hold no reference to a code object, so a hit has to match in more than its address.
Line line_at(const PythonFrame& frame) {
  static std::array<std::pair<PythonFrame, Line>, 8191> cache;
  auto& [known, line] = cache[(size_t(frame.code) / 16 * 131 + frame.offset) % cache.size()];
  if (known.code != frame.code || known.offset != frame.offset || known.file != frame.file ||
      known.function != frame.function || known.line_table != frame.line_table ||
      known.first_line != frame.first_line) {
    known = frame;
    const Function* function = function_of(frame);
    line = {function, line_of(&frame), function->origin};
  }
  return line;
}

bool on_engine_thread() { return !backward_depth && torch::autograd::get_current_graph_task_id() >= 0; }

SiteKey walk_frames(int caller) {
  SiteKey key{.caller = caller};
  size_t count = 0;
  Line library{};
  PythonFrame frame;
  for (auto next = innermost_frame(); next;) {
    next = read_frame(next, &frame);
    if (!frame.code) continue;
    Line line = line_at(frame);
    Origin origin = line.origin;
    if (origin == PRINTER) return {.caller = EXPLAINING};
    if (origin == BOTTOM || (origin == RUNNER && count)) break;
    if (origin == LIBRARY && !library.function) library = line;
    if (origin != USER) continue;
    if (line.function->intercepts) {  // The line that called the operator says more.
      key.lines = {};
      count = 0;
    } else {  // Of a deep stack we keep the innermost frames and the outermost, which is the test.
      key.lines[std::min(count++, DEPTH - 1)] = {line.function, line.number};
    }
  }
  if (!count && !caller) key.lines[0] = {library.function, library.number};
  return key;
}

}  // namespace

int current_site() {
  int caller = on_engine_thread() ? backward_site.load() : 0;
  if (caller && !innermost_frame()) return caller;
  Lock lock;
  static const auto* last = &*site_ids.find({});  // One line of the user's runs many operators.
  SiteKey key = walk_frames(caller);
  if (key == last->first) return last->second;
  auto [entry, added] = site_ids.try_emplace(key, sites.size());
  if (added) {
    std::vector<Line> lines;
    for (auto [function, number] : key.lines)
      if (function) lines.push_back({function, number, function->origin});
    lines.insert(lines.end(), sites[caller].begin(), sites[caller].end());
    sites.push_back(std::move(lines));
  }
  return (last = &*entry)->second;
}

bool hook_started_since(const void* start) {
  auto next = innermost_frame();
  if (next == start) return false;
  Lock lock;
  PythonFrame frame;
  const Function* outermost = nullptr;
  while (next && next != start) {
    next = read_frame(next, &frame);
    if (frame.code) outermost = line_at(frame).function;
  }
  return outermost && outermost->origin != PLUGIN;
}

int current_thread() {
  static std::atomic<int> count{0};
  thread_local int number = gettid() == getpid() ? 0 : ++count;
  return on_engine_thread() ? ENGINE_THREAD : number;
}

extern "C" {

void tap_add_prefix(const wchar_t* prefix, int origin) {
  Lock lock;
  prefixes.emplace_back(prefix, Origin(origin));
}

int tap_current_site() { return current_site(); }

// The engine's threads have no frames of the user's, so they borrow those of the call to backward().
int tap_enter_backward() {
  int site = on_engine_thread() ? backward_site.load() : current_site();
  backward_depth++;
  return backward_site.exchange(site);
}

void tap_leave_backward(int outer_site) {
  backward_depth--;
  if (outer_site) backward_site = outer_site;
}

// The line number, or 0 past the last frame.
int tap_read_site(int site, int index, const wchar_t** file, const wchar_t** function) {
  Lock lock;
  if (size_t(index) >= sites[site].size()) return 0;
  Line line = sites[site][index];
  *file = line.function->file.c_str();
  *function = line.function->name.c_str();
  return std::max(line.number, 1);
}
}

}  // namespace gpucheck
