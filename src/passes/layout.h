#pragma once

#include "ir/graph.h"

namespace quench::passes {

/// The reduction, with its kept axes and its reduced axes each in the order of memory.
Value reduce_in_memory_order(ReduceOp combine, Value operand, int axes);

}  // namespace quench::passes
