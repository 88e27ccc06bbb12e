#pragma once

#include <optional>
#include <vector>

#include "schedule/schedule.h"

namespace quench {

/// Two regions in a row, as one that a back end may run in their place.
struct ChainedRegion {
  int first = 0;  ///< The other is the next one in the schedule.
  Region region;
};

/// Each pair in which a MatMul by constant weights reads the rows of the product before it, just
/// where they were computed, and nothing else that this wrote; and each product that can take the
/// region before it as its Prologue. Pairs may overlap.
std::vector<ChainedRegion> find_chains(const Schedule& schedule);

}  // namespace quench
