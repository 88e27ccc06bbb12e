// The recurrent layers that ONNX Runtime's GenAI builder writes for hybrid language models.

#include "base/error.h"
#include "import/contrib/options.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

Outputs contrib_causal_conv(const OnnxNode& node) {
  refuse_extras(node, 4,
                {"channels_last", "input_channel_offset", "input_channels", "state_channels_last",
                 "state_length", "state_update_capacity", "state_window"});
  if (node.integer("ndim", 1) != 1) fail("ndim must be 1, but it is {}", node.integer("ndim"));
  return node.call("CausalConvWithState", node.items(),
                   {{"activation", node.text("activation", "none").c_str()},
                    {"dilation", node.integer("dilation", 1)}});
}

/// The keys may have fewer heads than "kv_num_heads", which counts those of the values.
Outputs contrib_linear_attention(const OnnxNode& node) {
  refuse_extras(node, 6, {"state_window"});
  const int64_t heads = node.integer("q_num_heads");
  if (heads < 1) fail("the number of heads must be positive, but it is {}", heads);
  const Expr depth = floor_div(node.input_of_rank(0, 3)->shape[2], heads);
  const Expr key_heads = floor_div(node.input_of_rank(1, 3)->shape[2], max(depth, 1));
  if (!key_heads.is_constant()) fail("the widths of the queries and the keys must be fixed");
  const Items y = node.call("LinearAttention", node.items(),
                            {{"q_num_heads", heads},
                             {"kv_num_heads", key_heads.constant()},
                             {"v_num_heads", node.integer("kv_num_heads")},
                             {"scale", node.real("scale", 0)},
                             {"update_rule", node.text("update_rule", "gated_delta").c_str()}});
  return {y[0], y[1]};
}

Outputs linear_attention_gate(const OnnxNode& node) {
  const Value a = node.input(0);
  const Value rate = softplus(plus_input(node, widen(a), 1));
  const Value decay = cast(mul(rate, broadcast_to(widen(node.input(2)), a->shape)), a->dtype);
  if (!node.has_input(3)) return decay;
  return {decay, cast(sigmoid(widen(node.input(3))), a->dtype)};
}

/// Each run of as many elements as the gain has is normalized by itself.
Value gated_rms_norm(const OnnxNode& node) {
  const Value x = node.input(0, 1);
  const Value gain = node.input_of_rank(1, 1);
  const Value heads = split_axis(x, x->rank() - 1,
                                 {floor_div(x->shape.back(), max(gain->size(), 1)), gain->size()});
  const Items y =
      node.call("RMSNormalization", {heads, gain}, {{"epsilon", node.real("epsilon", 1e-5)}});
  const Value gate = with_shape(node.input(2), x->shape, "the gate");
  const bool is_silu = node.choice("activation", {"silu", "swish", "sigmoid"}) != "sigmoid";
  return mul(reshape(y[0].tensor, x->shape), is_silu ? mul(gate, sigmoid(gate)) : sigmoid(gate));
}

}  // namespace

Operators contrib_linear_attention_operators() {
  return {
      {"CausalConvWithState", contrib_causal_conv, Types::as_given, microsoft},
      {"GatedRMSNorm", gated_rms_norm, Types::widened, microsoft},
      {"LinearAttention", contrib_linear_attention, Types::as_given, microsoft},
      {"LinearAttentionGate", linear_attention_gate, Types::as_given, microsoft},
  };
}

}  // namespace quench::importer
