#pragma once

#include <optional>
#include <string>

namespace quench {

#pragma GCC visibility push(default)

/// Why the device "auto" falls back to the CPU. Absent if a GPU works or QUENCH_DEVICE chooses.
std::optional<std::string> cpu_fallback_reason();

#pragma GCC visibility pop

}  // namespace quench
