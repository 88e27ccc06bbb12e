// Mixtures of experts. Every expert sees every token, and then the chosen results are mixed: that
// reads each weight once, with no copy of it for each token.

#include "base/error.h"
#include "import/contrib/options.h"
#include "import/contrib/weights.h"
#include "import/operators.h"
#include "import/ops/quantization.h"

namespace quench::importer {
namespace {

/// One layer of all the experts.
struct ExpertLayer {
  Value weights;  ///< [experts, outputs, inputs]
  Item bias;      ///< [experts, outputs], or nothing.

  Value operator()(Value x) const {
    const Value y = matmul_transposed(cast(x, weights->dtype), weights);
    if (bias.is_nothing()) return widen(y);
    const Value given = with_shape(bias.as_tensor(), part_of(weights->shape, 0, 2), "a bias");
    return add(widen(y), unsqueeze(widen(given), 1));
  }
};

/// `x` holds the gates and what they multiply, in turns or one after the other.
Value expert_swiglu(const OnnxNode& node, Value x) {
  const int64_t fusion = node.integer("swiglu_fusion", 0);
  if (fusion != 1 && fusion != 2) fail("swiglu_fusion must be 1 or 2, but it is {}", fusion);
  const Expr width = floor_div(x->shape[2], 2);
  const int member = fusion == 1 ? 3 : 2;
  const Value pairs = split_axis(x, 2, fusion == 1 ? Shape{width, 2} : Shape{2, width});
  const double limit = node.real("swiglu_limit", infinity);
  const Value gate = minimum(pick(pairs, member, 0), limit);
  const Value linear = clamp(pick(pairs, member, 1), -limit, limit);
  return mul(mul(gate, sigmoid(mul(gate, node.real("activation_alpha", 1)))),
             add(linear, node.real("activation_beta", 0)));
}

Value expert_activation(const OnnxNode& node, Value x) {
  const std::string name =
      node.choice("activation_type", {"relu", "gelu", "silu", "swiglu", "identity"});
  if (name == "relu") return maximum(x, 0);
  if (name == "gelu") return node.call("Gelu", {x}, {{"approximate", "tanh"}})[0].tensor;
  if (name == "silu") return mul(x, sigmoid(x));
  return name == "swiglu" ? expert_swiglu(node, x) : x;
}

/// Input 1 holds the router's logits.
Value mixed_experts(const OnnxNode& node, const ExpertLayer& up, const ExpertLayer& down) {
  const Value given = node.input(0, 2);
  const Value x = merge_axes(given, 0, given->rank() - 1);
  const Expr experts = up.weights->shape[0];
  const Value logits =
      widen(with_shape(node.input(1), {x->shape[0], experts}, "the router's logits"));
  const int64_t count = node.integer("k", 1);
  if (count < 1) fail("k must be positive, but it is {}", count);
  node.graph().require_at_least(experts, count, "there must be at least k experts");
  const Value chosen = argsort(logits, 1, true, count);
  const Value shares = node.flag("normalize_routing_weights")
                           ? softmax(take_along(logits, 1, chosen), 1)
                           : take_along(softmax(logits, 1), 1, chosen);

  const Value all = move_axis(down(expert_activation(node, up(unsqueeze(x, 0)))), 0, 1);
  const Shape shape = {x->shape[0], count, all->shape[2]};
  const Value results = take_along(all, 1, broadcast_to(unsqueeze(chosen, 2), shape));
  const Value y = sum(mul(results, unsqueeze(shares, 2)), {1}, false);
  return cast(reshape(y, given->shape), given->dtype);
}

Value float_experts(const OnnxNode& node) {
  refuse_extras(node, 6, {"swiglu_limit_after_activation", "use_sparse_mixer"});
  return mixed_experts(node, {node.input_of_rank(2, 3), node.optional_item(3)},
                       {node.input_of_rank(4, 3), node.optional_item(5)});
}

/// The codes are input `first`, and the scales and the bias follow.
ExpertLayer quantized_layer(const OnnxNode& node, int first, std::string_view own_bits) {
  const int64_t bits = node.integer(own_bits, node.integer("expert_weight_bits", 4));
  if (bits != 4 && bits != 8) {
    fail("codes of {} bits are not supported. Quantize the experts to 4 or 8 bits", bits);
  }
  const Value codes = codes_in(node.input_of_rank(first, 3), static_cast<int>(bits));
  const Value given = widen(node.input(first + 1, 2));
  const Value scales =
      given->rank() == 2
          ? unsqueeze(with_shape(given, part_of(codes->shape, 0, 2), "the scales"), 2)
          : spread_over_blocks(given, codes->shape, 2, node.integer("block_size"));
  const Value weights = mul(sub(cast(codes, DType::f32), 1 << (bits - 1)), scales);
  return {cast(weights, node.input(0)->dtype), node.optional_item(first + 2)};
}

Value quantized_experts(const OnnxNode& node) {
  refuse_extras(node, 8, {"swiglu_limit_after_activation", "use_sparse_mixer"});
  node.choice("quant_type", {"int"});
  // By default a file for CUDA has its codes shuffled, and does not say so. Those are all in half.
  const int64_t layout = node.integer("weights_prepacked", -1);
  if (layout > 0 || (layout < 0 && is_half(node.input(0)->dtype))) {
    fail(
        "its weights may be laid out for ONNX Runtime's GPU kernels. Export for the CPU, or with "
        "weights_prepacked=0");
  }
  return mixed_experts(node, quantized_layer(node, 2, "fc1_expert_weight_bits"),
                       quantized_layer(node, 5, "fc2_expert_weight_bits"));
}

/// Adds a shared expert's result, by its gate.
Value gated_add(const OnnxNode& node) {
  refuse_extras(node, 3, {});
  return add(node.input(0), mul(node.input(1), node.input(2)));
}

}  // namespace

Operators contrib_expert_operators() {
  return {
      {"GatedAdd", gated_add, Types::as_given, microsoft},
      {"MoE", float_experts, Types::as_given, microsoft},
      {"QMoE", quantized_experts, Types::as_given, microsoft},
  };
}

}  // namespace quench::importer
