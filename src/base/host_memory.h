#pragma once

#include <cstddef>
#include <filesystem>

namespace quench {

/// In bytes. Linux grants more memory than it has, and kills the process that then uses it.
struct HostMemory {
  size_t total;
  size_t available;
};

/// Of the machine with its swap, or of this process's control groups if they allow less. What
/// cannot be read sets no bound. `root` is where /proc and /sys are.
HostMemory host_memory(const std::filesystem::path& root = "/");

/// Throws Error with the sizes.
[[noreturn]] void fail_out_of_host_memory(size_t wanted);

}  // namespace quench
