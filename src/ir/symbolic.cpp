// Evaluates single elements of a graph as expressions.

#include <cmath>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/folding.h"

namespace quench::ir {
namespace {

/// The denominator is positive, and 1 for integers.
struct Ratio {
  Expr numerator;
  Expr denominator = 1;
};
using Result = std::optional<Ratio>;

/// The simplest fraction that rounds to this float32: 0.7f means 7 / 10.
Result simplest_ratio(double value) {
  constexpr int64_t largest_denominator = 4096;
  if (!(std::abs(value) < 1e15)) return std::nullopt;
  for (int64_t denominator = 1; denominator <= largest_denominator; ++denominator) {
    const double numerator = std::round(value * static_cast<double>(denominator));
    const double ratio = numerator / static_cast<double>(denominator);
    if (static_cast<float>(ratio) == static_cast<float>(value)) {
      return Ratio{static_cast<int64_t>(numerator), denominator};
    }
  }
  return std::nullopt;
}

Result from_scalar(Scalar value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return Ratio{*integer};
  return simplest_ratio(to_double(value));
}

/// An integer table that is linear in its index, such as a range or the offsets of a window.
Result linear_table(const Tensor& table, const Index& index) {
  constexpr int64_t largest_table = 1 << 20;
  if (is_float(table.dtype) || table.size() == 0 || table.size() > largest_table) {
    return std::nullopt;
  }
  const auto at = [&](int64_t position) { return Expr(to_integer(table.get(position))); };
  Expr element = at(0);
  int64_t block = 1;
  for (auto axis = std::ssize(index) - 1; axis >= 0; --axis) {
    if (table.dims[axis] == 1) continue;
    const Expr slope = at(block) - at(0);
    for (int64_t position = block; position < block * table.dims[axis]; ++position) {
      if (at(position) != at(position - block) + slope) return std::nullopt;
    }
    element = element + slope * index[axis];
    block *= table.dims[axis];
  }
  return Ratio{element};
}

Expr truncating_div(const Expr& a, const Expr& b) {
  return floor_div(max(a, 0), b) - floor_div(max(-a, 0), b);
}

Expr is_nonzero(const Expr& a) { return less_than(0, a) + less_than(a, 0); }

Result apply_cast(const Ratio& x, DType to) {
  if (to == DType::boolean) return Ratio{is_nonzero(x.numerator)};
  if (to == DType::f32 || to == DType::f64) return x;
  const Expr whole = truncating_div(x.numerator, x.denominator);
  // A dynamic size fits in 32 bits, though its range may not prove it; a fixed one must.
  const bool fits = whole.constant() == static_cast<int32_t>(whole.constant());
  if (to == DType::i64 || (to == DType::i32 && fits)) return Ratio{whole};
  return std::nullopt;
}

Result apply_unary(ScalarOp op, DType dtype, const Ratio& x) {
  switch (op) {
    case ScalarOp::cast:
      return apply_cast(x, dtype);
    case ScalarOp::neg:
      return Ratio{-x.numerator, x.denominator};
    case ScalarOp::abs:
      return Ratio{max(x.numerator, -x.numerator), x.denominator};
    case ScalarOp::floor:
      return Ratio{floor_div(x.numerator, x.denominator)};
    case ScalarOp::ceil:
      return Ratio{ceil_div(x.numerator, x.denominator)};
    case ScalarOp::bit_not:
      return Ratio{(dtype == DType::boolean ? 1 : -1) - x.numerator};
    default:
      return std::nullopt;
  }
}

Result apply_binary(ScalarOp op, DType dtype, const Ratio& x, const Ratio& y) {
  if (op == ScalarOp::mul) return Ratio{x.numerator * y.numerator, x.denominator * y.denominator};
  const Expr a = x.numerator * y.denominator;
  const Expr b = y.numerator * x.denominator;
  const Expr common = x.denominator * y.denominator;
  const bool logical = dtype == DType::boolean;
  switch (op) {
    case ScalarOp::add:
      return Ratio{a + b, common};
    case ScalarOp::sub:
      return Ratio{a - b, common};
    case ScalarOp::min:
      return Ratio{min(a, b), common};
    case ScalarOp::max:
      return Ratio{max(a, b), common};
    case ScalarOp::div:
      if (!provably_nonnegative(b)) return std::nullopt;
      return is_float(dtype) ? Ratio{a, b} : Ratio{truncating_div(a, b)};
    case ScalarOp::rem:
      if (!provably_nonnegative(b)) return std::nullopt;
      return Ratio{mod(max(a, 0), b) - mod(max(-a, 0), b), common};
    case ScalarOp::equal:
      return Ratio{1 - less_than(a, b) - less_than(b, a)};
    case ScalarOp::less:
      return Ratio{less_than(a, b)};
    case ScalarOp::less_equal:
      return Ratio{1 - less_than(b, a)};
    case ScalarOp::bit_and:
      return logical ? Result(Ratio{min(a, b)}) : std::nullopt;
    case ScalarOp::bit_or:
      return logical ? Result(Ratio{max(a, b)}) : std::nullopt;
    case ScalarOp::bit_xor:
      return logical ? Result(Ratio{max(a, b) - min(a, b)}) : std::nullopt;
    default:
      return std::nullopt;
  }
}

class Evaluation {
 public:
  explicit Evaluation(bool through_floats) : through_floats_(through_floats) {}

  Result element(Value node, const Index& index) {
    if (--budget_ < 0 || !has_exact_arithmetic(node->dtype)) return std::nullopt;
    if (const auto* known = node->as<op::Constant>()) return of_constant(node, *known, index);
    if (const auto* known = node->as<op::Sizes>()) {
      const Expr position = flatten(index, node->shape);
      if (!is_inside(position, node)) return std::nullopt;
      return Ratio{known->elements[position.constant()]};
    }
    if (const auto* iota = node->as<op::Iota>()) return Ratio{substitute(iota->element, index)};
    if (const auto* pointwise = node->as<op::Pointwise>()) {
      return of_pointwise(node, pointwise->scalar, index);
    }
    if (const auto* view = node->as<op::Reindex>()) return of_view(node, *view, index);
    if (const auto* concat = node->as<op::Concat>()) return of_concat(node, concat->axis, index);
    if (const auto* reduce = node->as<op::Reduce>()) return of_reduce(node, *reduce, index);
    return std::nullopt;
  }

 private:
  /// Narrow integers wrap and half floats round, which expressions do not.
  bool has_exact_arithmetic(DType dtype) const {
    if (dtype == DType::f32 || dtype == DType::f64) return through_floats_;
    return dtype == DType::i64 || dtype == DType::i32 || dtype == DType::boolean;
  }

  static bool is_inside(const Expr& position, Value node) {
    return position.is_constant() && position.constant() >= 0 &&
           position.constant() < node->size().constant();
  }

  static Result of_constant(Value node, const op::Constant& known, const Index& index) {
    const Expr position = flatten(index, node->shape);
    if (is_inside(position, node)) return from_scalar(known.tensor.get(position.constant()));
    return linear_table(known.tensor, index);
  }

  Result of_pointwise(Value node, ScalarOp op, const Index& index) {
    const auto operand = [&](int i) { return element(node->operands[i], index); };
    const Result a = operand(0);
    if (!a) return std::nullopt;
    if (operand_count(op) == 1) return apply_unary(op, node->dtype, *a);
    if (op == ScalarOp::select && a->numerator.is_constant()) {
      return operand(a->numerator == 0 ? 2 : 1);
    }
    const Result b = operand(1);
    if (!b) return std::nullopt;
    if (op != ScalarOp::select) return apply_binary(op, node->dtype, *a, *b);
    const Result c = operand(2);
    if (!c) return std::nullopt;
    return apply_binary(ScalarOp::add, node->dtype, {a->numerator * b->numerator, b->denominator},
                        {(1 - a->numerator) * c->numerator, c->denominator});
  }

  Result of_view(Value node, const op::Reindex& view, const Index& index) {
    bool decided = true;
    for (const Expr& condition : substitute(view.guard, index)) {
      if (provably_less(condition, 0)) return from_scalar(view.fill);
      decided = decided && provably_nonnegative(condition);
    }
    if (!decided) return std::nullopt;
    return element(node->operands[0], substitute(view.index, index));
  }

  Result of_concat(Value node, int axis, Index index) {
    for (const Value part : node->operands) {
      if (provably_less(index[axis], part->shape[axis])) return element(part, index);
      index[axis] = index[axis] - part->shape[axis];
      if (!provably_nonnegative(index[axis])) break;
    }
    return std::nullopt;
  }

  Result of_reduce(Value node, const op::Reduce& reduce, const Index& index) {
    const Value source = node->operands[0];
    const Shape reduced(source->shape.end() - reduce.axes, source->shape.end());
    const Expr count = product(reduced);
    if (!count.is_constant()) return std::nullopt;
    Result total;
    for (int64_t position = 0; position < count.constant(); ++position) {
      Index full = index;
      for (const Expr& coordinate : unflatten(position, reduced)) full.push_back(coordinate);
      const Result next = element(source, full);
      total =
          total && next ? apply_binary(combiner(reduce.combine), node->dtype, *total, *next) : next;
      if (!total) break;
    }
    return total;
  }

  bool through_floats_;
  int budget_ = 256;  // Nothing is memoised, and size arithmetic is short.
};

}  // namespace

std::optional<Expr> symbolic_element(Value value, const Index& index, bool through_floats) {
  try {
    const Result result = Evaluation(through_floats).element(value, index);
    if (!result) return std::nullopt;
    return exact_div(result->numerator, result->denominator);
  } catch (const Error&) {
    return std::nullopt;  // Arithmetic that overflows is left to run, and wrap, as written.
  }
}

}  // namespace quench::ir
