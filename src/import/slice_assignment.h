#pragma once

#include <vector>

#include "ir/graph.h"

namespace quench::importer {

/// Exporters spell `x[..., a:b:step] = y` as a scatter. If these arguments of ir::scatter are one,
/// gives the same as a choice between two views, which fuses with its neighbours. Otherwise null.
///
/// The positions must be known to be in range.
Value as_slice_assignment(Value data, Value updates, const Index& index,
                          const std::vector<Value>& positions);

}  // namespace quench::importer
