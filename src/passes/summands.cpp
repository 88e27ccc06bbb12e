// x W + y V  ->  [x y] [W; V], which saves a kernel and never stores the two results.

#include "passes/decisions.h"
#include "passes/packed_weights.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// input x weights + bias, with the input as a matrix.
struct Summand {
  Value product = nullptr;
  Value input = nullptr;
  Value weights = nullptr;
  Value bias = nullptr;  ///< Of the sum's shape; may be null.
};

Value with_same_rows(Value value) {
  const bool keeps_rows = ir::is_reshape(value) && ir::source_of(value)->rank() > 0 &&
                          ir::source_of(value)->shape.back() == value->shape.back();
  return keeps_rows ? ir::source_of(value) : value;
}

/// The pixels that a convolution with a window of one reads, if they are all inside.
Value picked_pixels(Value node, const op::Conv& conv) {
  Value x = node->operands[0];
  for (int axis = 1; axis + 1 < x->rank(); ++axis) {
    const int64_t stride = conv.strides[axis - 1];
    if (node->operands[1]->shape[axis] != 1 || conv.pads[axis - 1] != 0 ||
        !provably_less((node->shape[axis] - 1) * stride, x->shape[axis])) {
      return nullptr;
    }
    x = ir::slice(x, axis, 0, node->shape[axis], stride);
  }
  return conv.groups == 1 ? x : nullptr;
}

std::optional<Summand> as_summand(Value value, const Users& users, const Precisions& precisions) {
  Summand summand;
  Value node = with_same_rows(value);
  if (ir::is_op(node, ScalarOp::add) && users.is_sole(node) &&
      ir::source_of(node->operands[1])->is_fixed()) {
    summand.bias = ir::reshape(node->operands[1], value->shape);
    node = with_same_rows(node->operands[0]);
  }
  const auto* conv = node->as<op::Conv>();
  if ((conv == nullptr && !(node->is<op::MatMul>() && node->rank() == 2)) || !users.is_sole(node) ||
      !node->reads_inputs || !node->operands[1]->is_fixed() ||
      packed_bits(node->operands[1]) != 0 || precisions.pinned(node->origin) != NodePrecision()) {
    return std::nullopt;
  }
  const Value x = conv != nullptr ? picked_pixels(node, *conv) : node->operands[0];
  if (x == nullptr) return std::nullopt;
  const Expr& depth = x->shape.back();
  summand.product = node;
  summand.input = ir::reshape(x, {product(std::span(x->shape).first(x->rank() - 1)), depth});
  summand.weights = ir::reshape(node->operands[1], {node->shape.back(), depth});
  return summand;
}

/// Each input is written beside the other by the kernel that computes it, which must be cheaper
/// than writing and reading a result.
bool is_worth_joining(const Summand& summand, const Target& target) {
  const Value source = ir::source_of(summand.input);
  const int64_t depth = summand.weights->shape[1].constant();
  const int64_t columns = summand.weights->shape[0].constant();
  return (source->is<op::Pointwise>() || source->is<op::Reduce>()) && depth <= columns &&
         depth % (2 * int64_t{target.channel_multiple}) == 0;
}

}  // namespace

void merge_summands(Graph& graph, const PassOptions& options) {
  const Decisions decisions(graph, graph.live_nodes(), options.precision);
  rewrite(graph, [&](const Site& site) -> Value {
    const Value node = site.node;
    if (!ir::is_op(node, ScalarOp::add) || node->rank() == 0 ||
        decisions.feeds_decision(site.original))
      return nullptr;
    const auto a = as_summand(node->operands[0], site.users, options.precision);
    const auto b = a ? as_summand(node->operands[1], site.users, options.precision) : std::nullopt;
    if (!a || !b || node->operands[0] == node->operands[1] ||
        !is_worth_joining(*a, options.target) || !is_worth_joining(*b, options.target)) {
      return nullptr;
    }
    credit(graph, {a->product, b->product});
    const Value product = ir::matmul_transposed(ir::concat({a->input, b->input}, 1),
                                                ir::concat({a->weights, b->weights}, 1));
    const Value bias = a->bias == nullptr   ? b->bias
                       : b->bias == nullptr ? a->bias
                                            : ir::add(a->bias, b->bias);
    const Value sum = ir::reshape(product, node->shape);
    return bias != nullptr ? ir::add(sum, bias) : sum;
  });
}

}  // namespace quench::passes
