#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/operators.h"
#include "import/ops/indexing.h"
#include "import/ops/window.h"

namespace quench::importer {
namespace {

/// A pool's windows over one input.
class Pool {
 public:
  explicit Pool(const OnnxNode& node)
      : graph_(node.graph()),
        input_(node.input(0, 3)->shape),
        window_(sliding_over(node, to_shape(node.integers("kernel_shape")), part_of(input_, 2))),
        places_(window_.places(graph_, part_of(input_, 2),
                               node.flag("ceil_mode") && auto_pad_of(node) == "NOTSET")) {}

  /// [batch, channels, places.., taps..] of a tensor of the input's shape.
  Value windows(Value x, Scalar fill) const {
    const Shape shape = joined({part_of(input_, 0, 2), places_, window_.kernel});
    const Index at = variables_over(shape);
    Index index = part_of(at, 0, 2);
    Guard guard;
    for (int axis = 0; axis < window_.rank(); ++axis) {
      index.push_back(window_.coordinate(axis, at[2 + axis], at[input_.size() + axis]));
      add_bounds(guard, index.back(), input_[2 + axis]);
    }
    return reindex(x, shape, index, guard, fill);
  }

  std::vector<int> tap_axes() const {
    return axes_between(2 + window_.rank(), 2 + 2 * window_.rank());
  }

  Value reduced(ReduceOp op, Value x, bool keep_axes = false) const {
    return reduce(op, windows(x, identity_of(op, x->dtype)), tap_axes(), keep_axes);
  }

  /// How many taps of each window are inside the input, or inside the padded input.
  Value counts(bool with_pads, DType dtype) const {
    const Index at = variables_over(places_);
    Expr count = 1;
    for (int axis = 0; axis < window_.rank(); ++axis) {
      const Expr low = with_pads ? -window_.pads_before[axis] : 0;
      const Expr high = input_[2 + axis] + (with_pads ? window_.pads_after[axis] : 0);
      const auto taps_before = [&](const Expr& bound) {
        return ceil_div(bound - window_.coordinate(axis, at[axis], 0), window_.dilations[axis]);
      };
      count = count * (min(taps_before(high), window_.kernel[axis]) - max(taps_before(low), 0));
    }
    return tabulate(graph_, places_, count, dtype);
  }

 private:
  Graph& graph_;
  Shape input_;
  Sliding window_;
  Shape places_;
};

Value average_pool(const OnnxNode& node) {
  const Pool pool(node);
  const Value x = node.input(0);
  return div(pool.reduced(ReduceOp::sum, x), pool.counts(node.flag("count_include_pad"), x->dtype));
}

/// Each element's position in the whole tensor, with the spatial axes in either order.
Value flat_positions(Value x, bool column_major) {
  Shape shape = x->shape;
  Index index = variables_over(shape);
  if (column_major) {
    std::reverse(shape.begin() + 2, shape.end());
    std::reverse(index.begin() + 2, index.end());
  }
  return iota(*x->graph, x->shape, flatten(index, shape));
}

Outputs max_pool(const OnnxNode& node) {
  const Pool pool(node);
  const Value x = node.input(0);
  const Value y = pool.reduced(ReduceOp::max, x);
  if (!node.has_output(1)) return y;
  const Scalar nowhere = identity_of(ReduceOp::min, DType::i64);
  const Value taps = pool.windows(x, identity_of(ReduceOp::max, x->dtype));
  const Value is_greatest = either(equal(taps, pool.reduced(ReduceOp::max, x, true)), is_nan(taps));
  const Value candidates =
      select(is_greatest, pool.windows(flat_positions(x, false), nowhere), to_integer(nowhere));
  const Value first = reduce(ReduceOp::min, candidates, pool.tap_axes(), false);
  if (!node.flag("storage_order")) return {y, first};
  return {y, take(reshape(flat_positions(x, true), {x->size()}), 0, first)};
}

Value max_unpool(const OnnxNode& node) {
  const Value x = node.input(0, 3);
  const Sliding window =
      sliding_over(node, to_shape(node.integers("kernel_shape")), part_of(x->shape, 2));
  Shape shape = x->shape;
  for (int axis = 0; axis < window.rank(); ++axis) {
    shape[2 + axis] =
        window.coordinate(axis, shape[2 + axis] - 1, window.kernel[axis]) - window.pads_after[axis];
  }
  if (node.has_input(2)) shape = node.sizes(2);
  const Expr size = product(shape);
  const Positions places = checked_between(
      node.flow(), with_shape(node.input(1), x->shape, "the indices"), 0, size - 1, "index");
  return reshape(put(full(node.graph(), x->dtype, {size}, 0.0), places, x), shape);
}

double norm_order(const OnnxNode& node) {
  const int64_t p = node.integer("p", 2);
  if (p < 1) fail("p must be positive, but it is {}", p);
  return static_cast<double>(p);
}

Value lp_pool(const OnnxNode& node) {
  const double p = norm_order(node);
  return pow(Pool(node).reduced(ReduceOp::sum, pow(abs(node.input(0)), p)), 1 / p);
}

std::vector<int> spatial_axes(const OnnxNode& node) {
  return axes_between(2, node.input(0, 2)->rank());
}

Value global_average_pool(const OnnxNode& node) {
  return mean(node.input(0), spatial_axes(node), true);
}

Value global_max_pool(const OnnxNode& node) {
  return reduce(ReduceOp::max, node.input(0), spatial_axes(node), true);
}

Value global_lp_pool(const OnnxNode& node) {
  const double p = norm_order(node);
  return pow(sum(pow(abs(node.input(0)), p), spatial_axes(node), true), 1 / p);
}

}  // namespace

Operators pooling_operators() {
  return {
      {"AveragePool", average_pool, Types::widened},
      {"GlobalAveragePool", global_average_pool},
      {"GlobalLpPool", global_lp_pool, Types::widened},
      {"GlobalMaxPool", global_max_pool},
      {"LpPool", lp_pool, Types::widened},
      {"MaxPool", max_pool},
      {"MaxUnpool", max_unpool},
  };
}

}  // namespace quench::importer
