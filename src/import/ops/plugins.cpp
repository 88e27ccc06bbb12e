// TensorRT's standard plugins, other than those of detection.cpp.

#include "base/error.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/operators.h"
#include "import/ops/activations.h"
#include "import/ops/interpolation.h"
#include "onnx/custom_operators.h"

namespace quench::importer {
namespace {

/// A plugin's weights may be a list of floats or a tensor.
Value weights_attribute(const OnnxNode& node, std::string_view name) {
  const std::vector<float> list = node.reals(name);
  const Value weights = constant(
      node.graph(), list.empty() ? node.tensor(name) : Tensor::of_floats({std::ssize(list)}, list));
  return reshape(weights, {weights->size()});
}

Value instance_normalization_plugin(const OnnxNode& node) {
  const Items inputs = {node.input(0), weights_attribute(node, "scales"),
                        weights_attribute(node, "bias")};
  const Value y =
      node.call("InstanceNormalization", inputs, {{"epsilon", node.real("epsilon", 0)}})[0].tensor;
  return node.flag("relu") ? leaky_relu(y, node.real("alpha", 0)) : y;
}

Outputs group_normalization_plugin(const OnnxNode& node) {
  const auto per_channel = [&](int i) {
    return reshape(node.input(i), {node.input(0, 2)->shape[1]});
  };
  return node.call(
      "GroupNormalization", {node.input(0), per_channel(1), per_channel(2)},
      {{"num_groups", node.integer("num_groups", 1)}, {"epsilon", node.real("eps", 1e-5)}});
}

Outputs modulated_deform_conv(const OnnxNode& node) {
  const Dims pads = node.integers("padding", 2, 0);
  return node.call("DeformConv",
                   {node.item(0), node.item(3), node.item(1), node.optional_item(4), node.item(2)},
                   {{"strides", node.integers("stride", 2, 1)},
                    {"pads", Dims{pads[0], pads[1], pads[0], pads[1]}},
                    {"dilations", node.integers("dilation", 2, 1)},
                    {"group", node.integer("group", 1)},
                    {"offset_group", node.integer("deformable_group", 1)}});
}

Value pillar_scatter(const OnnxNode& node) {
  Graph& graph = node.graph();
  const Value features = node.input_of_rank(0, 3);
  const Expr& batch = features->shape[0];
  const Expr& pillars = features->shape[1];
  const Dims grid = node.integers("dense_shape", 2, 0);
  for (const int64_t size : grid) {
    if (size < 1 || size > INT32_MAX) fail("dense_shape must be two positive sizes");
  }
  const Value coordinates =
      with_shape(cast(node.input(1), DType::i64), {batch, pillars, 4}, "the coordinates");
  const Value is_used =
      less(count_up(graph, pillars), reshape(cast(node.input(2), DType::i64), {batch, 1}));
  Value counts = is_used;
  Value cell = size_value(graph, 0);
  for (int axis = 0; axis < 2; ++axis) {
    const auto [place, is_valid] =
        checked_between(node.flow(), select(is_used, pick(coordinates, 2, 2 + axis), 0), 0,
                        grid[axis] - 1, "coordinate");
    if (is_valid != nullptr) counts = both(counts, is_valid);
    cell = add(mul(cell, grid[axis]), place);
  }
  // The pillars that do not count go to a spare cell.
  const int64_t cells = grid[0] * grid[1];
  const Index at = variables_over(features->shape);
  const Value canvas =
      scatter(full(graph, features->dtype, {batch, cells + 1, features->shape[2]}, 0.0), features,
              {at[0], Expr::variable(3, cells + 1), at[2]},
              {unsqueeze(select(counts, cell, cells), 2)}, {cells + 1}, std::nullopt);
  return move_axis(split_axis(slice(canvas, 1, 0, cells), 1, to_shape(grid)), 3, 1);
}

/// One of several feature maps that lie end to end along an axis. All three are i32.
struct Level {
  Value start;
  Value height;
  Value width;
};

/// Bilinear taps along that axis. Those outside the level's map do not count.
Taps level_taps(const Level& level, Value y, Value x) {
  const auto taps_within = [](Value at, Value size) {
    Taps taps = linear_taps_at(clamp(at, -2, cast(size, at->dtype)));
    for (Tap& tap : taps) tap.counts = both(less_equal(0, tap.position), less(tap.position, size));
    return taps;
  };
  Taps taps;
  for (const Tap& row : taps_within(y, level.height)) {
    for (const Tap& column : taps_within(x, level.width)) {
      taps.push_back({add(level.start, add(mul(row.position, level.width), column.position)),
                      mul(row.weight, column.weight), both(row.counts, column.counts)});
    }
  }
  return taps;
}

/// Samples are laid out as [batch, query, head, depth, level, point].
Value deformable_attention(const OnnxNode& node) {
  const Value values = node.input_of_rank(0, 4);
  const Expr& cells = values->shape[1];
  const Shape& given = node.input_of_rank(3, 6)->shape;
  const Expr& levels = given[3];
  const Shape points = {values->shape[0], given[1], values->shape[2], levels, given[4]};
  const Value places =
      unsqueeze(with_shape(node.input(3), joined({points, {2}}), "the sampling locations"), 3);
  const Value weights = unsqueeze(with_shape(node.input(4), points, "the weights"), 3);

  const Value sizes =
      cast(with_shape(node.input(1), {levels, 2}, "the levels' shapes"), DType::i64);
  const Value starts = cast(with_shape(node.input(2), {levels}, "the levels' starts"), DType::i64);
  // A level that starts too early is reported by its start, and any other by its end.
  const Value ends = add(starts, mul(pick(sizes, 1, 0), pick(sizes, 1, 1)));
  const Value is_valid =
      checked_between(node.flow(), select(less(starts, 0), starts, ends), 0, cells, "level's bound")
          .is_valid;
  const auto per_level = [](Value x) { return along(cast(x, DType::i32), 4, 6); };
  const Level level = {per_level(starts), per_level(pick(sizes, 1, 0)),
                       per_level(pick(sizes, 1, 1))};
  const auto pixel = [&](int axis, Value size) {
    return sub(mul(pick(places, 6, axis), cast(size, places->dtype)), 0.5);
  };

  Shape shape = weights->shape;
  shape[3] = values->shape[3];
  const Index at = variables_over(shape);
  const Value samples =
      interpolate(values, shape, {at[0], Expr::variable(6, cells), at[2], at[3]},
                  {level_taps(level, pixel(1, level.height), pixel(0, level.width))}, {cells});
  return sum(zero_unless(is_valid, mul(samples, weights), 4), {4, 5}, false);
}

/// The attributes of a PyramidROIAlign, most of which `legacy` overrides.
struct Pyramid {
  explicit Pyramid(const OnnxNode& node)
      : is_legacy(node.flag("legacy")),
        image(node.integers("image_size", 2, 1024)),
        bins(node.integer("pooled_size", 7)),
        samples(is_legacy ? 1 : node.integer("sampling_ratio", 0)),
        transform(is_legacy ? -1 : node.integer("roi_coords_transform", 2)),
        is_absolute(!is_legacy && node.flag("roi_coords_absolute", true)),
        has_y_first(is_legacy || node.flag("roi_coords_swap")),
        adds_pixel(!is_legacy && node.flag("roi_coords_plusone")) {
    if (bins < 1 || image[0] < 1 || image[1] < 1)
      fail("pooled_size and image_size must be positive");
    if (transform < -1 || transform > 2) fail("there is no roi_coords_transform {}", transform);
    const auto scale = static_cast<double>(node.integer("fpn_scale", 224));
    const double pixels = static_cast<double>(image[0]) * static_cast<double>(image[1]);
    finest_area = is_legacy ? 224.0 * 224 / (1024 * 1024) / 8 : scale * scale / pixels / 4;
  }

  bool is_legacy;
  Dims image;
  int64_t bins;
  int64_t samples;    ///< In a bin, along each axis; 0 for about one in each cell.
  int64_t transform;  ///< -1 aligns corners; 1 centres the samples; 2 centres the pixels too.
  bool is_absolute;
  bool has_y_first;
  bool adds_pixel;
  double finest_area = 0;  ///< The greatest share of the image that reads the finest map.
};

/// Along one axis, as shares of the image, in the layout of pyramid_roi_align.
struct Span {
  Value low;
  Value high;
};

Span region_span(const Pyramid& pyramid, Value regions, int axis) {
  const int column = pyramid.has_y_first ? axis : 1 - axis;
  const auto edge = [&](int i) {
    const Value at =
        reshape(pick(regions, 2, i), joined({part_of(regions->shape, 0, 2), Shape(5, 1)}));
    return clamp(pyramid.is_absolute ? div(at, pyramid.image[axis]) : at, 0, 1);
  };
  return {minimum(edge(column), edge(column + 2)), maximum(edge(column), edge(column + 2))};
}

struct BinSamples {
  Value at;      ///< In the level's map.
  Value count;   ///< In a bin of each region.
  Value exists;  ///< Whether a sample is among those.
};

BinSamples bin_samples(const OnnxNode& node, const Pyramid& pyramid, const Span& span, Value cells,
                       int axis) {
  Graph& graph = node.graph();
  const DType dtype = span.low->dtype;
  const bool aligns_corners = pyramid.transform < 0;
  const Value last = sub(cast(cells, dtype), 1);
  const auto in_map = [&](Value share) {
    return sub(mul(share, aligns_corners ? last : add(last, 1)), pyramid.transform == 2 ? 0.5 : 0);
  };
  const Value length = sub(in_map(span.high), in_map(span.low));
  const Value step = div(length, pyramid.bins - (aligns_corners ? 1 : 0));
  const Value count = pyramid.samples > 0
                          ? size_value(graph, pyramid.samples, dtype)
                          : maximum(apply(ScalarOp::ceil, div(length, pyramid.bins)), 1);
  const Value sample =
      along(count_up(graph, greatest_count(node, count, largest_size), dtype), 5 + axis, 7);
  const Value bin = along(count_up(graph, pyramid.bins, dtype), 3 + axis, 7);
  const Value at = add(add(in_map(span.low), mul(step, bin)),
                       div(mul(step, add(sample, pyramid.transform > 0 ? 0.5 : 0)), count));
  return {clamp(at, 0, last), count, less(sample, count)};
}

/// Each region reads the map that suits its area. Samples are laid out as [batch, region, channel,
/// row, column, sample's row, sample's column].
Value pyramid_roi_align(const OnnxNode& node) {
  Graph& graph = node.graph();
  const Pyramid pyramid(node);
  const Shape front = part_of(node.input_of_rank(1, 4)->shape, 0, 2);
  const Value regions =
      with_shape(node.input(0), {front[0], node.input(0, 2)->shape[1], 4}, "the regions");
  const Span down = region_span(pyramid, regions, 0);
  const Span across = region_span(pyramid, regions, 1);
  const auto side = [&](const Span& span, int axis) {
    const double pixel = 1 / static_cast<double>(pyramid.image[axis]);
    return add(sub(span.high, span.low), pyramid.adds_pixel ? pixel : 0);
  };
  const Value area = mul(side(down, 0), side(across, 1));

  std::vector<Value> maps;
  Level level = {};
  Expr cells = 0;
  for (int i = 0; i < 4; ++i) {
    const Shape sizes = part_of(node.input_of_rank(1 + i, 4)->shape, 2);
    maps.push_back(
        merge_axes(with_shape(node.input(1 + i), joined({front, sizes}), "a map"), 2, 4));
    const Value is_finer = less_equal(area, pyramid.finest_area * (1 << 2 * i) / 4);
    const auto chosen = [&](Value finer, const Expr& own) {
      const Value value = size_value(graph, own, DType::i32);
      return i == 0 ? value : select(is_finer, finer, value);
    };
    level = {chosen(level.start, cells), chosen(level.height, sizes[0]),
             chosen(level.width, sizes[1])};
    cells = cells + product(sizes);
  }

  const BinSamples y = bin_samples(node, pyramid, down, level.height, 0);
  const BinSamples x = bin_samples(node, pyramid, across, level.width, 1);
  const Shape shape = {front[0],     regions->shape[1], front[1],      pyramid.bins,
                       pyramid.bins, y.at->shape[5],    x.at->shape[6]};
  const Index at = variables_over(shape);
  const Value samples =
      interpolate(concat(maps, 2), shape, {at[0], at[2], Expr::variable(7, cells)},
                  {level_taps(level, y.at, x.at)}, {cells});
  const Value total = sum(select(both(y.exists, x.exists), samples, 0), {5, 6}, true);
  return reshape(div(total, mul(y.count, x.count)), part_of(shape, 0, 5));
}

/// What an IAssertionLayer becomes.
Value assertion(const OnnxNode& node) {
  if (node.input(0)->dtype != DType::boolean) fail("its condition must be boolean");
  const std::string message = fmt::format("the assertion \"{}\" must hold", node.text("message"));
  for (const Expr& holds : node.offsets(0, 1)) node.graph().require_at_least(holds, 1, message);
  return node.input(0);
}

}  // namespace

Operators plugin_operators() {
  return {
      {"GroupNormalizationPlugin", group_normalization_plugin, Types::as_given, any_domain},
      {"InstanceNormalization_TRT", instance_normalization_plugin, Types::widened, any_domain},
      {"ModulatedDeformConv2d", modulated_deform_conv, Types::as_given, any_domain},
      {"MultiscaleDeformableAttnPlugin_TRT", deformable_attention, Types::widened, any_domain},
      {"PillarScatterPlugin", pillar_scatter, Types::as_given, any_domain},
      {"PyramidROIAlign_TRT", pyramid_roi_align, Types::widened, any_domain},
      {onnx::assertion_operator, assertion, Types::as_given, any_domain},
  };
}

}  // namespace quench::importer
