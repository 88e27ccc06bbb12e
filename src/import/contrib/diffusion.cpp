// What ONNX Runtime's optimizer writes into the UNets and autoencoders of diffusion models.

#include "base/error.h"
#include "import/contrib/options.h"
#include "import/operators.h"
#include "import/ops/window.h"

namespace quench::importer {
namespace {

Value from_nhwc(Value x) { return move_axis(x, x->rank() - 1, 1); }
Value to_nhwc(Value x) { return move_axis(x, 1, x->rank() - 1); }

Value bias_add(const OnnxNode& node) {
  return add(plus_input(node, node.input(0), 1), node.input(2));
}

Value bias_split_gelu(const OnnxNode& node) {
  const Value x = plus_input(node, node.input(0, 1), 1);
  const std::vector<Value> halves =
      split(x, x->rank() - 1, Shape(2, floor_div(x->shape.back(), 2)));
  return mul(halves[0], node.call("Gelu", {halves[1]})[0].tensor);
}

/// The channels of `x` and of the result come first.
Value normalized_groups(const OnnxNode& node, Value x) {
  const int64_t activation = node.integer("activation");
  if (activation != 0 && activation != 1) {
    fail("the activation must be 0 (none) or 1 (SiLU), but it is {}", activation);
  }
  const Value y = node.call("GroupNormalization", {x, node.item(1), node.item(2)},
                            {{"num_groups", node.integer("groups")},
                             {"epsilon", node.real("epsilon", 1e-5)}})[0]
                      .tensor;
  return activation == 1 ? mul(y, sigmoid(y)) : y;
}

Value group_norm(const OnnxNode& node) {
  const Value x = node.input(0, 2);
  return node.flag("channels_last", true) ? to_nhwc(normalized_groups(node, from_nhwc(x)))
                                          : normalized_groups(node, x);
}

Outputs skip_group_norm(const OnnxNode& node) {
  const bool is_nhwc = node.flag("channels_last", true);
  const auto planes = [&](int i) {
    const Value x = node.input(i, 2);
    if (x->rank() == 2) return unsqueeze(unsqueeze(x, 2), 3);
    return is_nhwc ? from_nhwc(x) : x;
  };
  const auto as_given = [&](Value y) { return is_nhwc ? to_nhwc(y) : y; };
  const DType dtype = node.input_of_rank(0, 4)->dtype;
  const Value x = widen(planes(0));
  Value total = add(x, broadcast_to(widen(planes(3)), x->shape));
  if (node.has_input(4)) {
    total = add(total, along(with_shape(widen(node.input(4)), {x->shape[1]}, "the bias"), 1, 4));
  }
  return {cast(as_given(normalized_groups(node, total)), dtype), cast(as_given(total), dtype)};
}

/// The weight's channels come last too, whatever the schema says.
Value nhwc_conv(const OnnxNode& node) {
  const Value sums = convolve(node, from_nhwc(node.input(0, 3)), from_nhwc(node.input(1, 3)));
  return to_nhwc(add_bias(node, 2, sums));
}

}  // namespace

Operators contrib_diffusion_operators() {
  return {
      {"BiasAdd", bias_add, Types::widened, microsoft},
      {"BiasSplitGelu", bias_split_gelu, Types::widened, microsoft},
      {"GroupNorm", group_norm, Types::widened, microsoft},
      {"NhwcConv", nhwc_conv, Types::as_given, microsoft},
      {"SkipGroupNorm", skip_group_norm, Types::as_given, microsoft},
  };
}

}  // namespace quench::importer
