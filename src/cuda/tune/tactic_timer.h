#pragma once

#include <limits>
#include <string>
#include <vector>

#include "cuda/run/instruments.h"
#include "cuda/run/tactic.h"
#include "schedule/canonical_region.h"

namespace quench::cuda {

/// How a tactic did.
struct Outcome {
  double microseconds = std::numeric_limits<double>::infinity();
  std::string fault;  ///< Why it must not be used, if there is a reason.
};

/// Runs the tactics of one region after another on made-up data, to check and time them.
class TacticTimer {
 public:
  /// With `cold_weights`, each timed launch must fetch its weights from memory, as it will in a
  /// model whose weights do not fit in the L2 cache.
  TacticTimer(const Context& context, const Instruments& instruments, bool cold_weights);

  /// A tactic is at fault if it cannot be launched, or if its results are not those of most
  /// others. Throws Error if one breaks the context.
  std::vector<Outcome> race(const CanonicalRegion& canonical, const Point& point,
                            const std::vector<Tactic>& tactics);

 private:
  class Race;

  Address reserve(size_t bytes);

  const Context& context_;
  const Instruments& instruments_;
  bool cold_weights_;
  Owned<CUstream> stream_;
  DeviceMemory memory_;
  size_t memory_bytes_ = 0;
};

}  // namespace quench::cuda
