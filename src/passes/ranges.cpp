#include "passes/ranges.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/builder.h"

namespace quench {
namespace {

using ir::is_op;

/// Bounds the search for an interval.
constexpr int deepest_interval = 6;
/// Larger constants are not read to find one.
constexpr int64_t small_constant = 4096;

constexpr double largest_bf16 = 0x1.FEp127;

struct Interval {
  double low = -INFINITY;
  double high = INFINITY;

  bool fits_half() const { return low >= -largest_half && high <= largest_half; }
};

Interval hull(const Interval& a, const Interval& b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

Interval interval_of(const Expr& expr) {
  return {static_cast<double>(expr.range().min), static_cast<double>(expr.range().max)};
}

Interval interval_of(DType dtype) {
  if (is_float(dtype) || bit_width(dtype) == 64) return {};
  return {to_double(identity_of(ReduceOp::max, dtype)),
          to_double(identity_of(ReduceOp::min, dtype))};
}

Interval interval_of(const Tensor& tensor) {
  if (tensor.size() > small_constant) return interval_of(tensor.dtype);
  Interval all = {INFINITY, -INFINITY};
  for (int64_t i = 0; i < tensor.size(); ++i) {
    all = hull(all, {to_double(tensor.get(i)), to_double(tensor.get(i))});
  }
  return all;
}

Interval product_of(const Interval& a, const Interval& b) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] = std::ranges::minmax(std::array{
      times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return {low, high};
}

Interval magnitude_of(const Interval& a) {
  return {std::max({a.low, -a.high, 0.0}), std::max(-a.low, a.high)};
}

/// Interval arithmetic on a formula, where one value may be known to lie in an interval.
class Intervals {
 public:
  /// `read` gets the constants that the results rest on.
  explicit Intervals(std::vector<Value>& read) : read_(&read) {}

  Interval of(Value node, int depth = deepest_interval) const {
    if (node == known_) return known_interval_;
    if (is_bounded(node)) return {is_op(node, ScalarOp::sigmoid) ? 0.0 : -2.0, 2};
    if (const auto* constant = node->as<op::Constant>()) {
      read_->push_back(node);
      return interval_of(constant->peek());
    }
    if (const auto* iota = node->as<op::Iota>()) return interval_of(iota->element);
    if (const auto* sizes = node->as<op::Sizes>()) {
      Interval all = {0, 0};
      for (const Expr& size : sizes->elements) all = hull(all, interval_of(size));
      return all;
    }
    if (const auto* view = node->as<op::Reindex>()) {
      const Interval source = of(node->operands[0], depth);
      const double fill = to_double(view->fill);
      return view->guard.empty() ? source : hull(source, {fill, fill});
    }
    const Interval limits = interval_of(node->dtype);
    if (depth == 0 || node->dtype == DType::boolean) return limits;
    const Interval found = of_operation(node, depth - 1);
    // Integers wrap.
    return found.low >= limits.low && found.high <= limits.high ? found : limits;
  }

  /// Of the first (1) or second (2) choice of a select, where it is the one taken.
  Interval of_choice(Value choice, size_t position, int depth = deepest_interval) const {
    const Value condition = choice->operands[0];
    if (!ir::is_any_op(condition, {ScalarOp::less, ScalarOp::less_equal}))
      return of(choice->operands[position], depth);
    const size_t side = ir::known_uniform(condition->operands[0]) ? 1 : 0;
    const Interval threshold = of(condition->operands[1 - side], depth);
    Intervals given(*read_);
    given.known_ = condition->operands[side];
    given.known_interval_ = (side == 0) == (position == 1) ? Interval{.high = threshold.high}
                                                           : Interval{.low = threshold.low};
    return given.of(choice->operands[position], depth);
  }

 private:
  Interval of_operation(Value node, int depth) const {
    using enum ScalarOp;
    if (node->is<op::Gather>()) return of(node->operands[0], depth);
    if (is_op(node, select)) return hull(of_choice(node, 1, depth), of_choice(node, 2, depth));
    const auto* pointwise = node->as<op::Pointwise>();
    if (pointwise == nullptr) return {};
    const bool has_one_operand = node->operands.front() == node->operands.back();
    const Interval a = of(node->operands.front(), depth);
    const Interval b = has_one_operand ? a : of(node->operands.back(), depth);
    switch (pointwise->scalar) {
      case cast:
        return a;
      case neg:
        return {-a.high, -a.low};
      case abs:
        return magnitude_of(a);
      case sqrt:
        return {0, std::sqrt(magnitude_of(a).high)};
      case exp:
        return {0, std::exp(a.high)};
      case expm1:
        return {-1, std::expm1(a.high)};
      case add:
        return {a.low + b.low, a.high + b.high};
      case sub:
        return {a.low - b.high, a.high - b.low};
      case mul:
        return has_one_operand ? product_of(magnitude_of(a), magnitude_of(a)) : product_of(a, b);
      case div:
        return b.low > 0 || b.high < 0 ? product_of(a, {1 / b.high, 1 / b.low}) : Interval{};
      case min:
        return {std::min(a.low, b.low), std::min(a.high, b.high)};
      case max:
        return {std::max(a.low, b.low), std::max(a.high, b.high)};
      default:
        return {};
    }
  }

  std::vector<Value>* read_;
  Value known_ = nullptr;
  Interval known_interval_;
};

/// Of the node or, with a position, of that choice of a select. Only a proof pins weights.
bool provably_fits_half(Value node, std::optional<size_t> choice = std::nullopt) {
  std::vector<Value> read;
  const Intervals intervals(read);
  const bool fits = (choice ? intervals.of_choice(node, *choice) : intervals.of(node)).fits_half();
  if (fits) std::ranges::for_each(read, ir::pin_value);
  return fits;
}

bool is_zero(Value value) {
  const auto uniform = ir::known_uniform(value);
  return uniform && to_double(*uniform) == 0;
}

}  // namespace

std::optional<DType> narrowest_half(const Precisions& precisions) {
  if (uses_f16(precisions)) return DType::f16;
  const auto asks_for_bf16 = [](const auto& entry) {
    return entry.second.arithmetic == Precision::bf16 || entry.second.result == Precision::bf16;
  };
  if (precisions.floats != Precision::bf16 &&
      std::ranges::none_of(precisions.nodes, asks_for_bf16)) {
    return std::nullopt;
  }
  return DType::bf16;
}

ir::RangeAnswer compare_with_half(Value fixed) {
  return ir::test_range(fixed, {.low = smallest_normal_half, .high = largest_half});
}

bool half_cannot_hold(double magnitude) {
  return std::isfinite(magnitude) &&
         (magnitude > largest_half || (magnitude > 0 && magnitude < smallest_normal_half));
}

bool is_bounded(Value node) {
  using enum ScalarOp;
  const bool is_fraction = is_op(node, sub) && is_op(node->operands[1], floor) &&
                           node->operands[1]->operands[0] == node->operands[0];
  return is_fraction || ir::is_any_op(node, {tanh, sigmoid, erf, sin, cos, atan});
}

bool grows_fast(Value node) {
  using enum ScalarOp;
  const bool is_square = is_op(node, mul) && node->operands[0] == node->operands[1];
  return is_square || ir::is_any_op(node, {pow, exp, expm1, sinh, cosh});
}

bool derives_from_tiny_constant(Value value) {
  if (ir::is_any_op(ir::source_of(value), {ScalarOp::round, ScalarOp::round_e4m3})) return false;
  return std::ranges::any_of(nodes_behind({value}), [](Value node) {
    return node->is<op::Constant>() && node->dtype == DType::f32 &&
           ir::test_range(node, {.low = smallest_normal_half}).below;
  });
}

HalfRange::HalfRange(const Graph& graph, DType half, const std::vector<int>& wide_inputs)
    : is_bf16_(half == DType::bf16), facts_(graph) {
  for (const int position : wide_inputs) facts_[graph.inputs[position].value] = {true, !is_bf16_};
}

HalfRange::Facts HalfRange::of_any(std::span<const Value> values) const {
  Facts any;
  for (const Value value : values) {
    any.huge |= facts_[value].huge;
    any.tiny |= facts_[value].tiny;
  }
  return any;
}

HalfRange::Facts HalfRange::of_pointwise(Value node, ScalarOp op) const {
  using enum ScalarOp;
  if (op == log || is_bounded(node)) return {};
  if (grows_fast(node) && !is_bf16_) {
    return {.huge = true, .tiny = op != expm1 && op != sinh && op != cosh};
  }
  const Value a = node->operands.front();
  const Value b = node->operands.back();
  Facts facts = of_any(node->operands);
  if (op == add || op == sub || op == max) {
    facts.tiny &= (facts_[a].tiny || is_zero(a)) && (facts_[b].tiny || is_zero(b));
  }
  switch (op) {
    case cast:
      return is_float(a->dtype) ? facts : Facts{.huge = !is_bf16_};
    case log1p:
      return {.tiny = facts.tiny};
    case div:
      return {facts_[a].huge || facts_[b].tiny, facts_[a].tiny || facts_[b].huge};
    case min:
    case max:
      // A huge limit clips nothing.
      if (const auto limit = ir::known_uniform(b); limit && (to_double(*limit) > 0) == (op == min))
        facts.huge = facts_[a].huge;
      return facts;
    case select:
      facts.huge = std::ranges::any_of(std::array<size_t, 2>{1, 2}, [&](size_t i) {
        return facts_[node->operands[i]].huge && !provably_fits_half(node, i);
      });
      return facts;
    default:
      return facts;
  }
}

void HalfRange::add_scaled_sums(Value node) {
  constexpr double usual_sum = 0x1p14;  // One product of two full-sized bytes.
  const Value scales = ir::source_of(node->operands[1]);
  if (!scales->is<op::Constant>()) return;
  const ir::RangeAnswer answer =
      ir::test_range(scales, {.low = smallest_normal_half / usual_sum, .high = largest_half});
  facts_[node] = {.huge = answer.above, .tiny = answer.below};
}

void HalfRange::add(Value node, bool normalises) {
  if (!is_float(node->dtype) || is_half(node->dtype) || normalises || node->is<op::Input>()) return;
  Facts& facts = facts_[node];
  if (node->is<op::Constant>()) {
    const ir::RangeAnswer answer =
        is_bf16_ ? ir::test_range(node, {.high = largest_bf16}) : compare_with_half(node);
    facts = {.huge = answer.above, .tiny = answer.below};
  } else if (const auto* pointwise = node->as<op::Pointwise>()) {
    facts = of_pointwise(node, pointwise->scalar);
    facts.huge = facts.huge && !provably_fits_half(node);
  } else if (node->is<op::Attention>()) {
    facts = facts_[node->operands[2]];
  } else {
    facts = of_any(node->operands);
    if (!ir::is_guarded(node)) return;
    const double fill = std::abs(to_double(node->as<op::Reindex>()->fill));
    facts.huge |= std::isfinite(fill) && fill > (is_bf16_ ? largest_bf16 : largest_half);
  }
}

}  // namespace quench
