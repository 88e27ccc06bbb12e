#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/device.h"

namespace quench::cuda {

/// Why no GPU can be used, or nothing if one can. Loads no CUDA library but the driver.
std::optional<std::string> unavailable_reason();

/// Switches for tests and experiments. See docs/gpu.md.
struct Switches {
  bool portable = false;  ///< Forces Gpu::portable.
  /// Where some of a region's tactics have names that start with this, the others are ignored.
  std::string tactic_prefix;
  /// Takes that one of each region's tactics, counting round, rather than the fastest.
  std::optional<size_t> tactic_turn;
  std::optional<int> lanes;  ///< The most branches that run side by side, rather than the fastest.

  /// Reads QUENCH_PORTABLE, QUENCH_TACTIC and QUENCH_BRANCHES. Throws Error if one is malformed.
  static Switches from_environment();
  bool force_tactic() const { return !tactic_prefix.empty() || tactic_turn; }
};

/// Binds to the current context if there is one (on that GPU, if one is named), else to the
/// primary context.
std::shared_ptr<Device> open_device(std::optional<int> ordinal, const Log& log,
                                    const Switches& switches = Switches::from_environment());

}  // namespace quench::cuda
