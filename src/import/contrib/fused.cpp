// What ONNX Runtime's optimizer fuses, taken apart again. Attention is in attention.cpp.

#include "base/error.h"
#include "import/contrib/options.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/operators.h"
#include "import/ops/activations.h"
#include "import/ops/quantization.h"
#include "import/ops/window.h"

namespace quench::importer {
namespace {

Outputs bias_gelu(const OnnxNode& node) {
  return node.call("Gelu", {plus_input(node, node.input(0), 1)});
}

Outputs fast_gelu(const OnnxNode& node) {
  return node.call("Gelu", {plus_input(node, node.input(0), 1)}, {{"approximate", "tanh"}});
}

Outputs quick_gelu(const OnnxNode& node) {
  return node.call("Swish", {node.input(0)}, {{"alpha", node.real("alpha", 1.702)}});
}

// Norms

Value inverse_rms(Value x, int axis, double epsilon) {
  return div(1, sqrt(add(mean(square(x), axes_between(axis, x->rank()), true), epsilon)));
}

Outputs simplified_layer_normalization(const OnnxNode& node) {
  const Value x = node.input(0, 1);
  const int axis = node.axis(x->rank(), -1);
  const double epsilon = node.real("epsilon", 1e-5);
  return {
      node.call("RMSNormalization", {x, node.item(1)}, {{"axis", axis}, {"epsilon", epsilon}})[0],
      inverse_rms(widen(x), axis, epsilon)};
}

Value skip_sum(const OnnxNode& node, int bias) {
  const Value x = widen(node.input(0, 1));
  return plus_input(node, add(x, broadcast_to(widen(node.input(1)), x->shape)), bias);
}

Outputs skip_layer_normalization(const OnnxNode& node) {
  const DType dtype = node.input(0)->dtype;
  const Value total = skip_sum(node, 4);
  const Items y = node.call("LayerNormalization", {total, node.item(2), node.optional_item(3)},
                            {{"epsilon", node.real("epsilon", 1e-12)}});
  return {cast(y[0].tensor, dtype), y[1], y[2], cast(total, dtype)};
}

Outputs skip_simplified_layer_normalization(const OnnxNode& node) {
  const DType dtype = node.input(0)->dtype;
  const Value total = skip_sum(node, 3);
  const double epsilon = node.real("epsilon", 1e-12);
  const Value y =
      node.call("RMSNormalization", {total, node.item(2)}, {{"epsilon", epsilon}})[0].tensor;
  const Value inverse = inverse_rms(total, total->rank() - 1, epsilon);
  return {cast(y, dtype), full(node.graph(), inverse->dtype, inverse->shape, 0.0), inverse,
          cast(total, dtype)};
}

/// Quantized tables and factors have their scales 6 inputs later, and their zero points 11.
Outputs normalized_embeddings(const OnnxNode& node, bool is_quantized) {
  Graph& graph = node.graph();
  const Shape& tokens = node.input_of_rank(0, 2)->shape;
  const auto real = [&](int i, Value x) {
    return is_quantized ? dequantized_by(node, x, i + 6, i + 11) : x;
  };
  const auto rows_at = [&](int i, Value indices, std::string_view noun) {
    const Value table = node.input_of_rank(i, 2);
    const auto [rows, is_valid] =
        checked_between(node.flow(), indices, 0, table->shape[0] - 1, noun);
    return widen(zero_unless(is_valid, real(i, take(table, 0, rows))));
  };
  const Value positions =
      !is_quantized && node.has_input(8) ? node.input(8) : count_up(graph, tokens[1]);
  Value total = rows_at(2, node.input(0), "token");
  total = add(total, broadcast_to(rows_at(3, positions, "position"), total->shape));
  if (node.has_input(1)) {
    total = add(total, rows_at(4, with_shape(node.input(1), tokens, "the segments"), "segment"));
  }
  const Value gain = real(5, node.input(5));
  const Items y = node.call("LayerNormalization", {total, gain, real(6, node.input(6))},
                            {{"epsilon", node.real("epsilon", 1e-12)}});
  const Value lengths =
      node.has_input(7)
          ? sum(cast(equal(with_shape(node.input(7), tokens, "the mask"), 1), DType::i32), {1},
                false)
          : full(graph, DType::i32, {tokens[0]}, 0.0);
  return {cast(y[0].tensor, gain->dtype), lengths, cast(total, gain->dtype)};
}

Outputs embed_layer_normalization(const OnnxNode& node) {
  return normalized_embeddings(node, false);
}
Outputs quantized_embeddings(const OnnxNode& node) { return normalized_embeddings(node, true); }

// Products

Value fused_matmul(const OnnxNode& node) {
  const auto operand = [&](int i, std::string_view batch_flag, std::string_view matrix_flag) {
    Value x = node.input(i, 1);
    const int last = x->rank() - 1;
    if (last == 0) return x;
    if (node.flag(batch_flag)) x = move_axis(x, 0, last - 1);
    return node.flag(matrix_flag) ? move_axis(x, last, last - 1) : x;
  };
  const Value y = matmul(operand(0, "transBatchA", "transA"), operand(1, "transBatchB", "transB"));
  return cast(mul(widen(y), node.real("alpha", 1)), y->dtype);
}

Outputs gemm_fast_gelu(const OnnxNode& node) {
  const Value x = plus_input(node, matmul(node.input(0), node.input(1)), 2);
  return node.call("Gelu", {x}, {{"approximate", "tanh"}});
}

Value fused_conv(const OnnxNode& node) {
  const Value sums = add_bias(node, 2, convolve(node, node.input(0), node.input(1)));
  const Value y = plus_input(node, sums, 3);
  const std::string name = node.choice(
      "activation",
      {"Identity", "Relu", "Tanh", "Sigmoid", "HardSwish", "LeakyRelu", "Clip", "HardSigmoid"});
  const std::vector<float> given = node.reals("activation_params");
  const auto parameter = [&](size_t i) -> double {
    if (i >= given.size()) fail("{} needs more than {} activation_params", name, given.size());
    return given[i];
  };
  if (name == "LeakyRelu") return leaky_relu(y, parameter(0));
  if (name == "Clip") return clamp(y, parameter(0), parameter(1));
  if (name == "HardSigmoid")
    return cast(hard_sigmoid(widen(y), parameter(0), parameter(1)), y->dtype);
  return node.call(name, {y})[0].tensor;
}

Outputs fused_gemm(const OnnxNode& node) {
  const Items y = node.call("Gemm", node.items(),
                            {{"alpha", node.real("alpha", 1)},
                             {"beta", node.real("beta", 1)},
                             {"transA", node.flag("transA")},
                             {"transB", node.flag("transB")}});
  std::vector<Setting> parameters;
  for (const std::string key : {"alpha", "beta", "gamma"}) {
    if (node.has("activation_" + key)) parameters.emplace_back(key, node.real("activation_" + key));
  }
  const std::string name =
      node.choice("activation", {"Identity", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu",
                                 "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"});
  return node.call(name, y, parameters);
}

// Pools

Value nhwc_max_pool(const OnnxNode& node) {
  const Value x = node.input(0, 3);
  const int last = x->rank() - 1;
  std::vector<Setting> settings = {{"auto_pad", node.text("auto_pad", "").c_str()},
                                   {"ceil_mode", node.flag("ceil_mode")}};
  for (const std::string_view key : {"dilations", "kernel_shape", "pads", "strides"}) {
    if (node.has(key)) settings.emplace_back(key, node.integers(key));
  }
  return move_axis(node.call("MaxPool", {move_axis(x, last, 1)}, settings)[0].tensor, 1, last);
}

}  // namespace

Operators contrib_fused_operators() {
  return {
      {"BiasGelu", bias_gelu, Types::widened, microsoft},
      {"EmbedLayerNormalization", embed_layer_normalization, Types::as_given, microsoft},
      {"FastGelu", fast_gelu, Types::widened, microsoft},
      {"FusedConv", fused_conv, Types::as_given, microsoft},
      {"FusedGemm", fused_gemm, Types::as_given, microsoft},
      {"FusedMatMul", fused_matmul, Types::as_given, microsoft},
      {"Gelu", bias_gelu, Types::widened, microsoft},
      {"GemmFastGelu", gemm_fast_gelu, Types::as_given, microsoft},
      {"NhwcMaxPool", nhwc_max_pool, Types::as_given, microsoft},
      {"QEmbedLayerNormalization", quantized_embeddings, Types::as_given, microsoft},
      {"QuickGelu", quick_gelu, Types::widened, microsoft},
      {"SimplifiedLayerNormalization", simplified_layer_normalization},
      {"SkipLayerNormalization", skip_layer_normalization, Types::as_given, microsoft},
      {"SkipSimplifiedLayerNormalization", skip_simplified_layer_normalization, Types::as_given,
       microsoft},
      {"TransposeMatMul", fused_matmul, Types::as_given, microsoft},
  };
}

}  // namespace quench::importer
