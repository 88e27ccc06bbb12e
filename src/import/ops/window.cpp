#include "import/ops/window.h"

#include <algorithm>

#include "base/error.h"

namespace quench::importer {

Shape Sliding::places(Graph& graph, const Shape& spatial, bool ceil_mode) const {
  Shape counts;
  for (int axis = 0; axis < rank(); ++axis) {
    const Expr end = pads_before[axis] + spatial[axis];
    Expr slack = pads_after[axis] - span(axis);
    // The last window may stick out, but it must start before the padding at the end.
    if (ceil_mode) slack = min(slack + strides[axis] - 1, -1);
    graph.require_at_least(end + slack, 0, "the padded input must be as large as the window");
    counts.push_back(floor_div(end + slack, strides[axis]) + 1);
  }
  return counts;
}

Sliding explicit_sliding(const OnnxNode& node, Shape kernel) {
  const int rank = static_cast<int>(kernel.size());
  const Shape pads = to_shape(node.integers("pads", 2 * rank, 0));
  Sliding window{{node.integers("strides", rank, 1), node.integers("dilations", rank, 1),
                  part_of(pads, 0, rank), part_of(pads, rank)},
                 std::move(kernel)};
  const auto is_valid = [](const Expr& size) {
    return size.range().max > 0 && size.range().min <= largest_size;
  };
  if (!std::ranges::all_of(window.kernel, is_valid) ||
      !std::ranges::all_of(window.strides, is_valid) ||
      !std::ranges::all_of(window.dilations, is_valid)) {
    fail("the kernel's sizes, the strides and the dilations must be positive 32-bit numbers");
  }
  return window;
}

std::string auto_pad_of(const OnnxNode& node) {
  return node.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
}

Sliding sliding_over(const OnnxNode& node, Shape kernel, const Shape& spatial) {
  if (kernel.size() != spatial.size()) {
    fail("the kernel has {} axes, but the input has {} spatial ones", kernel.size(),
         spatial.size());
  }
  Sliding window = explicit_sliding(node, std::move(kernel));
  const std::string mode = auto_pad_of(node);
  for (int axis = 0; mode != "NOTSET" && axis < window.rank(); ++axis) {
    const int64_t stride = window.strides[axis];
    const Expr reach = (ceil_div(spatial[axis], stride) - 1) * stride + window.span(axis);
    const Expr total = mode == "VALID" ? 0 : max(reach - spatial[axis], 0);
    window.pads_before[axis] = mode == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
    window.pads_after[axis] = total - window.pads_before[axis];
  }
  return window;
}

Shape kernel_of(Value weight) {
  if (weight->rank() < 3) {
    fail("the weight must have 3 or more axes, but its shape is {}", to_string(weight->shape));
  }
  return part_of(weight->shape, 2);
}

Value convolve(const OnnxNode& node, Value x, Value weight) {
  const Sliding window = sliding_over(node, kernel_of(weight), part_of(x->shape, 2));
  const int last = x->rank() - 1;
  return move_axis(
      conv(move_axis(x, 1, last), move_axis(weight, 1, last), window, node.integer("group", 1)),
      last, 1);
}

Value add_bias(const OnnxNode& node, int i, Value y) {
  if (!node.has_input(i)) return y;
  return add(y, along(with_shape(node.input(i), {y->shape[1]}, "the bias"), 1, y->rank()));
}

}  // namespace quench::importer
