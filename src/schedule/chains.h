#pragma once

#include <optional>
#include <vector>

#include "schedule/schedule.h"

namespace quench {

/// Two products in a row, as one region that a back end may run in their place.
struct ChainedRegion {
  int first = 0;  ///< The other is the next one in the schedule.
  Region region;
};

/// Each pair in which a MatMul by constant weights reads the rows of the product before it, just
/// where they were computed, and nothing else that this wrote. Pairs may overlap.
std::vector<ChainedRegion> find_chains(const Schedule& schedule);

}  // namespace quench
