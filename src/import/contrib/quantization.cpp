// What ONNX Runtime's static and dynamic quantizers write. QAttention, QEmbedLayerNormalization and
// DynamicQuantizeLSTM are beside their float forms.

#include "import/ops/quantization.h"
#include "import/ops/activations.h"

namespace quench::importer {
namespace {

// The QLinear family: a float operator between a DequantizeLinear and a QuantizeLinear.

/// Input `i`, which its scale and its zero point follow.
Value real_input(const OnnxNode& node, int i) {
  return dequantized_by(node, node.input(i), i + 1, i + 2);
}

/// By the scale at input `scale` and the zero point after it, to the type of input `like`.
Item quantized_result(const OnnxNode& node, Value y, int scale, int like = 0) {
  const Operand zero_point =
      node.has_input(scale + 1) ? Operand(node.scalar_input(scale + 1)) : Operand(0);
  return to_codes(div(y, node.scalar_input(scale)), zero_point, node.item(like).dtype);
}

Item qlinear_add(const OnnxNode& node) {
  return quantized_result(node, add(real_input(node, 0), real_input(node, 3)), 6);
}

Item qlinear_mul(const OnnxNode& node) {
  return quantized_result(node, mul(real_input(node, 0), real_input(node, 3)), 6);
}

Item qlinear_leaky_relu(const OnnxNode& node) {
  return quantized_result(node, leaky_relu(real_input(node, 0), node.real("alpha", 0.01)), 3);
}

Item qlinear_sigmoid(const OnnxNode& node) {
  return quantized_result(node, sigmoid(real_input(node, 0)), 3);
}

/// The attribute "opset" says which Softmax it was. Before 13, that spans all axes from `axis` on.
Item qlinear_softmax(const OnnxNode& node) {
  const Value x = real_input(node, 0);
  const bool spans = node.integer("opset") < 13;
  const int axis = node.axis(x->rank(), spans ? 1 : -1);
  const Value y = softmax(spans ? merge_axes(x, axis, x->rank()) : x, axis);
  return quantized_result(node, reshape(y, x->shape), 3);
}

Item qlinear_where(const OnnxNode& node) {
  const Value y = select(node.input(0), real_input(node, 1), real_input(node, 4));
  return quantized_result(node, y, 7, 1);
}

Item qlinear_concat(const OnnxNode& node) {
  std::vector<Value> parts = {real_input(node, 2)};
  for (int i = 5; i < std::ssize(node.items()); i += 3) parts.push_back(real_input(node, i));
  return quantized_result(node, concat(parts, node.axis(parts[0]->rank())), 0, 2);
}

/// From the layout that "channels_last" gives the node to ONNX's, and back.
Value channels_first(const OnnxNode& node, Value x) {
  return node.flag("channels_last")
             ? move_axis(x, resolve_axis(-1, x->rank()), resolve_axis(1, x->rank()))
             : x;
}
Value channels_as_given(const OnnxNode& node, Value y) {
  return node.flag("channels_last") ? move_axis(y, 1, y->rank() - 1) : y;
}

Item qlinear_pool(const OnnxNode& node, std::string_view op_type,
                  const std::vector<Setting>& settings) {
  const Items y = node.call(op_type, {channels_first(node, real_input(node, 0))}, settings);
  return quantized_result(node, channels_as_given(node, y[0].tensor), 3);
}

Item qlinear_global_average_pool(const OnnxNode& node) {
  return qlinear_pool(node, "GlobalAveragePool", {});
}

Item qlinear_average_pool(const OnnxNode& node) {
  return qlinear_pool(node, "AveragePool",
                      {{"auto_pad", node.text("auto_pad", "").c_str()},
                       {"ceil_mode", node.flag("ceil_mode")},
                       {"count_include_pad", node.flag("count_include_pad")},
                       {"kernel_shape", node.integers("kernel_shape")},
                       {"pads", node.integers("pads")},
                       {"strides", node.integers("strides")}});
}

// Products

Item qlinear_conv(const OnnxNode& node) {
  const Item y = quantized_conv_of(node, channels_first(node, node.input(0)));
  return {channels_as_given(node, y.tensor), y.dtype};
}

/// Without a scale for the result, that stays a float.
Item quantized_gemm(const OnnxNode& node) {
  const auto operand = [&](int i, std::string_view flag) {
    const Value x = node.input_of_rank(i, 2);
    return codes_of(node, node.flag(flag) ? move_axis(x, 0, 1) : x, i + 2, -1);
  };
  Value sums = matmul_of_codes(operand(0, "transA"), operand(3, "transB"));
  if (node.has_input(6)) sums = add(sums, broadcast_to(node.input(6), sums->shape));
  const Value scale = mul(node.scalar_input(1), node.real("alpha", 1));
  const Value y = scaled_sums(sums, scale, node.input(4));
  return node.has_input(7) ? quantized_result(node, y, 7, node.has_input(8) ? 8 : 0) : y;
}

/// The product of bytes and input 1, scaled, and with the bias that follows the weights' zero
/// point.
Value real_product(const OnnxNode& node, const Codes& a, Value a_scale, int scale, int zero_point) {
  const Value sums = matmul_of_codes(a, codes_of(node, node.input(1), zero_point, -1));
  const Value y = scaled_sums(sums, a_scale, node.input(scale));
  if (!node.has_input(zero_point + 1)) return y;
  return add(y, broadcast_to(widen(node.input(zero_point + 1)), y->shape));
}

Value matmul_integer_to_float(const OnnxNode& node) {
  const Value scale = node.input(2);
  return cast(real_product(node, codes_of(node, node.input(0), 4, -1), scale, 3, 5), scale->dtype);
}

Value dynamic_quantize_matmul(const OnnxNode& node) {
  const auto [codes, scale, zero_point] = quantize_dynamically(node.input(0));
  return real_product(node, {codes, zero_point}, scale, 2, 3);
}

}  // namespace

Operators contrib_quantization_operators() {
  return {
      {"DequantizeLinear", dequantize_linear, Types::as_given, microsoft},
      {"DynamicQuantizeMatMul", dynamic_quantize_matmul, Types::widened, microsoft},
      {"MatMulIntegerToFloat", matmul_integer_to_float, Types::as_given, microsoft},
      {"QGemm", quantized_gemm, Types::as_given, microsoft},
      {"QLinearAdd", qlinear_add, Types::as_given, microsoft},
      {"QLinearAveragePool", qlinear_average_pool, Types::as_given, microsoft},
      {"QLinearConcat", qlinear_concat, Types::as_given, microsoft},
      {"QLinearConv", qlinear_conv, Types::as_given, microsoft},
      {"QLinearGlobalAveragePool", qlinear_global_average_pool, Types::as_given, microsoft},
      {"QLinearLeakyRelu", qlinear_leaky_relu, Types::as_given, microsoft},
      {"QLinearMul", qlinear_mul, Types::as_given, microsoft},
      {"QLinearSigmoid", qlinear_sigmoid, Types::as_given, microsoft},
      {"QLinearSoftmax", qlinear_softmax, Types::as_given, microsoft},
      {"QLinearWhere", qlinear_where, Types::as_given, microsoft},
      {"QuantizeLinear", quantize_linear, Types::as_given, microsoft},
  };
}

}  // namespace quench::importer
