#include "import/formulas.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

using Axes = std::vector<int>;

template <ReduceOp op>
Value plain(Value x, const Axes& axes, bool keep) {
  return reduce(op, x, axes, keep);
}

Value l1(Value x, const Axes& axes, bool keep) { return sum(abs(x), axes, keep); }
Value sum_of_squares(Value x, const Axes& axes, bool keep) { return sum(square(x), axes, keep); }
Value l2(Value x, const Axes& axes, bool keep) {
  return sqrt(sum_of_squares(as_float(x), axes, keep));
}
Value log_sum(Value x, const Axes& axes, bool keep) { return log(sum(as_float(x), axes, keep)); }

/// What to subtract before exponentiating. An infinite maximum would give NaN.
Value finite_or_zero(Value maximum) { return select(less(abs(maximum), infinity), maximum, 0); }

Value log_sum_exp(Value x, const Axes& axes, bool keep) {
  const Value shift = finite_or_zero(reduce(ReduceOp::max, as_float(x), axes, true));
  const Value rest = log_sum(exp(sub(as_float(x), shift)), axes, keep);
  return add(rest, reshape(shift, rest->shape));
}

template <Value (*formula)(Value, const Axes&, bool)>
Value reduction(const OnnxNode& node) {
  const Value x = node.input(0);
  Axes axes = resolve_axes(node.integers_from("axes", 1).value_or(Dims{}), x->rank());
  if (axes.empty() && !node.flag("noop_with_empty_axes")) axes = axes_between(0, x->rank());
  return cast(formula(x, axes, node.flag("keepdims", true)), x->dtype);
}

template <ReduceOp extreme>
Value arg_extreme(const OnnxNode& node) {
  const int axis = node.axis(node.input(0)->rank(), 0);
  const Value positions = position_of(extreme, node.input(0), axis, node.flag("select_last_index"));
  return node.flag("keepdims", true) ? positions : pick(positions, axis, 0);
}

/// Each element moves `distance` places up the axis.
Value shifted(Value x, int axis, int64_t distance, Scalar fill) {
  Index index = variables_over(x->shape);
  index[axis] = index[axis] - distance;
  return reindex(x, x->shape, index, {index[axis]}, fill);
}

template <ReduceOp op>
Value cumulative(const OnnxNode& node) {
  Value x = node.input(0);
  const int axis = resolve_axis(node.known_integer(1), x->rank());
  if (node.flag("reverse")) x = flip(x, axis);
  if (node.flag("exclusive")) x = shifted(x, axis, 1, identity_of(op, x->dtype));
  x = scan(op, x, axis);
  return node.flag("reverse") ? flip(x, axis) : x;
}

/// No one shift keeps every prefix from underflowing, so prefixes are joined in pairs, doubling
/// their length at each step.
Value log_cumulative_sum_exp(const OnnxNode& node) {
  Value x = node.input(0);
  const int axis = node.axis(x->rank(), 0);
  const int64_t longest =
      std::min<int64_t>(x->shape[axis].range().max, std::numeric_limits<int32_t>::max());
  for (int64_t distance = 1; distance < longest; distance *= 2) {
    const Value earlier = shifted(x, axis, distance, -infinity);
    const Value high = maximum(x, earlier);
    x = add(high, log1p(exp(sub(minimum(x, earlier), finite_or_zero(high)))));
  }
  return x;
}

Outputs top_k(const OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.axis(x->rank(), -1);
  const Expr count = node.has("k") ? node.integer("k") : node.size(1);
  node.graph().require_at_least(count, 0, "k may not be negative");
  node.graph().require_at_least(x->shape[axis], count, "the axis must have at least k elements");
  const Value positions = argsort(x, axis, node.flag("largest", true), count);
  return {take_along(x, axis, positions), positions};
}

}  // namespace

Operators reduction_operators() {
  return {
      {"ArgMax", arg_extreme<ReduceOp::max>},
      {"ArgMin", arg_extreme<ReduceOp::min>},
      {"CumProd", cumulative<ReduceOp::product>, Types::widened},
      {"CumSum", cumulative<ReduceOp::sum>, Types::widened},
      {"LogCumSumExp", log_cumulative_sum_exp, Types::widened},
      {"ReduceL1", reduction<l1>, Types::widened},
      {"ReduceL2", reduction<l2>, Types::widened},
      {"ReduceLogSum", reduction<log_sum>, Types::widened},
      {"ReduceLogSumExp", reduction<log_sum_exp>, Types::widened},
      {"ReduceMax", reduction<plain<ReduceOp::max>>},
      {"ReduceMean", reduction<mean>},
      {"ReduceMin", reduction<plain<ReduceOp::min>>},
      {"ReduceProd", reduction<plain<ReduceOp::product>>, Types::widened},
      {"ReduceSum", reduction<plain<ReduceOp::sum>>, Types::widened},
      {"ReduceSumSquare", reduction<sum_of_squares>, Types::widened},
      {"TopK", top_k},
  };
}

}  // namespace quench::importer
