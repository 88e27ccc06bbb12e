#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

/// Building graphs. These functions check shapes (throwing Error, to which the importer adds the
/// node), broadcast as NumPy does, compose views, and fold small constants and size arithmetic.
/// Axes are never negative here.
namespace quench::ir {

// Leaves

Value constant(Graph& graph, Tensor tensor);
Value scalar(Graph& graph, DType dtype, Scalar value);
Value full(Graph& graph, DType dtype, const Shape& shape, Scalar value);
/// An i64 tensor of shape `dims` with these elements.
Value sizes(Graph& graph, std::vector<Expr> elements, const Dims& dims);
/// `element` is over variables_over(shape).
Value iota(Graph& graph, const Shape& shape, const Expr& element);

// What is known while building

/// The elements of a small tensor that is size arithmetic, in row-major order.
std::optional<std::vector<Expr>> known_sizes(Value value);
/// Evaluates a value that depends on no input and no symbol, with the reference evaluator.
std::optional<Tensor> known_tensor(Value value);
/// The one value that every element has, if the node is a constant or a view of one.
std::optional<Scalar> known_uniform(Value value);

/// Whether the elements may change along each axis, rather than being broadcast.
std::vector<bool> varying_axes(Value value);

// Pointwise

/// An operand: a value, or a number that takes the type of the other operands.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(Value value) : value(value) {}
  Operand(double number) : number(number) {}
  Operand(int64_t number) : number(number) {}
  Operand(int number) : number(int64_t{number}) {}
  // NOLINTEND(google-explicit-constructor)
  Value value = nullptr;
  Scalar number;
};

/// Operands other than a condition must agree in type.
/// They are taken by value, or argument-dependent lookup would prefer std::apply.
Value apply(ScalarOp op, std::vector<Operand> operands);
Value cast(Value x, DType dtype);
inline Value apply(ScalarOp op, Value x) { return apply(op, std::vector<Operand>{x}); }
inline Value add(Operand a, Operand b) { return apply(ScalarOp::add, {a, b}); }
inline Value sub(Operand a, Operand b) { return apply(ScalarOp::sub, {a, b}); }
inline Value mul(Operand a, Operand b) { return apply(ScalarOp::mul, {a, b}); }
inline Value div(Operand a, Operand b) { return apply(ScalarOp::div, {a, b}); }
inline Value minimum(Operand a, Operand b) { return apply(ScalarOp::min, {a, b}); }
inline Value maximum(Operand a, Operand b) { return apply(ScalarOp::max, {a, b}); }
inline Value equal(Operand a, Operand b) { return apply(ScalarOp::equal, {a, b}); }
inline Value less(Operand a, Operand b) { return apply(ScalarOp::less, {a, b}); }
inline Value less_equal(Operand a, Operand b) { return apply(ScalarOp::less_equal, {a, b}); }
inline Value select(Value condition, Operand a, Operand b) {
  return apply(ScalarOp::select, {condition, a, b});
}

// Views

/// `index` and `guard` are over variables_over(shape); the index must be inside `x` where the
/// guard holds.
Value reindex(Value x, const Shape& shape, Index index, const Guard& guard = {}, Scalar fill = 0.0);
Value reshape(Value x, const Shape& shape);
/// Axis i of the result is axis order[i] of x.
Value transpose(Value x, const std::vector<int>& order);
Value move_axis(Value x, int from, int to);
Value unsqueeze(Value x, int axis);
/// Elements start, start + step, ... of one axis, `count` of them.
Value slice(Value x, int axis, const Expr& start, const Expr& count, int64_t step = 1);
/// Negative amounts crop.
Value pad(Value x, const Shape& before, const Shape& after, Scalar fill = 0.0);
/// The first element along each axis that is not kept.
Value narrow(Value x, const std::vector<bool>& kept_axes);
Shape broadcast_shapes(Graph& graph, const Shape& a, const Shape& b);
Value broadcast_to(Value x, const Shape& shape);

// The rest

Value concat(const std::vector<Value>& parts, int axis);
/// `index` is over variables_over(shape) followed by variables_over(extents, shape.size()).
/// The positions are broadcast to `shape`. See op::Gather and op::Scatter.
Value gather(Value data, const Shape& shape, Index index, const std::vector<Value>& positions,
             const Shape& extents);
Value scatter(Value data, Value updates, Index index, const std::vector<Value>& positions,
              const Shape& extents, std::optional<ReduceOp> combine);
Value reduce(ReduceOp op, Value x, std::vector<int> axes, bool keep_axes);
Value mean(Value x, const std::vector<int>& axes, bool keep_axes);
Value softmax(Value x, int axis);
Value scan(ReduceOp op, Value x, int axis);
Value argsort(Value x, int axis, bool descending);
/// Its first `count` positions. The axis must have that many.
Value argsort(Value x, int axis, bool descending, const Expr& count);
/// The first `count` that are kept. The boxes are broadcast. See op::Nms.
Value nms(Value scores, Value boxes, const op::Nms& rule, int64_t count);

/// NumPy's matmul, for any numeric type.
Value matmul(Value a, Value b);
/// a[batch.., m, k] times b[batch.., n, k], summed over k. The batch axes broadcast.
Value matmul_transposed(Value a, Value b);

struct Window {
  Dims strides;
  Dims dilations;
  Shape pads_before;
  Shape pads_after;
};
/// Channels-last, as op::Conv, for any numeric type.
Value conv(Value x, Value w, const Window& window, int64_t groups);
/// Channels-last, with w[c, window.., o / groups]. The pads crop the full result; a negative one
/// extends it with zeros.
Value conv_transpose(Value x, Value w, const Window& window, int64_t groups);
/// A convolution whose result's shape is given, and the same as a view, a product and a sum.
Value conv(Value x, Value w, const op::Conv& conv, const Shape& shape);
Value conv_as_reduction(Value x, Value w, const op::Conv& conv, const Shape& shape);
Value attention(Value q, Value k, Value v, Value scale, Value bias, op::Attention attention = {});

/// The same operation on other operands, of the same shapes and types as before.
Value rebuild(Value node, const std::vector<Value>& operands);

}  // namespace quench::ir
