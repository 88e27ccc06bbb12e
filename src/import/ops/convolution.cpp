#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"
#include "import/ops/window.h"

namespace quench::importer {
namespace {

Value conv_node(const OnnxNode& node) {
  return add_bias(node, 2, convolve(node, node.input(0), node.input(1)));
}

/// The pads crop the full result to the size that the attributes ask for.
Sliding transposed_sliding(const OnnxNode& node, const Shape& kernel, const Shape& spatial) {
  Sliding window = sliding_over(node, kernel, spatial);
  const int rank = window.rank();
  const Dims extra = node.integers("output_padding", rank, 0);
  const std::string mode = auto_pad_of(node);
  Shape wanted = to_shape(node.integers("output_shape"));
  if (std::ssize(wanted) == rank + 2) wanted = part_of(wanted, 2);
  if (!wanted.empty() && std::ssize(wanted) != rank) fail("output_shape must have {} sizes", rank);
  for (int axis = 0; axis < rank; ++axis) {
    window.pads_after[axis] = window.pads_after[axis] - extra[axis];
    if (wanted.empty() && !mode.starts_with("SAME")) continue;
    const Expr size = wanted.empty() ? spatial[axis] * window.strides[axis] : wanted[axis];
    const Expr excess = (spatial[axis] - 1) * window.strides[axis] + window.span(axis) - size;
    const Expr total = max(excess + extra[axis], 0);
    window.pads_before[axis] = mode == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
    window.pads_after[axis] = excess - window.pads_before[axis];
  }
  return window;
}

Value conv_transpose_node(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value weight = node.input(1);
  const Sliding window = transposed_sliding(node, kernel_of(weight), part_of(x->shape, 2));
  const int last = x->rank() - 1;
  const Value y = conv_transpose(move_axis(x, 1, last), move_axis(weight, 1, last), window,
                                 node.integer("group", 1));
  return add_bias(node, 2, move_axis(y, last, 1));
}

/// Each pixel sums, over the taps, the block (if there is one) that puts that tap on it.
Value col_to_image(const OnnxNode& node) {
  const Shape image = node.sizes(1);
  const Sliding window = sliding_over(node, node.sizes(2), image);
  const int rank = window.rank();
  const Shape& kernel = window.kernel;
  for (const Expr& size : kernel)
    node.graph().require_at_least(size, 1, "a block may not be empty");
  const Shape places = window.places(node.graph(), image);
  const Value columns = node.input_of_rank(0, 3);
  const Shape front = {columns->shape[0], floor_div(columns->shape[1], product(kernel))};
  const Value blocks = split_axis(split_axis(columns, 2, places), 1, joined({{front[1]}, kernel}));

  const Shape shape = joined({front, image, kernel});
  const Index at = variables_over(shape);
  Index index = joined({part_of(at, 0, 2), part_of(at, 2 + rank)});
  Guard guard;
  for (int axis = 0; axis < rank; ++axis) {
    const Expr travel = at[2 + axis] - window.coordinate(axis, 0, at[2 + rank + axis]);
    index.push_back(floor_div(travel, window.strides[axis]));
    add_bounds(guard, index.back(), places[axis]);
    add_condition(guard, -mod(travel, window.strides[axis]));
  }
  return sum(reindex(blocks, shape, index, guard), axes_between(2 + rank, 2 + 2 * rank), false);
}

/// A depthwise convolution of a stream, which comes in pieces.
Outputs causal_conv_with_state(const OnnxNode& node) {
  const Value x = node.input_of_rank(0, 3);
  const Value weight = node.input_of_rank(1, 3);
  const Sliding window{{{1}, {node.integer("dilation", 1)}, {0}, {0}}, kernel_of(weight)};
  const Expr history = (window.kernel[0] - 1) * window.dilations[0];
  node.graph().require_at_least(history, 0, "the dilation must be positive");
  const Value stream =
      node.has_input(3)
          ? concat({with_shape(node.input(3), {x->shape[0], x->shape[1], history}, "the state"), x},
                   2)
          : pad(x, {0, 0, history}, {0, 0, 0});
  const Value state = slice(stream, 2, x->shape[2], history);
  if (x->shape[2] == 0) return {x, state};
  if (!weight->shape[0].is_constant()) fail("the weight's number of channels must be fixed");
  const Value sums =
      conv(move_axis(stream, 1, 2), move_axis(weight, 1, 2), window, weight->shape[0].constant());
  const Value y = widen(add_bias(node, 2, move_axis(sums, 2, 1)));
  const bool is_linear = node.choice("activation", {"none", "silu", "swish"}) == "none";
  return {cast(is_linear ? y : mul(y, sigmoid(y)), x->dtype), state};
}

}  // namespace

Operators convolution_operators() {
  return {
      {"CausalConvWithState", causal_conv_with_state},
      {"Col2Im", col_to_image, Types::widened},
      {"Conv", conv_node},
      {"ConvTranspose", conv_transpose_node},
  };
}

}  // namespace quench::importer
