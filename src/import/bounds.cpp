#include "import/bounds.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/error.h"
#include "ir/query.h"
#include "shape/extremes.h"

namespace quench::importer {
namespace {

constexpr int64_t vast = Bounds::vast;
/// Index arithmetic is short. What lies further back is taken to be anything.
constexpr int deepest = 32;
/// Longer float constants are weights, which say nothing of an index.
constexpr int64_t most_floats = 4096;
/// Above the logarithm of any finite number.
constexpr int64_t greatest_logarithm = 710;

bool is_finite(const Bounds& x) { return x.low.range().min > -vast && x.high.range().max < vast; }

Bounds either_of(const Bounds& a, const Bounds& b) {
  return {min(a.low, b.low), max(a.high, b.high)};
}

Bounds around(Scalar value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return {std::clamp(*integer, -vast, vast), std::clamp(*integer, -vast, vast)};
  }
  const double real = to_double(value);
  return {std::clamp(to_integer(std::floor(real)), -vast, vast),
          std::clamp(to_integer(std::ceil(real)), -vast, vast)};
}

Bounds whole_type(DType dtype) {
  if (dtype == DType::boolean) return {0, 1};
  if (is_float(dtype)) return {};
  if (dtype == DType::u64) return {0, vast};
  return either_of(around(identity_of(ReduceOp::max, dtype)),
                   around(identity_of(ReduceOp::min, dtype)));
}

/// An upper bound that still holds once the value is rounded to that float type.
Expr above_rounding(const Expr& high, DType dtype) {
  const int64_t exact = dtype == DType::bf16 ? 1 << 8 : dtype == DType::f16 ? 1 << 11 : 1 << 24;
  const auto [least, most] = high.range();
  if (most <= exact) return least >= -exact ? high : Expr(std::max(most, -exact));
  return dtype == DType::f16 || most >= vast / 2 ? vast : 2 * most;
}

/// Of an exact result, once it is rounded or wrapped to the type.
Bounds in_type(const Bounds& exact, DType dtype) {
  if (is_float(dtype)) {
    return {-above_rounding(-exact.low, dtype), above_rounding(exact.high, dtype)};
  }
  const Bounds whole = whole_type(dtype);
  const bool fits = is_finite(exact) && exact.low.range().min >= whole.low.constant() &&
                    exact.high.range().max <= whole.high.constant();
  return fits ? exact : whole;
}

Bounds of_constant(const Tensor& tensor) {
  const int64_t count = tensor.size();
  if (count == 0 || tensor.dtype == DType::u64 || (is_float(tensor.dtype) && count > most_floats)) {
    return whole_type(tensor.dtype);
  }
  Range range = {vast, -vast};
  for (int64_t i = 0; i < count; ++i) {
    const auto [low, high] = around(tensor.get(i));
    range = {std::min(range.min, low.constant()), std::max(range.max, high.constant())};
  }
  return {range.min, range.max};
}

Bounds of_formula(const Expr& element) {
  const Range range = element.range();
  return {extreme_over_variables(element, false).value_or(range.min),
          extreme_over_variables(element, true).value_or(range.max)};
}

Bounds of_product(const Bounds& a, const Bounds& b) {
  if (provably_nonnegative(a.low) && provably_nonnegative(b.low)) {
    return {a.low * b.low, a.high * b.high};
  }
  const auto scaled = [&](const Expr& factor) {
    return either_of({a.low * factor, a.low * factor}, {a.high * factor, a.high * factor});
  };
  return either_of(scaled(b.low), scaled(b.high));
}

/// The exact result for finite operands. A unary operation has `b` equal to `a`.
Bounds of_arithmetic(ScalarOp op, DType dtype, const Bounds& a, const Bounds& b) {
  switch (op) {
    case ScalarOp::neg:
      return {-a.high, -a.low};
    case ScalarOp::abs:
      return {max(max(a.low, -a.high), 0), max(a.high, -a.low)};
    case ScalarOp::add:
      return {a.low + b.low, a.high + b.high};
    case ScalarOp::sub:
      return {a.low - b.high, a.high - b.low};
    case ScalarOp::mul:
      return of_product(a, b);
    case ScalarOp::div:
      if (!provably_less(0, b.low)) return {};
      if (!provably_nonnegative(a.low)) return either_of(a, {0, 0});
      return {floor_div(a.low, b.high),
              is_float(dtype) ? ceil_div(a.high, b.low) : floor_div(a.high, b.low)};
    case ScalarOp::log:
      return provably_less(0, a.low) ? Bounds{0, greatest_logarithm} : Bounds();
    default:
      return {};
  }
}

class BoundsFinder {
 public:
  Bounds find(Value node, int depth) {
    if (elsewhere_ != nullptr && !node->is<op::Pointwise>() && !found_.contains(node)) {
      return elsewhere_->find(node, depth);
    }
    if (const auto known = found_.find(node); known != found_.end()) return known->second;
    if (depth > deepest) return whole_type(node->dtype);
    Bounds bounds = whole_type(node->dtype);
    try {
      bounds = derive(node, depth + 1);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a bound that overflows is none.
    }
    return found_[node] = {kept_simple(bounds.low, false), kept_simple(bounds.high, true)};
  }

 private:
  static Expr kept_simple(const Expr& bound, bool is_upper) {
    constexpr int64_t most_atoms = 16;
    const auto [least, most] = bound.range();
    if (bound.complexity() <= most_atoms && least > -vast && most < vast) return bound;
    return std::clamp(is_upper ? most : least, -vast, vast);
  }

  Bounds derive(Value node, int depth) {
    const auto operand = [&](size_t i) { return find(node->operands[i], depth); };
    if (const auto* known = node->as<op::Constant>()) return of_constant(known->tensor());
    if (const auto* iota = node->as<op::Iota>()) return of_formula(iota->element);
    if (const auto* sizes = node->as<op::Sizes>(); sizes != nullptr && !sizes->elements.empty()) {
      Bounds all = {vast, -vast};
      for (const Expr& element : sizes->elements) all = either_of(all, {element, element});
      return in_type(all, node->dtype);
    }
    if (const auto* pointwise = node->as<op::Pointwise>()) {
      return of_pointwise(node, pointwise->scalar, depth);
    }
    if (ir::is_guarded(node)) return either_of(operand(0), around(node->as<op::Reindex>()->fill));
    if (node->is<op::Reindex>() || node->is<op::Gather>()) return operand(0);
    if (node->is<op::Sort>()) return {0, node->operands[0]->shape.back() - 1};
    if (node->is<op::Nms>()) {
      return {-1, product(std::span(node->operands[0]->shape).last(2)) - 1};
    }
    if (node->is<op::Concat>()) {
      Bounds all = operand(0);
      for (size_t i = 1; i < node->operands.size(); ++i) all = either_of(all, operand(i));
      return all;
    }
    if (is_float(node->dtype)) return {};
    if (const auto* scatter = node->as<op::Scatter>(); scatter != nullptr && !scatter->combine) {
      return either_of(operand(0), operand(1));
    }
    if (const auto* reduce = node->as<op::Reduce>()) {
      const Expr count = product(std::span(node->operands[0]->shape).last(reduce->axes));
      return of_combination(reduce->combine, node->dtype, operand(0), count);
    }
    if (const auto* scan = node->as<op::Scan>()) {
      return of_combination(scan->combine, node->dtype, operand(0), node->shape.back());
    }
    return whole_type(node->dtype);
  }

  /// Of up to `count` integers.
  static Bounds of_combination(ReduceOp op, DType dtype, const Bounds& each, const Expr& count) {
    if (op == ReduceOp::sum && is_finite(each)) {
      return in_type(of_product(each, {0, count}), dtype);
    }
    const bool picks_one = (op == ReduceOp::min || op == ReduceOp::max) && provably_less(0, count);
    return picks_one ? each : whole_type(dtype);
  }

  Bounds of_pointwise(Value node, ScalarOp op, int depth) {
    const DType dtype = node->dtype;
    if (dtype == DType::boolean) return whole_type(dtype);
    if (op == ScalarOp::select) {
      return either_of(of_side(node, true, depth), of_side(node, false, depth));
    }
    Bounds a = find(node->operands.front(), depth);
    const Bounds b = find(node->operands.back(), depth);
    switch (op) {
      case ScalarOp::cast:
        if (is_float(dtype) || !is_float(node->operands[0]->dtype)) return in_type(a, dtype);
        a = either_of(a, {0, 0});  // What NaN becomes.
        return dtype == DType::i64 ? a : in_type(a, dtype);
      case ScalarOp::floor:
      case ScalarOp::ceil:
      case ScalarOp::round:
        return a;
      case ScalarOp::min:
        return {min(a.low, b.low), min(a.high, b.high)};
      case ScalarOp::max:
        return {max(a.low, b.low), max(a.high, b.high)};
      case ScalarOp::rem: {
        if (is_float(dtype) || !is_finite(b) || !provably_less(0, b.low)) return whole_type(dtype);
        return {provably_nonnegative(a.low) ? 0 : 1 - b.high, b.high - 1};
      }
      default:
        return in_type(is_finite(a) && is_finite(b) ? of_arithmetic(op, dtype, a, b) : Bounds(),
                       dtype);
    }
  }

  /// One side of a select, where it is chosen. A comparison of integers narrows them there.
  Bounds of_side(Value select, bool chosen, int depth) {
    const Value condition = select->operands[0];
    const Value side = select->operands[chosen ? 1 : 2];
    const bool is_strict = ir::is_op(condition, ScalarOp::less);
    const bool compares = is_strict || ir::is_op(condition, ScalarOp::less_equal);
    if (elsewhere_ != nullptr || !compares || !is_integer(condition->operands[0]->dtype)) {
      return find(side, depth);
    }
    const Value lesser = condition->operands[chosen ? 0 : 1];
    const Value greater = condition->operands[chosen ? 1 : 0];
    const Bounds a = find(lesser, depth);
    const Bounds b = find(greater, depth);
    const int64_t gap = is_strict == chosen ? 1 : 0;
    BoundsFinder narrowed;
    narrowed.elsewhere_ = this;
    narrowed.found_[lesser] = {a.low, is_finite(b) ? min(a.high, b.high - gap) : a.high};
    narrowed.found_[greater] = {is_finite(a) ? max(b.low, a.low + gap) : b.low, b.high};
    return narrowed.find(side, depth);
  }

  std::unordered_map<Value, Bounds> found_;
  /// If set, `found_` holds only at some positions, and this knows of the elements at any other.
  BoundsFinder* elsewhere_ = nullptr;
};

}  // namespace

Bounds bounds_of(Value value) { return BoundsFinder().find(value, 0); }

}  // namespace quench::importer
