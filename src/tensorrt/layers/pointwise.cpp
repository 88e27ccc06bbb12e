// Layers that work element by element.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

Name clipped(LayerWriter& layer, double low, double high) {
  const DType type = layer.dtype(0);
  const auto bound = [&](double value) {
    // An integer constant would wrap.
    const double limit = std::ldexp(1, bit_width(type) - (is_signed(type) ? 1 : 0));
    const bool is_beyond = value >= limit || value < (is_signed(type) ? -limit : 0);
    return std::isinf(value) || (!is_float(type) && is_beyond) ? "" : layer.number(value, type);
  };
  return layer.node("Clip", {layer.input(0), bound(low), bound(high)});
}

Results activation_layer(LayerWriter& layer) {
  const int64_t type = layer.settings().operation;
  const std::string_view op =
      by_member(type, "ActivationType",
                {"Relu", "Sigmoid", "Tanh", "LeakyRelu", "Elu", "Selu", "Softsign", "Softplus",
                 "Clip", "HardSigmoid", "ScaledTanh", "ThresholdedRelu", "Gelu", "GeluTanh"});
  const Name x = layer.input(0);
  const double alpha = to_double(*layer.settings().alpha);
  const double beta = to_double(*layer.settings().beta);
  if (op == "Clip") return clipped(layer, alpha, beta);
  if (op == "GeluTanh") return layer.node("Gelu", {x}, {attribute("approximate", "tanh")});
  if (op == "Softplus" || op == "ScaledTanh") {
    const auto times = [&](const Name& y, double factor) {
      return factor == 1 ? y : layer.node("Mul", {y, layer.number(factor, layer.dtype(0))});
    };
    return times(layer.node(op == "Softplus" ? op : "Tanh", {times(x, beta)}), alpha);
  }
  const onnx::Attribute first = real_attribute("alpha", alpha);
  if (op == "Selu") return layer.node(op, {x}, {first, real_attribute("gamma", beta)});
  if (op == "HardSigmoid") return layer.node(op, {x}, {first, real_attribute("beta", beta)});
  if (op == "LeakyRelu" || op == "Elu" || op == "ThresholdedRelu") {
    return layer.node(op, {x}, {first});
  }
  return layer.node(op, {x});
}

Results unary_layer(LayerWriter& layer) {
  return layer.node(
      by_member(layer.settings().operation, "UnaryOperation",
                {"Exp",   "Log",  "Sqrt", "Reciprocal", "Abs",   "Neg",   "Sin",   "Cos",   "Tan",
                 "Sinh",  "Cosh", "Asin", "Acos",       "Atan",  "Asinh", "Acosh", "Atanh", "Ceil",
                 "Floor", "Erf",  "Not",  "Sign",       "Round", "IsInf", "IsNaN"}),
      {layer.input(0)});
}

Name floor_quotient(LayerWriter& layer, const Name& a, const Name& b, DType type) {
  const Name quotient = layer.node("Div", {a, b});
  if (is_float(type)) return layer.node("Floor", {quotient});
  // Div truncates, which is one too high just where the two kinds of remainder differ.
  const Name is_floor = layer.node(
      "Equal", {layer.node("Mod", {a, b}), layer.node("Mod", {a, b}, {attribute("fmod", 1)})});
  const Name lower = layer.node("Sub", {quotient, layer.number(int64_t{1}, type)});
  return layer.node("Where", {is_floor, quotient, lower});
}

Results elementwise_layer(LayerWriter& layer) {
  const std::string_view op =
      by_member(layer.settings().operation, "ElementWiseOperation",
                {"Add", "Mul", "Max", "Min", "Sub", "Div", "Pow", "FloorDiv", "And", "Or", "Xor",
                 "Equal", "Greater", "Less"});
  layer.require_equal_ranks();
  const DType type = layer.common_type();
  const Name a = layer.input_as(0, type);
  const Name b = layer.input_as(1, type);
  return op == "FloorDiv" ? floor_quotient(layer, a, b, type) : layer.node(op, {a, b});
}

Results select_layer(LayerWriter& layer) {
  layer.require_equal_ranks();
  const DType type = layer.common_type(1);
  return layer.node("Where", {layer.input(0), layer.input_as(1, type), layer.input_as(2, type)});
}

Results parametric_relu_layer(LayerWriter& layer) {
  layer.require_equal_ranks();
  const DType type = layer.common_type();
  return layer.node("PRelu", {layer.input_as(0, type), layer.input_as(1, type)});
}

/// Clients write a batch norm with a power of ones.
bool is_all(const Weights& given, double neutral) {
  if (given.values == nullptr || given.count < 0) return given.count == 0;
  const Bytes bytes(nullptr, given.values, byte_size(given.dtype, given.count));
  const Tensor values = {given.dtype, {given.count}, bytes};
  for (int64_t i = 0; i < given.count; ++i) {
    if (to_double(values.get(i)) != neutral) return false;
  }
  return true;
}

/// The shape in which a scale layer's weights broadcast over its input.
Dims coefficients_shape(const LayerWriter& layer, const Weights& given) {
  const int64_t mode = checked_member(*layer.settings().mode, 3, "ScaleMode");
  if (mode == 0) return {};  // UNIFORM
  Dims shape = layer.shape(0);
  shape.erase(shape.begin(), shape.begin() + layer.axis(*layer.settings().axis, std::ssize(shape)));
  if (mode == 1) {  // CHANNEL
    std::fill(shape.begin() + 1, shape.end(), 1);
    if (shape[0] < 0) shape[0] = given.count;
  }
  if (is_dynamic(shape)) fail("an ELEMENTWISE scale needs fixed sizes, not {}", tuple_text(shape));
  return shape;
}

Results scale_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  DType type = layer.dtype(0);
  for (const Weights& each : {settings.kernel, settings.bias, settings.power}) {
    if (each.count != 0) type = promoted(type, each.dtype);
  }
  Name y = layer.input_as(0, type);
  const auto apply = [&](std::string_view op, const Weights& given, std::string_view role) {
    if (given.count == 0) return;
    y = layer.node(op, {y, layer.weights(given, coefficients_shape(layer, given), type, role)});
  };
  apply("Mul", settings.kernel, "scale");
  apply("Add", settings.bias, "shift");
  if (!is_all(settings.power, 1)) apply("Pow", settings.power, "power");
  return y;
}

Results conversion_layer(LayerWriter& layer) {
  const std::optional<DType>& type = layer.settings().to_type;
  return type ? layer.cast(layer.input(0), *type) : layer.input(0);
}

/// A scale of the input's rank has a value for each block along one axis.
LayerWriter::Attributes quantization_attributes(const LayerWriter& layer, DType result) {
  const Dims input = layer.shape(0);
  const Dims scale = layer.shape(1);
  LayerWriter::Attributes attributes = {attribute("output_dtype", static_cast<int64_t>(result))};
  if (std::ranges::count(scale, 1) == std::ssize(scale)) return attributes;
  if (scale.size() == 1) {
    attributes.push_back(attribute("axis", layer.axis(*layer.settings().axis, std::ssize(input))));
    return attributes;
  }
  const auto [whole, blocks] = std::ranges::mismatch(input, scale);
  if (scale.size() != input.size() || whole == input.end() || *whole < 0 || *blocks < 1) {
    fail("a scale of the shape {} does not suit an input of the shape {}", tuple_text(scale),
         tuple_text(input));
  }
  attributes.push_back(attribute("axis", whole - input.begin()));
  attributes.push_back(attribute("block_size", (*whole + *blocks - 1) / *blocks));
  return attributes;
}

Results quantize_layer(LayerWriter& layer) {
  const DType codes = *layer.settings().to_type;
  std::vector<Name> inputs = {layer.input(0), layer.input(1)};
  if (layer.has_input(2)) inputs.push_back(layer.input_as(2, codes));
  return layer.node("QuantizeLinear", inputs, quantization_attributes(layer, codes));
}

Results dequantize_layer(LayerWriter& layer) {
  const DType scale_type = layer.dtype(1);
  const DType result =
      layer.settings().to_type.value_or(is_half(scale_type) ? scale_type : DType::f32);
  std::vector<Name> inputs = {layer.input(0), layer.input(1)};
  if (layer.has_input(2)) inputs.push_back(layer.input_as(2, layer.dtype(0)));
  return layer.node("DequantizeLinear", inputs, quantization_attributes(layer, result));
}

}  // namespace

std::vector<LayerKind> pointwise_layers() {
  using enum LayerType;
  return {
      {activation, "Activation", activation_layer},
      {cast, "Cast", conversion_layer},
      {dequantize, "Dequantize", dequantize_layer, 2, 3, Batch::explicit_only},
      {elementwise, "ElementWise", elementwise_layer, 2, 2},
      {identity, "Identity", conversion_layer},
      {parametric_relu, "ParametricReLU", parametric_relu_layer, 2, 2},
      {quantize, "Quantize", quantize_layer, 2, 3, Batch::explicit_only},
      {scale, "Scale", scale_layer},
      {select, "Select", select_layer, 3, 3},
      {unary, "Unary", unary_layer},
  };
}

}  // namespace quench::tensorrt
