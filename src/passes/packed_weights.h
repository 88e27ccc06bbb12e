#pragma once

#include "ir/graph.h"

namespace quench {

/// The width of the codes, if pack_weights() would keep these weights of a product packed; else 0.
///
/// They stay so when they are joined to others of that width, reordered by rows, or scaled along
/// either axis. A pass that would do anything else to them must leave them alone.
int packed_bits(Value weights);

}  // namespace quench
