#pragma once

#include <vector>

#include "ir/host_program.h"
#include "passes/requested_precision.h"

namespace quench {

/// For each part of a host program, what the other parts mean for its inputs and outputs. So the
/// numerical rules hold across branches and loops, though each segment is compiled by itself.
std::vector<Boundary> find_boundaries(const host::Pieces& pieces, Precisions precisions);

}  // namespace quench
