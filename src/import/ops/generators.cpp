#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "import/narrow_types.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

Tensor constant_tensor(const OnnxNode& node) {
  if (node.has("value_float")) return Tensor::filled(DType::f32, {}, node.real("value_float"));
  if (node.has("value_int")) return Tensor::filled(DType::i64, {}, node.integer("value_int"));
  if (node.has("value_floats")) {
    const std::vector<float> values = node.reals("value_floats");
    return Tensor::of_floats({std::ssize(values)}, values);
  }
  if (node.has("value_ints")) {
    const Dims values = node.integers("value_ints");
    return Tensor::of_integers({std::ssize(values)}, values);
  }
  if (node.has("value_string") || node.has("value_strings")) fail("strings are not supported");
  return node.tensor(node.has("sparse_value") ? "sparse_value" : "value");
}

Item constant_node(const OnnxNode& node) {
  return constant_item(node.graph(), constant_tensor(node));
}

Item constant_of_shape(const OnnxNode& node) {
  const Shape shape = node.sizes(0);
  for (const Expr& size : shape)
    node.graph().require_at_least(size, 0, "a size may not be negative");
  if (!node.has("value")) return full(node.graph(), DType::f32, shape, 0.0);
  const Item value = constant_item(node.graph(), node.tensor("value"));
  return {broadcast_to(reshape(value.tensor, {}), shape), value.dtype};
}

Value shape_of(const OnnxNode& node) {
  const Value x = node.input(0);
  const auto place = [&](int64_t axis) {
    return static_cast<int>(std::clamp<int64_t>(axis < 0 ? axis + x->rank() : axis, 0, x->rank()));
  };
  const Shape part =
      part_of(x->shape, place(node.integer("start", 0)), place(node.integer("end", x->rank())));
  return sizes(node.graph(), part, {std::ssize(part)});
}

Value size_of(const OnnxNode& node) { return size_value(node.graph(), node.input(0)->size()); }

/// Where the step, or the distance to cover, is not a function of the sizes.
Value count_of_steps(Value span, Value delta) {
  if (is_float(span->dtype)) return cast(apply(ScalarOp::ceil, div(span, delta)), DType::i64);
  return div(add(span, select(less(delta, 0), add(delta, 1), sub(delta, 1))), delta);
}

Value range(const OnnxNode& node) {
  Graph& graph = node.graph();
  ControlFlow& flow = node.flow();
  const DType dtype = node.input(0)->dtype;
  const auto operand = [&](int i) {
    return cast(node.scalar_input(i), is_float(dtype) ? dtype : DType::i64);
  };
  const Value span = sub(operand(1), operand(0));
  const auto if_whole = [&](Value x) { return is_float(dtype) ? std::nullopt : flow.known(x); };
  const std::optional<Expr> start = if_whole(operand(0));
  const std::optional<Expr> length = if_whole(span);
  const std::optional<Expr> step = if_whole(operand(2));
  if (!start || !length || !step || !step->is_constant()) {
    const Value steps = count_of_steps(span, operand(2));
    const std::optional<Expr> known = flow.known(steps);
    const Expr count = known ? at_least(graph, *known, 0) : flow.measure(maximum(steps, 0));
    return cast(add(operand(0), mul(count_up(graph, count, span->dtype), operand(2))), dtype);
  }
  if (*step == 0) fail("the step may not be 0");
  const Expr steps = step->constant() > 0 ? ceil_div(*length, *step) : ceil_div(-*length, -*step);
  const Shape shape = {at_least(graph, steps, 0)};
  return cast(iota(graph, shape, *start + variables_over(shape)[0] * *step), dtype);
}

/// How far each element of a matrix is above the main diagonal.
Value diagonal_offsets(Graph& graph, const Shape& matrix) {
  const Index at = variables_over(matrix);
  return iota(graph, matrix, at[1] - at[0]);
}

Value eye_like(const OnnxNode& node) {
  const Value x = node.input_of_rank(0, 2);
  const Value on_diagonal = equal(diagonal_offsets(node.graph(), x->shape), node.integer("k", 0));
  return encode(on_diagonal, node.dtype("dtype", x->dtype));
}

Value trilu(const OnnxNode& node) {
  const Value x = node.input(0, 2);
  const Value offsets = diagonal_offsets(node.graph(), part_of(x->shape, x->rank() - 2));
  const Operand k = node.has_input(1) ? Operand(node.scalar_input(1)) : Operand(0);
  return select(node.flag("upper", true) ? less_equal(k, offsets) : less_equal(offsets, k), x, 0);
}

Value one_hot(const OnnxNode& node) {
  const Expr depth = node.size(1);
  node.graph().require_at_least(depth, 0, "the depth may not be negative");
  const Value indices = wrap_negative(cast(node.input(0), DType::i64), depth);
  const int rank = indices->rank() + 1;
  const int axis = node.axis(rank, -1);
  const Value values = reshape(node.input(2), {2});
  const Value is_hot =
      equal(unsqueeze(indices, axis), along(count_up(node.graph(), depth), axis, rank));
  return select(is_hot, pick(values, 0, 1), pick(values, 0, 0));
}

}  // namespace

Operators generator_operators() {
  return {
      {"Constant", constant_node},
      {"ConstantOfShape", constant_of_shape},
      {"EyeLike", eye_like},
      {"OneHot", one_hot},
      {"Range", range, Types::widened},
      {"Shape", shape_of},
      {"Size", size_of},
      {"Trilu", trilu},
  };
}

}  // namespace quench::importer
