// Regroups pointwise arithmetic with constants. Nothing ahead of a decision is touched (rule 2).
// Elsewhere a product of two factors is as exact as two products unless it overflows, and two
// offsets are added up only where a product's own rounding is as large as theirs (rule 3).

#include <algorithm>
#include <cmath>

#include "ir/recipes.h"
#include "passes/codes.h"
#include "passes/decisions.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

using ir::is_op;

bool is_fixed_broadcast(Value value) { return ir::source_of(value)->is_fixed(); }

/// x + c or x * c, where c is known when building.
struct WithConstant {
  Value x = nullptr;
  Value c = nullptr;
};

std::optional<WithConstant> with_constant(Value node, ScalarOp op) {
  if (!is_op(node, op)) return std::nullopt;
  for (size_t side = 0; side < 2; ++side) {
    if (node->operands[side]->reads_inputs && is_fixed_broadcast(node->operands[1 - side])) {
      return WithConstant{node->operands[side], node->operands[1 - side]};
    }
  }
  return std::nullopt;
}

bool is_per_channel(Value value) {
  const std::vector<bool> varies = ir::varying_axes(value);
  return varies.empty() || std::find(varies.begin(), varies.end() - 1, true) == varies.end() - 1;
}

bool has_fixed_weights(Value node) {
  return (node->is<op::Conv>() || (node->is<op::MatMul>() && node->rank() == 2)) &&
         node->operands[1]->is_fixed() && !multiplies_codes(node);
}

/// Whether float32 holds the reciprocal of each element, and its product with another such number.
bool is_moderate(Value c) {
  constexpr double most_elements = 1 << 16;
  constexpr double largest = 0x1p60;
  const auto is_small = [](Value node) { return ir::typical_size(node) <= most_elements; };
  const Value source = ir::source_of(c);
  if (!source->is_fixed() || !std::ranges::all_of(nodes_behind({source}), is_small)) return false;
  const ir::RangeTest each = {.low = 1 / largest,
                              .high = largest,
                              .groups = source->size().constant(),
                              .non_finite_is_above = true};
  return ir::test_range(source, each).is_within();
}

/// Activations with per-channel constants gain from regrouping. Coordinates that are scaled by
/// plain numbers do not, and may feed a sine.
bool may_regroup(Value x, Value c) {
  const auto biased = with_constant(x, ScalarOp::add);
  return (has_fixed_weights(biased ? biased->x : x) ||
          (ir::is_broadcast(c) && !ir::known_uniform(c))) &&
         is_moderate(c);
}

/// Whether it is a product of codes times its scales.
bool is_scaled_sums(Value x) {
  const auto sums = with_constant(x, ScalarOp::mul);
  return sums && multiplies_codes(ir::source_of(sums->x));
}

Value shifted(Value x, Value c, const Users& users) {
  const auto inner = with_constant(x, ScalarOp::add);
  if (!inner || !users.is_sole(x) || !(has_fixed_weights(inner->x) || is_scaled_sums(inner->x)) ||
      !is_per_channel(inner->c) || !is_per_channel(c)) {
    return ir::add(x, c);
  }
  return ir::add(inner->x, ir::add(inner->c, c));
}

Value scale_weights(Value product, Value c, const Precisions& precisions) {
  OriginPtr& origin = product->graph->origin;
  const OriginPtr scaling = std::exchange(origin, precisions.stricter(product->origin, origin));
  const Value w = product->operands[1];
  std::vector<bool> channels(c->rank());
  channels.back() = true;
  Shape column(w->rank(), 1);
  column[0] = w->shape[0];
  const Value result = ir::rebuild(
      product, {product->operands[0], ir::mul(w, ir::reshape(ir::narrow(c, channels), column))});
  origin = scaling;
  return result;
}

/// x * c, where x is what follows a product of codes: its scale, a bias, perhaps a residual in
/// codes and a ReLU. The weights cannot take c, but the scales can. Null for any other x.
Value rescaled_sums(Value x, Value c, const Users& users) {
  if (!users.is_sole(x)) return nullptr;
  if (const auto sums = with_constant(x, ScalarOp::mul)) {
    return multiplies_codes(ir::source_of(sums->x)) ? ir::mul(sums->x, ir::mul(sums->c, c))
                                                    : nullptr;
  }
  const auto factor = ir::known_uniform(c);
  const auto floor = is_op(x, ScalarOp::max) ? ir::known_uniform(x->operands[1]) : std::nullopt;
  if (floor && to_double(*floor) == 0 && factor && to_double(*factor) > 0) {
    const Value inner = rescaled_sums(x->operands[0], c, users);
    return inner != nullptr ? ir::maximum(inner, 0.0) : nullptr;
  }
  for (size_t side = 0; is_op(x, ScalarOp::add) && side < 2; ++side) {
    const Value other = x->operands[1 - side];
    const auto residual = with_constant(other, ScalarOp::mul);
    const bool is_bias = is_fixed_broadcast(other) && is_per_channel(other);
    if (!is_bias && !(residual && is_per_channel(residual->c) && whole_range(residual->x)))
      continue;
    if (const Value inner = rescaled_sums(x->operands[side], c, users)) {
      return ir::add(inner,
                     is_bias ? ir::mul(other, c) : ir::mul(residual->x, ir::mul(residual->c, c)));
    }
  }
  return nullptr;
}

Value scaled(Value x, Value c, const Users& users, const Precisions& precisions) {
  if (precisions.quantizes && is_per_channel(c)) {
    if (const Value sums = rescaled_sums(x, c, users)) return sums;
  }
  if (!users.is_sole(x) || !is_per_channel(c) || !may_regroup(x, c)) return ir::mul(x, c);
  if (has_fixed_weights(x)) return scale_weights(x, c, precisions);
  const auto biased = with_constant(x, ScalarOp::add);
  if (biased && is_per_channel(biased->c) && has_fixed_weights(biased->x) &&
      users.is_sole(biased->x)) {
    return ir::add(scale_weights(biased->x, c, precisions), ir::mul(biased->c, c));
  }
  const auto inner = with_constant(x, ScalarOp::mul);
  return inner && is_per_channel(inner->c) && is_moderate(inner->c)
             ? ir::mul(inner->x, ir::mul(inner->c, c))
             : ir::mul(x, c);
}

/// A root, or a softmax's sum, whose greatest term is 1. Neither has a reciprocal that overflows.
bool is_norm(Value divisor) {
  const Value source = ir::source_of(divisor);
  if (is_op(source, ScalarOp::max)) return is_norm(source->operands[0]);  // Kept from zero.
  if (!source->is<op::Reduce>() || is_extremum(source)) return is_op(source, ScalarOp::sqrt);
  const Value term = ir::source_of(source->operands[0]);
  if (!is_op(term, ScalarOp::exp)) return false;
  const Value exponent = ir::source_of(term->operands[0]);
  return is_op(exponent, ScalarOp::sub) && is_extremum(ir::source_of(exponent->operands[1]));
}

Value simplify_division(Value node, const Users& users, const Precisions& precisions) {
  const Value x = node->operands[0];
  const Value divisor = node->operands[1];
  if (!ir::repeats(divisor) || !x->reads_inputs) return nullptr;
  if (is_norm(divisor)) return ir::mul(x, ir::div(1.0, divisor));
  if (!is_fixed_broadcast(divisor)) return nullptr;
  if (may_regroup(x, divisor)) return scaled(x, ir::div(1.0, divisor), users, precisions);
  const bool requantizes = precisions.quantizes && is_per_channel(divisor);
  return requantizes ? rescaled_sums(x, ir::div(1.0, divisor), users) : nullptr;
}

/// In a half-precision model, adds a quantized layer's bias before its result is rounded.
Value with_bias_first(Value node, const Users& users) {
  const auto sum = with_constant(node, ScalarOp::add);
  if (!sum || !is_op(sum->x, ScalarOp::cast) || !users.is_sole(sum->x)) return nullptr;
  const Value x = sum->x->operands[0];
  const auto corrected = with_constant(x, ScalarOp::add);
  if (!is_scaled_sums(corrected ? corrected->x : x)) return nullptr;
  return ir::cast(shifted(x, ir::cast(sum->c, x->dtype), users), node->dtype);
}

Value simplify_node(const Site& site, const Precisions& precisions) {
  const Value node = site.node;
  if (is_half(node->dtype)) return with_bias_first(node, site.users);
  if (node->dtype != DType::f32 || node->size() == 0) return nullptr;
  if (const auto sum = with_constant(node, ScalarOp::add))
    return shifted(sum->x, sum->c, site.users);
  if (const auto product = with_constant(node, ScalarOp::mul)) {
    return scaled(product->x, product->c, site.users, precisions);
  }
  if (is_op(node, ScalarOp::sub) && node->reads_inputs && is_fixed_broadcast(node->operands[1])) {
    return shifted(node->operands[0], ir::apply(ScalarOp::neg, node->operands[1]), site.users);
  }
  if (is_op(node, ScalarOp::div)) return simplify_division(node, site.users, precisions);
  // GELU divides by the root of 2, where the last bit cannot matter.
  if (is_op(node, ScalarOp::erf) && is_op(node->operands[0], ScalarOp::div)) {
    const auto& quotient = node->operands[0]->operands;
    if (!ir::known_uniform(quotient[1]) || !is_moderate(quotient[1])) return nullptr;
    return ir::apply(ScalarOp::erf, ir::mul(quotient[0], ir::div(1.0, quotient[1])));
  }
  return nullptr;
}

}  // namespace

void simplify(Graph& graph, const PassOptions& options) {
  const Decisions decisions(graph, graph.live_nodes(), options.precision);
  rewrite(graph, [&](const Site& site) {
    return decisions.feeds_decision(site.original) ? nullptr
                                                   : simplify_node(site, options.precision);
  });
}

}  // namespace quench::passes
