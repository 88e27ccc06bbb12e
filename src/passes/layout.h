#pragma once

#include "ir/graph.h"

namespace quench::passes {

/// The reduction, with its kept axes and its reduced axes each in the order of memory.
Value reduce_in_memory_order(ReduceOp combine, Value operand, int axes);

/// The parts of a concat, with one view for those that follow each other in their source too.
std::vector<Value> rejoined_parts(const std::vector<Value>& parts, int axis);

}  // namespace quench::passes
