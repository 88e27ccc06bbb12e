#pragma once

#include <cstdint>

namespace quench {

/// All that one run's random numbers depend on, beside the model. To a graph it is u64[2].
struct RandomState {
  uint64_t counter = 0;  ///< Differs for each run.
  uint64_t seed = 0;     ///< For the nodes that have none of their own.
};

}  // namespace quench
