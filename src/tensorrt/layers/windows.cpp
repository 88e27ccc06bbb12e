// Layers that slide a window over the last axes, and other products with weights.

#include <algorithm>
#include <functional>
#include <limits>

#include "base/error.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

enum class PaddingMode : std::uint8_t {
  round_down,
  round_up,
  same_upper,
  same_lower,
  caffe_round_down,
  caffe_round_up,
};

PaddingMode padding_mode_of(const LayerWriter& layer) {
  return static_cast<PaddingMode>(checked_member(*layer.settings().mode, 6, "PaddingMode"));
}

bool is_same(PaddingMode mode) {
  return mode == PaddingMode::same_upper || mode == PaddingMode::same_lower;
}

Dims joined(Dims first, const Dims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void check_window(const LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  const size_t rank = settings.window.size();
  const auto check = [&](const Dims& values, std::string_view what, int64_t least) {
    const auto is_valid = [&](int64_t value) {
      return value >= least && value <= std::numeric_limits<int32_t>::max();
    };
    if (rank > 0 && values.size() == rank && std::ranges::all_of(values, is_valid)) return;
    fail("the {} cannot be {} for a window of {}", what, tuple_text(values),
         tuple_text(settings.window));
  };
  check(settings.window, "size", 1);
  check(settings.strides, "stride", 1);
  check(settings.dilations, "dilation", 1);
  check(settings.pre_padding, "padding", std::numeric_limits<int32_t>::min());
  check(settings.post_padding, "padding", std::numeric_limits<int32_t>::min());
}

/// ONNX has exactly one axis before the channels, where TensorRT has any number.
Name with_one_batch_axis(LayerWriter& layer, const Name& x, int64_t spatial_axes,
                         const std::function<Name(const Name&)>& apply) {
  const int64_t rank = layer.rank(0);
  const int64_t channel_axis = rank - spatial_axes - 1;
  if (channel_axis < layer.hidden_axes()) {
    fail("its input needs channels and {} more axes, but has {} in all", spatial_axes,
         rank - layer.hidden_axes());
  }
  if (channel_axis == 1) return apply(x);
  const Name y = apply(
      layer.reshape(x, layer.join({layer.list(Dims{-1}), layer.sizes(x, channel_axis, rank)})));
  return layer.reshape(
      y, layer.join({layer.sizes(x, 0, channel_axis), layer.sizes(y, 1, spatial_axes + 2)}));
}

/// Rounding the count of windows up is rounding it down after this much more padding.
Dims with_rounding(Dims post_padding, const Dims& strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) post_padding[axis] += strides[axis] - 1;
  return post_padding;
}

onnx::Attribute padding_attribute(const LayerSettings& settings, PaddingMode mode) {
  if (mode == PaddingMode::same_upper) return attribute("auto_pad", "SAME_UPPER");
  if (mode == PaddingMode::same_lower) return attribute("auto_pad", "SAME_LOWER");
  Dims after = settings.post_padding;
  if (mode == PaddingMode::round_up) after = with_rounding(after, settings.strides);
  return attribute("pads", joined(settings.pre_padding, after));
}

/// Where the input, and the weights that the settings or the other inputs give, meet.
DType product_type(const LayerWriter& layer) {
  DType type = layer.common_type();
  for (const Weights& each : {layer.settings().kernel, layer.settings().bias}) {
    if (each.count != 0) type = promoted(type, each.dtype);
  }
  return type;
}

int64_t output_channels(const LayerWriter& layer) {
  const int64_t count = *layer.settings().count;
  if (count < 1) fail("it cannot have {} output channels", count);
  return count;
}

/// Empty if there is none.
Name bias_of(LayerWriter& layer, DType type) {
  const Dims shape = {output_channels(layer)};
  if (layer.has_input(2)) return layer.reshape(layer.input_as(2, type), layer.list(shape));
  const Weights& bias = layer.settings().bias;
  return bias.count == 0 ? "" : layer.weights(bias, shape, type, "bias");
}

Name kernel_of(LayerWriter& layer, DType type, bool is_transposed) {
  if (layer.has_input(1)) {
    if (layer.hidden_axes() > 0) fail("input 1 needs a network with the flag EXPLICIT_BATCH");
    return layer.input_as(1, type);
  }
  const LayerSettings& settings = layer.settings();
  const int64_t groups = settings.groups;
  const int64_t outputs = output_channels(layer);
  const Dims input = layer.shape(0);
  int64_t inputs = input[input.size() - settings.window.size() - 1];
  if (groups < 1 || outputs % groups != 0 || (inputs >= 0 && inputs % groups != 0)) {
    fail("{} groups do not divide its {} input and {} output channels", groups, inputs, outputs);
  }
  if (inputs < 0) {
    const int64_t filter = element_count(joined({outputs / groups}, settings.window));
    inputs = std::max<int64_t>(settings.kernel.count / filter, groups);
  }
  const Dims channels =
      is_transposed ? Dims{inputs, outputs / groups} : Dims{outputs, inputs / groups};
  return layer.weights(settings.kernel, joined(channels, settings.window), type, "kernel");
}

Name convolve(LayerWriter& layer, std::string_view op, const onnx::Attribute& padding) {
  const LayerSettings& settings = layer.settings();
  const DType type = product_type(layer);
  const auto apply = [&](const Name& x) {
    std::vector<Name> inputs = {x, kernel_of(layer, type, op != "Conv"), bias_of(layer, type)};
    std::erase(inputs, "");
    return layer.node(
        op, inputs,
        {attribute("strides", settings.strides), padding,
         attribute("dilations", settings.dilations), attribute("group", settings.groups)});
  };
  return with_one_batch_axis(layer, layer.input_as(0, type), std::ssize(settings.window), apply);
}

Results convolution_layer(LayerWriter& layer) {
  check_window(layer);
  PaddingMode mode = padding_mode_of(layer);
  if (mode == PaddingMode::caffe_round_up) mode = PaddingMode::round_up;
  return convolve(layer, "Conv", padding_attribute(layer.settings(), mode));
}

Results deconvolution_layer(LayerWriter& layer) {
  check_window(layer);
  const LayerSettings& settings = layer.settings();
  const PaddingMode mode = padding_mode_of(layer);
  Dims before = settings.pre_padding;
  Dims after = settings.post_padding;
  for (size_t axis = 0; is_same(mode) && axis < before.size(); ++axis) {
    const int64_t span = (settings.window[axis] - 1) * settings.dilations[axis] + 1;
    const int64_t total = std::max<int64_t>(span - settings.strides[axis], 0);
    before[axis] = mode == PaddingMode::same_upper ? total / 2 : total - total / 2;
    after[axis] = total - before[axis];
  }
  return convolve(layer, "ConvTranspose", attribute("pads", joined(before, after)));
}

Name pool(LayerWriter& layer, Name x, bool averages) {
  LayerSettings settings = layer.settings();
  const PaddingMode mode = padding_mode_of(layer);
  bool counts_padding = averages && !settings.excludes_padding;
  if (counts_padding && mode == PaddingMode::round_up) {
    // The padding that was asked for counts, but not what rounding adds.
    const Dims pads =
        joined(joined({0, 0}, settings.pre_padding), joined({0, 0}, settings.post_padding));
    x = layer.node("Pad", {x, layer.list(pads)});
    settings.pre_padding = settings.post_padding = Dims(settings.window.size(), 0);
    counts_padding = false;
  }
  LayerWriter::Attributes attributes = {attribute("kernel_shape", settings.window),
                                        attribute("strides", settings.strides),
                                        padding_attribute(settings, mode)};
  if (mode == PaddingMode::caffe_round_up) attributes.push_back(attribute("ceil_mode", 1));
  if (counts_padding) attributes.push_back(attribute("count_include_pad", 1));
  return layer.node(averages ? "AveragePool" : "MaxPool", {x}, attributes);
}

Results pooling_layer(LayerWriter& layer) {
  check_window(layer);
  const LayerSettings& settings = layer.settings();
  const std::string_view type =
      by_member(settings.operation, "PoolingType", {"max", "average", "blend"});
  const auto apply = [&](const Name& x) {
    if (type != "blend") return pool(layer, x, type == "average");
    const auto part = [&](bool averages, double share) {
      return layer.node("Mul", {pool(layer, x, averages), layer.number(share, layer.dtype(0))});
    };
    const double share = settings.blend_factor;
    return layer.node("Add", {part(false, 1 - share), part(true, share)});
  };
  return with_one_batch_axis(layer, layer.input(0), std::ssize(settings.window), apply);
}

Results lrn_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  return with_one_batch_axis(layer, layer.input(0), 2, [&](const Name& x) {
    return layer.node(
        "LRN", {x},
        {attribute("size", *settings.count), real_attribute("alpha", to_double(*settings.alpha)),
         real_attribute("beta", to_double(*settings.beta)),
         real_attribute("bias", settings.lrn_bias)});
  });
}

Results fully_connected_layer(LayerWriter& layer) {
  const Dims input = layer.shape(0);
  const int64_t first = std::ssize(input) - 3;
  if (first < layer.hidden_axes()) fail("its input needs at least 3 axes");
  const DType type = product_type(layer);
  const int64_t outputs = output_channels(layer);
  const Dims item(input.begin() + first, input.end());
  const Weights& given = layer.settings().kernel;
  const int64_t depth = is_dynamic(item) ? given.count / outputs : element_count(item);
  const Name kernel = layer.has_input(1)
                          ? layer.reshape(layer.input_as(1, type), layer.list(Dims{outputs, -1}))
                          : layer.weights(given, {outputs, depth}, type, "kernel");
  const Name x = layer.input_as(0, type);
  std::vector<Name> inputs = {layer.node("Flatten", {x}, {attribute("axis", first)}), kernel,
                              bias_of(layer, type)};
  std::erase(inputs, "");
  const Name y = layer.node("Gemm", inputs, {attribute("transB", 1)});
  return layer.reshape(y, layer.join({layer.sizes(x, 0, first), layer.list(Dims{outputs, 1, 1})}));
}

Results matrix_multiply_layer(LayerWriter& layer) {
  const DType type = layer.common_type();
  std::vector<Name> operands;
  Dims batch_ranks;
  Dims added_axes;
  for (const int i : {0, 1}) {
    const std::string_view op =
        by_member(i == 0 ? layer.settings().operation : layer.settings().second_operation,
                  "MatrixOperation", {"none", "transpose", "vector"});
    const int64_t rank = layer.rank(i);
    batch_ranks.push_back(rank - layer.hidden_axes() - (op == "vector" ? 1 : 2));
    if (batch_ranks[i] < 0)
      fail("input {} has too few axes. A vector needs the operation VECTOR", i);
    Name x = layer.input_as(i, type);
    if (op == "transpose") x = layer.move_axis(x, rank, rank - 1, rank - 2);
    if (op == "vector") {
      added_axes.push_back(i - 2);
      x = layer.node("Unsqueeze", {x, layer.list(Dims{i - 2})});
    }
    operands.push_back(x);
  }
  if (batch_ranks[0] != batch_ranks[1]) {
    fail("its inputs have {} and {} batch axes, but need as many. Add axes with a shuffle",
         batch_ranks[0], batch_ranks[1]);
  }
  const Name y = layer.node("MatMul", operands);
  return added_axes.empty() ? y : layer.node("Squeeze", {y, layer.list(added_axes)});
}

Results einsum_layer(LayerWriter& layer) {
  const DType type = layer.common_type();
  std::vector<Name> inputs;
  for (int i = 0; i < layer.input_count(); ++i) inputs.push_back(layer.input_as(i, type));
  return layer.node("Einsum", inputs, {attribute("equation", layer.settings().equation)});
}

}  // namespace

std::vector<LayerKind> window_layers() {
  using enum LayerType;
  return {
      {convolution, "Convolution", convolution_layer, 1, 3},
      {deconvolution, "Deconvolution", deconvolution_layer, 1, 3},
      {einsum, "Einsum", einsum_layer, 1, any_number, Batch::explicit_only},
      {fully_connected, "Fully Connected", fully_connected_layer, 1, 2},
      {lrn, "LRN", lrn_layer},
      {matrix_multiply, "Matrix Multiply", matrix_multiply_layer, 2, 2},
      {pooling, "Pooling", pooling_layer},
  };
}

}  // namespace quench::tensorrt
