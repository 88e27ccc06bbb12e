#pragma once

#include "import/formulas.h"
#include "import/onnx_node.h"

namespace quench::importer {

/// One of the elements along an axis that an interpolation reads. The members broadcast to the
/// result's shape.
struct Tap {
  Value position;
  Value weight;
  Value counts = nullptr;  ///< If set: where it is false, the tap gives 0 whatever it reads.
};
using Taps = std::vector<Tap>;

/// For the coordinate `whole` + `fraction`, where the fraction is in [0, 1).
Taps linear_taps(Value whole, Value fraction);
Taps linear_taps_at(Value coordinate);
Taps cubic_taps(Value whole, Value fraction, double a);
/// Keys' cubic kernel with the parameter `a`, at a distance that is not negative.
Value cubic_weight(Value distance, double a);
/// Whether a position is on an axis of that size.
Value is_within(Value position, const Expr& size);
/// Taps that are outside the axis do not count. Otherwise they would read its nearest end.
Taps without_outside(Taps taps, const Expr& size);

/// The greatest element of a tensor of counts of samples, or 0.
Expr greatest_count(const OnnxNode& node, Value counts, const Expr& limit);

/// The weighted sum, over every choice of one tap for each extent, of what ir::gather reads there.
Value interpolate(Value x, const Shape& shape, const Index& index, const std::vector<Taps>& taps,
                  const Shape& extents, ScalarOp combine = ScalarOp::add);

}  // namespace quench::importer
