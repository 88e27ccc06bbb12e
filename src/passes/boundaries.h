#pragma once

#include <vector>

#include "ir/script.h"
#include "passes/precisions.h"

namespace quench {

/// For each part of a script, what the other parts mean for its inputs and outputs. So the
/// numerical rules hold across branches and loops, though each segment is compiled by itself.
std::vector<Boundary> find_boundaries(const script::Pieces& pieces, Precisions precisions);

}  // namespace quench
