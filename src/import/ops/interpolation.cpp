#include "import/ops/interpolation.h"

#include <functional>

#include "base/error.h"

namespace quench::importer {
namespace {

// The two pieces of the cubic kernel: within 1 of its centre, and between 1 and 2.
Value inner_cubic(Value d, double a) { return add(mul(sub(mul(d, a + 2), a + 3), square(d)), 1); }
Value outer_cubic(Value d, double a) { return mul(sub(mul(add(mul(sub(d, 5), d), 8), d), 4), a); }

}  // namespace

Taps linear_taps(Value whole, Value fraction) {
  return {{whole, sub(1, fraction)}, {add(whole, 1), fraction}};
}

Taps linear_taps_at(Value coordinate) {
  return linear_taps(cast(floor(coordinate), DType::i32), sub(coordinate, floor(coordinate)));
}

Taps cubic_taps(Value whole, Value fraction, double a) {
  return {{sub(whole, 1), outer_cubic(add(fraction, 1), a)},
          {whole, inner_cubic(fraction, a)},
          {add(whole, 1), inner_cubic(sub(1, fraction), a)},
          {add(whole, 2), outer_cubic(sub(2, fraction), a)}};
}

Value cubic_weight(Value distance, double a) {
  return select(less(distance, 1), inner_cubic(distance, a), outer_cubic(minimum(distance, 2), a));
}

Value is_within(Value position, const Expr& size) {
  return both(less_equal(0, position),
              less(position, size_value(*position->graph, size, position->dtype)));
}

Taps without_outside(Taps taps, const Expr& size) {
  for (Tap& tap : taps) tap.counts = is_within(tap.position, size);
  return taps;
}

Expr greatest_count(const OnnxNode& node, Value counts, const Expr& limit) {
  Expectation expected = Expectation::up_to(limit);
  expected.hint = 2;
  const Value all = reshape(cast(counts, DType::i64), {counts->size()});
  return node.flow().measure(maximum(reduce(ReduceOp::max, all, {0}, false), 0), expected);
}

Value interpolate(Value x, const Shape& shape, const Index& index, const std::vector<Taps>& taps,
                  const Shape& extents, ScalarOp combine) {
  constexpr size_t most_axes = 6;
  if (taps.size() > most_axes) fail("interpolating along over {} axes is not supported", most_axes);
  std::vector<Value> corner(taps.size());
  const std::function<Value(size_t)> from_axis = [&](size_t axis) {
    if (axis == taps.size()) return widen(gather(x, shape, index, corner, extents));
    Value total = nullptr;
    for (const auto& [position, weight, counts] : taps[axis]) {
      corner[axis] = position;
      const Value inner = as_float(from_axis(axis + 1));
      Value term = mul(inner, cast(weight, inner->dtype));
      if (counts != nullptr) term = select(counts, term, 0);
      total = total == nullptr ? term : apply(combine, {total, term});
    }
    return total;
  };
  return from_axis(0);
}

}  // namespace quench::importer
