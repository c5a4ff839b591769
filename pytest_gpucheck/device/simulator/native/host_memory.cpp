#include "host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

namespace simulator {
namespace {

constexpr size_t kUnknown = SIZE_MAX, kMargin = 256 << 20;

// The number after `label` at the start of a line.
size_t read_number(const std::string& path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(label)) continue;
    char* end;
    size_t number = strtoull(line.c_str() + label.size(), &end, 10);
    return end == line.c_str() + label.size() ? kUnknown : number;
  }
  return kUnknown;
}

struct GroupFiles {
  const char *listed_as, *root, *limit, *used, *reclaimable;
};
constexpr GroupFiles kVersions[] = {
    {"::", "/sys/fs/cgroup", "/memory.max", "/memory.current", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_inactive_file "},
};

size_t free_in_group(const GroupFiles& files, const std::string& folder) {
  size_t limit = read_number(folder + files.limit);
  size_t used = limit == kUnknown ? kUnknown : read_number(folder + files.used);
  if (used == kUnknown) return kUnknown;
  if (size_t cache = read_number(folder + "/memory.stat", files.reclaimable); cache != kUnknown) used -= std::min(used, cache);
  return limit - std::min(limit, used);
}

// A container's limit may be set on any control group above ours.
size_t free_in_groups() {
  size_t least = kUnknown;
  std::ifstream listing("/proc/self/cgroup");
  for (std::string line; std::getline(listing, line);) {
    for (const GroupFiles& files : kVersions) {
      if (line.find(files.listed_as) != line.find(':')) continue;
      std::string path = line.substr(line.find('/')) + "/";
      for (size_t end = 0; end != path.npos; end = path.find('/', end + 1))
        least = std::min(least, free_in_group(files, files.root + path.substr(0, end)));
    }
  }
  return least;
}

}  // namespace

size_t host_bytes_to_spare() {
  size_t kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  size_t available = std::min(kibibytes == kUnknown ? kUnknown : kibibytes << 10, free_in_groups());
  return (available - std::min(available, kMargin)) / 2;
}

size_t untouched_bytes(void* start, size_t size) {
  size_t page = getpagesize();
  std::vector<unsigned char> is_resident((size + page - 1) / page);
  if (mincore(start, size, is_resident.data())) return size;
  return page * std::ranges::count_if(is_resident, [](unsigned char flags) { return !(flags & 1); });
}

}  // namespace simulator
