// Layers that make a tensor, or give one another shape.

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

Results constant_layer(LayerWriter& layer) {
  const Weights& values = layer.settings().kernel;
  Dims shape = layer.settings().shape.value_or(Dims());
  shape.insert(shape.begin(), layer.hidden_axes(), 1);
  return layer.weights(values, shape, values.dtype, "constant");
}

Results shape_layer(LayerWriter& layer) {
  const Name sizes = layer.node("Shape", {layer.input(0)});
  return layer.network().release() == Release::v8 ? layer.cast(sizes, DType::i32) : sizes;
}

/// Input 1 is the value at the origin, and input 2 has a step for each axis.
Name linear_space(LayerWriter& layer, const std::vector<Integer>& sizes, DType type) {
  const int64_t rank = std::ssize(sizes);
  if (layer.has_input(2) ? layer.shape(2) != Dims{rank} : rank > 1) {
    fail("LINSPACE needs a step for each of its {} axes. Give them with set_input(2, ...)", rank);
  }
  Name y = layer.has_input(1) ? layer.reshape(layer.input_as(1, type), layer.list(Dims()))
                              : layer.number(*layer.settings().alpha, type);
  const Name steps = layer.has_input(2)
                         ? layer.input_as(2, type)
                         : layer.constant(Tensor::filled(type, {1}, *layer.settings().beta));
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Name size = layer.reshape(layer.list(sizes[axis]), layer.list(Dims()));
    const Name positions = layer.node("Range", {layer.number(int64_t{0}, DType::i64), size,
                                                layer.number(int64_t{1}, DType::i64)});
    const Name step = layer.node("Gather", {steps, layer.list(Dims{axis})});
    y = layer.node("Add", {layer.node("Unsqueeze", {y, layer.list(Dims{axis})}),
                           layer.node("Mul", {layer.cast(positions, type), step})});
  }
  return y;
}

Results fill_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  const std::string_view op = by_member(settings.operation, "FillOperation",
                                        {"Range", "RandomUniformLike", "RandomNormalLike"});
  const DType result = settings.to_type.value_or(layer.has_input(1) ? layer.dtype(1) : DType::f32);
  const std::vector<Integer> sizes = layer.integers_or(0, settings.shape.value_or(Dims()));
  for (const Integer& size : sizes) {
    if (size.known && *size.known < 0) fail("it cannot have a size of {}", *size.known);
  }
  if (op == "Range") {
    return layer.cast(linear_space(layer, sizes, is_float(result) ? DType::f32 : DType::i64),
                      result);
  }
  const auto parameter = [&](int i, const Scalar& setting) {
    return layer.has_input(i) ? layer.input_as(i, DType::f32) : layer.number(setting, DType::f32);
  };
  const Name alpha = parameter(1, *settings.alpha);
  Name spread = parameter(2, *settings.beta);
  if (op == "RandomUniformLike") spread = layer.node("Sub", {spread, alpha});
  const Name draws = layer.node(op, {layer.node("ConstantOfShape", {layer.list(sizes)})});
  return layer.cast(layer.node("Add", {layer.node("Mul", {draws, spread}), alpha}), result);
}

Name permuted(LayerWriter& layer, const Name& x, int64_t rank, const Dims& permutation) {
  const int64_t hidden = layer.hidden_axes();
  Dims order(hidden, 0);
  for (int64_t axis = 0; axis < rank - hidden; ++axis) {
    order.push_back(hidden + (axis < std::ssize(permutation) ? permutation[axis] : axis));
    if (order.back() >= hidden) continue;
    fail("a permutation cannot have the axis {}", order.back() - hidden);
  }
  return layer.transpose(x, order);
}

Results shuffle_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  int64_t rank = layer.rank(0);
  Name y = permuted(layer, layer.input(0), rank, settings.first_transpose);
  if (layer.has_input(1) || settings.shape) {
    std::vector<Integer> sizes = layer.integers_or(1, settings.shape.value_or(Dims()));
    if (layer.hidden_axes() > 0) sizes.insert(sizes.begin(), {.list = layer.sizes(y, 0, 1)});
    rank = std::ssize(sizes);
    y = layer.node("Reshape", {y, layer.list(sizes)},
                   {attribute("allowzero", settings.zero_is_placeholder ? 0 : 1)});
  }
  return permuted(layer, y, rank, settings.second_transpose);
}

Results squeezing_layer(LayerWriter& layer) {
  const std::vector<Integer> axes = layer.integers_of(1);
  if (axes.empty()) return layer.input(0);
  const bool adds = layer.layer().type == LayerType::unsqueeze;
  return layer.node(adds ? "Unsqueeze" : "Squeeze", {layer.input(0), layer.list(axes)});
}

Results concatenation_layer(LayerWriter& layer) {
  layer.require_equal_ranks();
  const DType type = layer.common_type();
  const int64_t rank = layer.rank(0);
  std::vector<Name> parts;
  Name batch;
  for (int i = 0; i < layer.input_count(); ++i) {
    parts.push_back(layer.input_as(i, type));
    if (layer.hidden_axes() > 0 && layer.shape(i)[0] != 1) batch = layer.input(i);
  }
  // Constants are repeated over an implicit batch.
  for (int i = 0; i < layer.input_count() && !batch.empty(); ++i) {
    if (layer.shape(i)[0] != 1) continue;
    const Name sizes = layer.join({layer.sizes(batch, 0, 1), layer.sizes(parts[i], 1, rank)});
    parts[i] = layer.node("Expand", {parts[i], sizes});
  }
  return layer.node("Concat", parts, {attribute("axis", layer.axis(*layer.settings().axis, rank))});
}

Results padding_layer(LayerWriter& layer) {
  const Dims& before = layer.settings().pre_padding;
  const Dims& after = layer.settings().post_padding;
  const int64_t rank = layer.rank(0);
  if (before.size() != after.size() || std::ssize(before) > rank - layer.hidden_axes()) {
    fail("the paddings {} and {} do not suit an input of {} axes", tuple_text(before),
         tuple_text(after), rank - layer.hidden_axes());
  }
  Dims pads(2 * rank, 0);
  std::ranges::copy_backward(before, pads.begin() + rank);
  std::ranges::copy_backward(after, pads.end());
  return layer.node("Pad", {layer.input(0), layer.list(pads)});
}

/// floor(size * scale), with a float32 product.
Integer scaled_size(LayerWriter& layer, int64_t axis, float scale) {
  if (!(scale > 0) || !std::isfinite(scale)) fail("a scale must be positive, but one is {}", scale);
  if (const int64_t size = layer.shape(0)[axis]; size >= 0) {
    return {to_integer(static_cast<double>(static_cast<float>(size) * scale))};
  }
  const Name size = layer.sizes(layer.input(0), axis, axis + 1);
  if (scale == std::floor(scale)) {
    return {.list = layer.node("Mul", {size, layer.list(Dims{to_integer(scale)})})};
  }
  const Name product =
      layer.node("Mul", {layer.cast(size, DType::f32), layer.number(scale, DType::f32)});
  return {.list = layer.cast(layer.node("Floor", {product}), DType::i64)};
}

/// By sizes, since TensorRT's coordinates follow from their ratio and not from the scale.
Results resize_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  const int64_t hidden = layer.hidden_axes();
  const bool has_sizes = layer.has_input(1) || settings.shape;
  std::vector<Integer> sizes = layer.integers_or(1, settings.shape.value_or(Dims()));
  if ((has_sizes ? std::ssize(sizes) : std::ssize(settings.scales)) != layer.rank(0) - hidden) {
    fail("it needs a shape or scales, with a value for each of {} axes", layer.rank(0) - hidden);
  }
  for (int64_t axis = 0; !has_sizes && axis < std::ssize(settings.scales); ++axis) {
    sizes.push_back(scaled_size(layer, hidden + axis, settings.scales[axis]));
  }
  if (hidden > 0) sizes.insert(sizes.begin(), scaled_size(layer, 0, 1));

  const bool takes_first = checked_member(settings.single_pixel_selector, 2, "ResizeSelector") == 1;
  const std::string_view coordinates =
      by_member(settings.coordinate_transformation, "ResizeCoordinateTransformation",
                {"align_corners", "asymmetric", takes_first ? "pytorch_half_pixel" : "half_pixel"});
  const std::string_view mode =
      by_member(*settings.interpolation, "InterpolationMode", {"nearest", "linear", "cubic"});
  const std::string_view rounding =
      by_member(settings.nearest_rounding, "ResizeRoundMode",
                {"round_prefer_ceil", "round_prefer_floor", "floor", "ceil"});
  return layer.node(
      "Resize", {layer.input(0), "", "", layer.list(sizes)},
      {attribute("mode", mode), attribute("coordinate_transformation_mode", coordinates),
       attribute("nearest_mode", rounding),
       real_attribute("cubic_coeff_a", settings.cubic_coefficient),
       attribute("exclude_outside", settings.excludes_outside ? 1 : 0)});
}

/// An empty tensor, whose other sizes are the input's values.
Results shape_output_layer(LayerWriter& layer) {
  const std::vector<Integer> values = layer.integers_of(0);
  return layer.node("Expand", {layer.number(int64_t{0}, layer.dtype(0)),
                               layer.join({layer.list(Dims{0}), layer.list(values)})});
}

}  // namespace

std::vector<LayerKind> shaping_layers() {
  using enum LayerType;
  return {
      {assertion, "Assertion", nullptr, 1, 1, Batch::explicit_only, 0},
      {shape_output, "ShapeOutput", shape_output_layer, 1, 1, Batch::explicit_only},
      {concatenation, "Concatenation", concatenation_layer, 1, any_number},
      {constant, "Constant", constant_layer, 0, 0},
      {fill, "Fill", fill_layer, 0, 3, Batch::explicit_only},
      {padding, "Padding", padding_layer},
      {resize, "Resize", resize_layer, 1, 2},
      {shape, "Shape", shape_layer, 1, 1, Batch::explicit_only},
      {shuffle, "Shuffle", shuffle_layer, 1, 2},
      {squeeze, "Squeeze", squeezing_layer, 2, 2, Batch::explicit_only},
      {unsqueeze, "Unsqueeze", squeezing_layer, 2, 2, Batch::explicit_only},
  };
}

}  // namespace quench::tensorrt
