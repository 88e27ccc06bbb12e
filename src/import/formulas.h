#pragma once

#include <limits>
#include <vector>

#include "ir/builder.h"

/// The vocabulary of the operators' functions: ir/builder.h, and what several of them add to it.
namespace quench::importer {

using namespace ir;

constexpr double infinity = std::numeric_limits<double>::infinity();

// Pointwise

inline Value neg(Value x) { return apply(ScalarOp::neg, x); }
inline Value abs(Value x) { return apply(ScalarOp::abs, x); }
inline Value sqrt(Value x) { return apply(ScalarOp::sqrt, x); }
inline Value exp(Value x) { return apply(ScalarOp::exp, x); }
inline Value expm1(Value x) { return apply(ScalarOp::expm1, x); }
inline Value log(Value x) { return apply(ScalarOp::log, x); }
inline Value log1p(Value x) { return apply(ScalarOp::log1p, x); }
inline Value sin(Value x) { return apply(ScalarOp::sin, x); }
inline Value cos(Value x) { return apply(ScalarOp::cos, x); }
inline Value tanh(Value x) { return apply(ScalarOp::tanh, x); }
inline Value sigmoid(Value x) { return apply(ScalarOp::sigmoid, x); }
inline Value floor(Value x) { return apply(ScalarOp::floor, x); }
inline Value round(Value x) { return apply(ScalarOp::round, x); }
inline Value pow(Operand x, Operand power) { return apply(ScalarOp::pow, {x, power}); }
inline Value square(Value x) { return mul(x, x); }
inline Value clamp(Value x, Operand low, Operand high) { return minimum(maximum(x, low), high); }
// Logical on bool, and bitwise on integers.
inline Value inverted(Value x) { return apply(ScalarOp::bit_not, x); }
inline Value both(Operand a, Operand b) { return apply(ScalarOp::bit_and, {a, b}); }
inline Value either(Operand a, Operand b) { return apply(ScalarOp::bit_or, {a, b}); }
inline Value is_nan(Value x) { return inverted(equal(x, x)); }
/// True of -0 too.
inline Value has_sign_bit(Value x) { return either(less(x, 0), less(div(1, x), 0)); }
/// Half types become f32.
inline Value widen(Value x) { return is_half(x->dtype) ? cast(x, DType::f32) : x; }
/// Integers become floats that hold them well enough.
Value as_float(Value x);
/// Rounds to nearest, and saturates, if the type is an integer one.
Value from_float(Value x, DType dtype);
Value softplus(Value x);

// Sizes and positions

/// A tensor without axes.
Value size_value(Graph& graph, const Expr& size, DType dtype = DType::i64);
/// `element` is over variables_over(shape). The result is a scalar if it uses none of them.
Value tabulate(Graph& graph, const Shape& shape, const Expr& element, DType dtype = DType::i64);
/// 0, 1, ... count - 1.
Value count_up(Graph& graph, const Expr& count, DType dtype = DType::i64);
/// Negative positions count from the end of an axis of that size.
Value wrap_negative(Value positions, const Expr& size);
/// max(size, low) and min(size, high). Where the bound seldom binds, it is assumed not to.
Expr at_least(Graph& graph, const Expr& size, const Expr& low);
Expr at_most(Graph& graph, const Expr& size, const Expr& high);
/// Items first to last - 1; to the end by default.
Shape part_of(const Shape& list, int first, int last = std::numeric_limits<int>::max());
Shape joined(std::initializer_list<Shape> lists);
std::vector<int> axes_between(int first, int last);

// Views

/// Requires that `x`, which `what` names, has the shape, and spells its sizes so.
Value with_shape(Value x, const Shape& shape, std::string_view what);
/// A vector as a tensor of that rank, to be broadcast along all other axes.
Value along(Value vector, int axis, int rank);
/// Element `position` of an axis, without the axis.
Value pick(Value x, int axis, const Expr& position);
Value flip(Value x, int axis);
/// Joins along a new axis.
Value stack(const std::vector<Value>& parts, int axis);
/// Consecutive parts of an axis.
std::vector<Value> split(Value x, int axis, const Shape& sizes);
/// Replaces an axis by several, whose sizes multiply to its size.
Value split_axis(Value x, int axis, const Shape& sizes);
/// Replaces the axes first to last - 1 by one.
Value merge_axes(Value x, int first, int last);

// Gathers, as NumPy's, but positions are clamped to the axis

Value take(Value x, int axis, Value positions);
Value take_along(Value x, int axis, Value positions);
Value look_up(const std::vector<float>& table, Value codes);

// Reductions

inline Value sum(Value x, const std::vector<int>& axes, bool keep_axes) {
  return reduce(ReduceOp::sum, x, axes, keep_axes);
}
/// The first or last position of the least or greatest element. Keeps the axis.
Value position_of(ReduceOp extreme, Value x, int axis, bool last = false);
Value log_softmax(Value x, int axis);

}  // namespace quench::importer
