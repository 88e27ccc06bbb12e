#include "base/host_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <map>
#include <string>

#include "base/error.h"

namespace quench {
namespace {

namespace fs = std::filesystem;

/// The name and the number that start each line.
std::map<std::string, size_t> read_table(const fs::path& path) {
  std::map<std::string, size_t> table;
  std::ifstream file(path);
  std::string name;
  for (size_t number = 0; file >> name >> number;) {
    table[name] = number;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return table;
}

/// The files of one version of control groups.
struct GroupFiles {
  std::string_view controller;  ///< As in /proc/self/cgroup.
  const char* mount;
  const char* limit;
  const char* usage;
  const char* cache;  ///< The row of memory.stat for what the kernel can take back.
};

constexpr GroupFiles group_versions[] = {
    {"::/", "sys/fs/cgroup", "memory.max", "memory.current", "file"},
    {":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_cache"}};

fs::path own_group(const fs::path& root, std::string_view controller) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const size_t at = line.find(controller);
    if (at != std::string::npos) return line.substr(at + controller.size());
  }
  return {};
}

void narrow_to_group(HostMemory& memory, const fs::path& group, const GroupFiles& files,
                     size_t free_swap) {
  size_t limit = 0;
  size_t usage = 0;
  if (!(std::ifstream(group / files.limit) >> limit) || limit >= memory.total) return;
  std::ifstream(group / files.usage) >> usage;
  usage -= std::min(usage, read_table(group / "memory.stat")[files.cache]);
  memory.total = std::min(memory.total, limit + free_swap);
  memory.available = std::min(memory.available, limit - std::min(limit, usage) + free_swap);
}

}  // namespace

HostMemory host_memory(const fs::path& root) {
  std::map<std::string, size_t> kibibytes = read_table(root / "proc/meminfo");
  const size_t free_swap = kibibytes["SwapFree:"] * 1024;
  HostMemory memory = {SIZE_MAX, SIZE_MAX};
  if (kibibytes.contains("MemAvailable:")) {
    memory = {(kibibytes["MemTotal:"] + kibibytes["SwapTotal:"]) * 1024,
              kibibytes["MemAvailable:"] * 1024 + free_swap};
  }
  for (const GroupFiles& files : group_versions) {
    fs::path group = root / files.mount;
    narrow_to_group(memory, group, files, free_swap);
    for (const fs::path& name : own_group(root, files.controller)) {
      narrow_to_group(memory, group /= name, files, free_swap);
    }
  }
  return memory;
}

void fail_out_of_host_memory(size_t wanted) {
  const auto [total, available] = host_memory();
  fail(
      "out of host memory: could not allocate {} bytes{}. Use smaller shapes, free some memory or "
      "raise the process's limit",
      wanted,
      total == SIZE_MAX ? ""
                        : fmt::format(", with {} of {} MiB free", available >> 20U, total >> 20U));
}

}  // namespace quench
