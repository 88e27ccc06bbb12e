#pragma once

#include <optional>
#include <string>

namespace quench {

#pragma GCC visibility push(default)

/// Why the device "auto" falls back to the CPU. Absent if a GPU works or QUENCH_DEVICE chooses.
std::optional<std::string> cpu_fallback_reason();
/// Whether no GPU works though NVIDIA's driver is installed, and the user has hidden none.
bool is_gpu_out_of_order();

/// The compute capability of the GPU that "auto" takes, as 86. Absent if it takes the CPU.
std::optional<int> gpu_architecture();

#pragma GCC visibility pop

}  // namespace quench
