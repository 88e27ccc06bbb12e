#pragma once

#include "import/indices.h"

namespace quench::importer {

/// The row-major positions of the elements that are not zero.
Value true_positions(ControlFlow& flow, Value x);

/// A copy of `x`, with each update at its position on that axis. The positions are broadcast.
Value put_along(Value x, int axis, Positions positions, Value updates);
/// A copy of the vector, with each update at its position.
Value put(Value vector, const Positions& positions, Value updates);

}  // namespace quench::importer
