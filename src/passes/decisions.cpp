#include "passes/decisions.h"

#include <algorithm>
#include <cmath>

#include "ir/builder.h"
#include "passes/codes.h"

namespace quench {
namespace {

using ir::is_op;

/// Bounds the search. No activation has a longer formula.
constexpr int longest_activation = 6;

/// What `node` gives, in float32, where x has this value.
std::optional<float> value_where(Value node, Value x, float value, int depth) {
  if (node == x) return value;
  if (const auto uniform = ir::known_uniform(node)) return to_double(*uniform);
  const auto* pointwise = node->as<op::Pointwise>();
  if (pointwise == nullptr || depth == 0 || !is_float(node->dtype)) return std::nullopt;
  std::vector<Scalar> operands;
  for (const Value operand : node->operands) {
    const auto known =
        is_float(operand->dtype) ? value_where(operand, x, value, depth - 1) : std::nullopt;
    if (known == 0.0F && pointwise->scalar == ScalarOp::mul)
      return 0;  // Whatever the slope of a PRelu is.
    if (known) operands.emplace_back(double{*known});
  }
  if (operands.size() != node->operands.size()) return std::nullopt;
  return to_double(apply_scalar(pointwise->scalar, DType::f32, DType::f32, operands));
}

/// No rounding makes or unmakes a NaN, and one that makes an infinity is an overflow.
bool tests_finiteness(Value comparison) {
  const auto is_infinite = [](Value operand) {
    const auto uniform = ir::known_uniform(operand);
    return uniform && std::isinf(to_double(*uniform));
  };
  return comparison->operands[0] == comparison->operands[1] ||
         std::ranges::any_of(comparison->operands, is_infinite);
}

/// The steps of quantizing that follow the division by the scale.
bool is_quantizing_step(Value node) {
  using enum ScalarOp;
  return ir::is_any_op(node, {round, min, max, add, sub, cast}) && whole_range(node);
}

}  // namespace

bool is_extremum(Value node) {
  const auto* reduce = node->as<op::Reduce>();
  return reduce != nullptr &&
         (reduce->combine == ReduceOp::min || reduce->combine == ReduceOp::max);
}

bool is_continuous_select(Value node) {
  using enum ScalarOp;
  if (!is_op(node, select) || !ir::is_any_op(node->operands[0], {less, less_equal})) return false;
  const std::vector<Value>& sides = node->operands[0]->operands;
  const size_t side = ir::known_uniform(sides[0]) ? 1 : 0;
  const auto threshold = ir::known_uniform(sides[1 - side]);
  if (!threshold) return false;
  const auto at_threshold = [&](Value formula) {
    return value_where(formula, sides[side], static_cast<float>(to_double(*threshold)),
                       longest_activation);
  };
  const std::optional<float> first = at_threshold(node->operands[1]);
  return first && first == at_threshold(node->operands[2]);
}

Decisions::Decisions(const Graph& graph, const std::vector<Value>& nodes,
                     const Precisions& precisions)
    : facts_(graph) {
  for (const Port& output : graph.outputs) facts_[output.value].has_effect = true;
  for (const int position : precisions.boundary.outputs_feeding_decisions) {
    const Value output = graph.outputs[position].value;
    facts_[output].feeds_decision = is_float(output->dtype);
  }
  std::for_each(nodes.rbegin(), nodes.rend(), [&](Value node) {
    facts_[node].quantizes |=
        precisions.quantizes &&
        (is_op(node, ScalarOp::round_e4m3) || (is_quantizing_step(node) && code_type(node)));
    mark_operands(node);
  });
}

bool Decisions::decides(Value node) const {
  using enum ScalarOp;
  if (facts_[node].quantizes) return false;
  if (ir::is_any_op(node, {equal, less, less_equal})) {
    return facts_[node].has_effect && !tests_finiteness(node);
  }
  return node->is<op::Sort>() || node->is<op::Nms>() ||
         ir::is_any_op(node, {floor, ceil, round, round_e4m3, rem}) ||
         (is_op(node, cast) && !is_float(node->dtype));
}

void Decisions::mark_operands(Value node) {
  if (ir::is_product(node)) {
    // Whatever the precision, FP8 is a storage format for the products that read it.
    for (const Value factor :
         {ir::source_of(node->operands[0]), ir::source_of(node->operands[1])}) {
      facts_[factor].quantizes |= is_op(factor, ScalarOp::round_e4m3);
    }
    return;
  }
  const Facts own = facts_[node];
  const bool feeds_decision = own.feeds_decision || decides(node);
  const bool feeds_extremum = is_extremum(node) || (own.feeds_extremum && !node->is<op::Reduce>());
  const bool has_effect = own.feeds_decision || !is_continuous_select(node);
  for (const Value operand : node->operands) {
    Facts& facts = facts_[operand];
    facts.has_effect |= has_effect;
    facts.quantizes |= own.quantizes &&
                       !ir::is_any_op(node, {ScalarOp::round, ScalarOp::round_e4m3}) &&
                       is_quantizing_step(operand);
    if (!is_float(operand->dtype)) continue;
    facts.feeds_decision |= feeds_decision;
    facts.feeds_extremum |= feeds_extremum;
  }
}

}  // namespace quench
