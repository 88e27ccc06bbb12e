#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "cuda/codegen/kernel.h"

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
  std::optional<int> architecture;  ///< Another one, whose kernels the GPU is to run.
  bool host_loops = false;          ///< Has the host launch each trip of a loop.

  /// Reads QUENCH_PORTABLE, QUENCH_TACTIC, QUENCH_BRANCHES, QUENCH_ARCH and QUENCH_HOST_LOOPS.
  /// Throws Error if one is malformed.
  static Switches from_environment();
  bool force_tactic() const { return !tactic_prefix.empty() || tactic_turn; }
  /// What the GPU is taken for. Throws Error if it cannot run that architecture's kernels.
  Gpu applied_to(Gpu gpu) const;
};

}  // namespace quench::cuda
