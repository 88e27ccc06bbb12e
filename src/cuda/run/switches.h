#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace quench::cuda {

/// Switches for tests and experiments. See docs/gpu.md.
struct Switches {
  bool portable = false;  ///< Forces Gpu::portable.
  /// Where some of a region's tactics have names that start with this, the others are ignored.
  std::string tactic_prefix;
  /// Takes that one of each region's tactics, counting round, rather than the fastest.
  std::optional<size_t> tactic_turn;
  std::optional<int>
      most_branches;  ///< The most branches that run side by side, rather than the fastest.

  /// Reads QUENCH_PORTABLE, QUENCH_TACTIC and QUENCH_BRANCHES. Throws Error if one is malformed.
  static Switches from_environment();
  bool force_tactic() const { return !tactic_prefix.empty() || tactic_turn; }
};

}  // namespace quench::cuda
