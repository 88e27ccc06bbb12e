#include "base/error.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/operators.h"
#include "import/ops/interpolation.h"
#include "import/ops/window.h"

namespace quench::importer {
namespace {

/// Folds a coordinate into the axis, as between mirrors at its end pixels' centres or edges.
Value reflected(Value coordinate, Value size, bool at_centres) {
  const double low = at_centres ? 0 : -0.5;
  const Value width = at_centres ? maximum(sub(size, 1), 1) : size;
  const Value phase = apply(ScalarOp::rem, {abs(sub(coordinate, low)), mul(width, 2)});
  return add(minimum(phase, sub(mul(width, 2), phase)), low);
}

/// `normalised` runs from -1 to 1 across the axis.
Taps grid_taps(const OnnxNode& node, Value normalised, const Expr& extent) {
  const std::string mode =
      node.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const std::string padding = node.choice("padding_mode", {"zeros", "border", "reflection"});
  const bool aligned = node.flag("align_corners");
  const Value size = size_value(node.graph(), extent, normalised->dtype);
  Value at = aligned ? mul(mul(add(normalised, 1), 0.5), sub(size, 1))
                     : mul(sub(mul(add(normalised, 1), size), 1), 0.5);
  if (padding == "reflection") at = reflected(at, size, aligned);
  // No tap from further out reaches the axis, and positions then fit in 32 bits.
  at = clamp(at, -3, add(size, 2));

  Taps taps = {{cast(round(at), DType::i32), scalar(node.graph(), at->dtype, 1.0)}};
  if (mode.ends_with("linear")) taps = linear_taps_at(at);
  if (mode.ends_with("cubic")) {
    taps = cubic_taps(cast(floor(at), DType::i32), sub(at, floor(at)), -0.75);
    for (Tap& tap : taps) {
      if (padding == "reflection")
        tap.position = cast(reflected(cast(tap.position, at->dtype), size, aligned), DType::i32);
    }
  }
  return padding == "zeros" ? without_outside(taps, extent) : taps;
}

Value grid_sample(const OnnxNode& node) {
  const Value x = node.input(0, 3);
  const Shape extents = part_of(x->shape, 2);
  const int spatial = x->rank() - 2;
  const Shape places = part_of(node.input_of_rank(1, x->rank())->shape, 1, 1 + spatial);
  const Value grid =
      with_shape(as_float(node.input(1)), joined({{x->shape[0]}, places, {spatial}}), "the grid");
  std::vector<Taps> taps;
  for (int axis = 0; axis < spatial; ++axis) {
    taps.push_back(
        grid_taps(node, unsqueeze(pick(grid, spatial + 1, spatial - 1 - axis), 1), extents[axis]));
  }
  const Shape shape = joined({part_of(x->shape, 0, 2), places});
  const Index index =
      joined({part_of(variables_over(shape), 0, 2), variables_over(extents, x->rank())});
  return from_float(interpolate(x, shape, index, taps, extents), x->dtype);
}

Value affine_grid(const OnnxNode& node) {
  Graph& graph = node.graph();
  const Shape spatial = part_of(node.sizes(1), 2);
  const int rank = static_cast<int>(spatial.size());
  const Expr batch = node.input_of_rank(0, 3)->shape[0];
  const Value given = with_shape(node.input(0), {batch, rank, rank + 1}, "theta");
  const Value theta = split_axis(given, 1, joined({Shape(rank, 1), {rank}}));
  Value grid = pick(theta, rank + 2, rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Expr& size = spatial[axis];
    const Expr twice = Expr::variable(0, size) * 2;
    const bool aligned = node.flag("align_corners");
    const Expr width = aligned ? max(size - 1, 1) : size;
    const Value offsets = iota(graph, {size}, twice + (aligned ? 0 : 1) - width);
    const Value places = div(cast(offsets, theta->dtype), size_value(graph, width, theta->dtype));
    grid =
        add(grid, mul(pick(theta, rank + 2, rank - 1 - axis), along(places, 1 + axis, rank + 2)));
  }
  return grid;
}

/// Where a RoiAlign samples one axis, for samples laid out as [region, channel, row, column,
/// sample's row, sample's column].
struct RegionSamples {
  Taps taps;
  Expr most;     ///< In a bin of any region.
  Value count;   ///< In a bin of each region.
  Value exists;  ///< Whether a sample is among those.
};

RegionSamples region_samples(const OnnxNode& node, int axis, int64_t bins) {
  Graph& graph = node.graph();
  const Expr& extent = node.input(0)->shape[2 + axis];
  const Value regions = with_shape(node.input(1), {node.input(2)->size(), 4}, "the regions");
  const bool half_pixel =
      node.opset() >= 16 && node.choice("coordinate_transformation_mode",
                                        {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const auto edge = [&](int column) {
    return along(
        sub(mul(pick(regions, 1, column), node.real("spatial_scale", 1)), half_pixel ? 0.5 : 0), 0,
        6);
  };
  const Value start = edge(1 - axis);
  const Value length = sub(edge(3 - axis), start);
  const Value bin_length = div(half_pixel ? length : maximum(length, 1), bins);

  const int64_t ratio = node.integer("sampling_ratio", 0);
  const Value count = ratio > 0 ? size_value(graph, ratio, start->dtype)
                                : maximum(apply(ScalarOp::ceil, bin_length), 0);
  const Expr most = greatest_count(node, count, largest_size);
  const Value sample = along(count_up(graph, most, start->dtype), 4 + axis, 6);
  // Grouped as the operator's definition is, since the last bit can decide whether a sample counts.
  const Value bin = along(count_up(graph, bins, start->dtype), 2 + axis, 6);
  const Value at = add(add(start, mul(bin, bin_length)),
                       div(mul(add(sample, 0.5), bin_length), maximum(count, 1)));
  const Value is_near =
      both(less_equal(-1, at), less_equal(at, size_value(graph, extent, at->dtype)));
  Taps taps = linear_taps_at(clamp(at, 0, size_value(graph, extent - 1, at->dtype)));
  for (Tap& tap : taps) tap.counts = is_near;
  return {taps, most, count, less(sample, count)};
}

Value roi_align(const OnnxNode& node) {
  const Value x = node.input_of_rank(0, 4);
  const int64_t rows = node.integer("output_height", 1);
  const int64_t columns = node.integer("output_width", 1);
  if (rows < 1 || columns < 1) fail("the output's height and width must be positive");
  const RegionSamples down = region_samples(node, 0, rows);
  const RegionSamples across = region_samples(node, 1, columns);
  const Shape shape = {node.input(2)->size(), x->shape[1], rows, columns, down.most, across.most};
  const Shape extents = {x->shape[0], x->shape[2], x->shape[3]};
  const Index loaded = variables_over(extents, 6);
  const auto [images, is_valid] = checked_between(node.flow(), reshape(node.input(2), {shape[0]}),
                                                  0, x->shape[0] - 1, "batch index");
  const Taps image = {{along(images, 0, 6), scalar(node.graph(), x->dtype, 1.0)}};
  const bool averages = node.choice("mode", {"avg", "max"}) == "avg";
  const Value values = interpolate(
      x, shape, {loaded[0], Expr::variable(1, shape[1]), loaded[1], loaded[2]},
      {image, down.taps, across.taps}, extents, averages ? ScalarOp::add : ScalarOp::max);
  const Value existing = select(both(down.exists, across.exists), values, averages ? 0 : -infinity);
  const Value pooled = reduce(averages ? ReduceOp::sum : ReduceOp::max, existing, {4, 5}, true);
  const Value count = mul(down.count, across.count);
  const Value y = select(equal(count, 0), 0, averages ? div(pooled, count) : pooled);
  return zero_unless(is_valid, reshape(y, part_of(shape, 0, 4)));
}

/// The pixels of each bin of a MaxRoiPool on one axis, laid out as for RegionSamples, and whether
/// each is in its bin.
std::pair<Value, Value> bin_pixels(const OnnxNode& node, Value regions, int axis, int64_t bins) {
  Graph& graph = node.graph();
  const Expr& extent = node.input(0)->shape[2 + axis];
  const auto edge = [&](int column) {
    const Value scaled = along(mul(pick(regions, 1, column), node.real("spatial_scale", 1)), 0, 6);
    const Value rounded = floor(add(abs(scaled), 0.5));
    return select(less(scaled, 0), neg(rounded), rounded);
  };
  const Value start = edge(2 - axis);
  const Value bin_length = div(maximum(add(sub(edge(4 - axis), start), 1), 1), bins);
  const Value bin = along(count_up(graph, bins, start->dtype), 2 + axis, 6);
  const auto inside = [&](Value offset) {
    return cast(clamp(add(start, offset), 0, size_value(graph, extent, start->dtype)), DType::i64);
  };
  const Value first = inside(floor(mul(bin, bin_length)));
  const Value end = inside(apply(ScalarOp::ceil, mul(add(bin, 1), bin_length)));
  const Expr most = greatest_count(node, sub(end, first), extent);
  const Value pixels = add(first, along(count_up(graph, most), 4 + axis, 6));
  return {pixels, less(pixels, end)};
}

Value max_roi_pool(const OnnxNode& node) {
  const Value x = node.input_of_rank(0, 4);
  const Value regions = with_shape(node.input(1), {node.input(1, 2)->shape[0], 5}, "the regions");
  const Dims bins = node.integers("pooled_shape", 2, 0);
  if (bins[0] < 1 || bins[1] < 1) fail("the output's height and width must be positive");
  const auto [rows, row_exists] = bin_pixels(node, regions, 0, bins[0]);
  const auto [columns, column_exists] = bin_pixels(node, regions, 1, bins[1]);
  const Shape shape = {regions->shape[0], x->shape[1],    bins[0],
                       bins[1],           rows->shape[4], columns->shape[5]};
  const Shape extents = {x->shape[0], x->shape[2], x->shape[3]};
  const Index loaded = variables_over(extents, 6);
  const auto [images, is_valid] = checked_between(
      node.flow(), cast(pick(regions, 1, 0), DType::i64), 0, x->shape[0] - 1, "batch index");
  const Value pixels =
      gather(x, shape, {loaded[0], Expr::variable(1, shape[1]), loaded[1], loaded[2]},
             {along(images, 0, 6), rows, columns}, extents);
  const Value most = reduce(
      ReduceOp::max, select(both(row_exists, column_exists), pixels, -infinity), {4, 5}, false);
  return zero_unless(is_valid, select(equal(most, -infinity), 0, most));
}

/// The moved taps of every window: [batch, offset group, channel in it, taps.., places..].
Value deformed_windows(const OnnxNode& node, const Sliding& window, const Shape& places) {
  Graph& graph = node.graph();
  const Value x = node.input(0);
  const int rank = window.rank();
  const int64_t groups = node.integer("offset_group", 1);
  if (groups < 1) fail("offset_group must be positive, but it is {}", groups);
  const Value grouped = split_axis(x, 1, {groups, floor_div(x->shape[1], groups)});
  const Shape front = joined({{x->shape[0], groups, 1}, window.kernel});
  const Shape per_tap = joined({front, places});
  const Value offsets = reshape(widen(node.input(2)), joined({front, {rank}, places}));
  const Index at = variables_over(per_tap);
  const Shape extents = part_of(x->shape, 2);
  std::vector<Taps> taps;
  for (int axis = 0; axis < rank; ++axis) {
    const Expr plain = window.coordinate(axis, at[3 + rank + axis], at[3 + axis]);
    const Value moved =
        add(pick(offsets, 3 + rank, axis), tabulate(graph, per_tap, plain, offsets->dtype));
    taps.push_back(without_outside(
        linear_taps_at(clamp(moved, -2, size_value(graph, extents[axis], moved->dtype))),
        extents[axis]));
  }
  Shape shape = per_tap;
  shape[2] = grouped->shape[2];
  const Index index =
      joined({part_of(variables_over(shape), 0, 3), variables_over(extents, 3 + 2 * rank)});
  const Value values = cast(interpolate(grouped, shape, index, taps, extents), x->dtype);
  return node.has_input(4) ? mul(values, reshape(node.input(4), per_tap)) : values;
}

Value deform_conv(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value weight = node.input(1);
  const Sliding window = sliding_over(node, kernel_of(weight), part_of(x->shape, 2));
  const Shape places = window.places(node.graph(), part_of(x->shape, 2));
  const int64_t groups = node.integer("group", 1);
  if (groups < 1) fail("group must be positive, but it is {}", groups);
  const Expr depth = product(part_of(weight->shape, 1));
  const Value y = matmul(reshape(weight, {groups, floor_div(weight->shape[0], groups), depth}),
                         reshape(deformed_windows(node, window, places),
                                 {x->shape[0], groups, depth, product(places)}));
  return add_bias(node, 3, reshape(y, joined({{x->shape[0], weight->shape[0]}, places})));
}

}  // namespace

Operators sampling_operators() {
  return {
      {"AffineGrid", affine_grid, Types::widened}, {"DeformConv", deform_conv},
      {"GridSample", grid_sample, Types::widened}, {"MaxRoiPool", max_roi_pool, Types::widened},
      {"RoiAlign", roi_align, Types::widened},
  };
}

}  // namespace quench::importer
