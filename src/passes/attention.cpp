#include <cmath>

#include "ir/recipes.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

using ir::is_op;

constexpr int64_t largest_head = 256;
/// Bounds the search: no spelling has more steps between the product and the softmax.
constexpr int longest_score_chain = 12;

/// Looks through what changes neither the order of the elements nor, but for rounding, their value.
Value peel(Value value) {
  while (true) {
    const bool reshapes = value->is<op::Reindex>() && ir::is_reshape(value);
    const bool converts = is_op(value, ScalarOp::cast) && is_float(value->dtype) &&
                          is_float(value->operands[0]->dtype);
    if (!reshapes && !converts) return value;
    value = value->operands[0];
  }
}

bool is_uniformly(Value value, double number) {
  const auto uniform = ir::known_uniform(value);
  return uniform && to_double(*uniform) == number;
}

/// The attention primitive ignores q and k under such a bias, even once it has been scaled. So the
/// scale need not know of the mask.
bool absorbs_scores(Value mask) {
  const auto uniform = ir::known_uniform(mask);
  return uniform && to_double(*uniform) < -1e38;
}

/// Whether `spread` is a reduction of each row of `rows`, broadcast back along the row.
bool is_row_statistic(Value spread, ReduceOp combine, Value rows, const Expr& length) {
  const Value total = ir::source_of(spread);
  const auto* reduce = total->as<op::Reduce>();
  if (reduce == nullptr || reduce->combine != combine || ir::is_guarded(spread) ||
      peel(total->operands[0]) != peel(rows) || total->size() * length != spread->size()) {
    return false;
  }
  const Expr position = flatten(variables_over(spread->shape), spread->shape);
  return ir::address_of(spread) == floor_div(position, length);
}

/// The operand of a softmax over rows of this length.
Value softmax_operand(Value weights, const Expr& length) {
  if (!is_op(weights, ScalarOp::div)) return nullptr;
  const Value powers = peel(weights->operands[0]);
  if (!is_op(powers, ScalarOp::exp) ||
      !is_row_statistic(weights->operands[1], ReduceOp::sum, powers, length)) {
    return nullptr;
  }
  const Value shifted = peel(powers->operands[0]);
  const bool is_stabilised =
      is_op(shifted, ScalarOp::sub) &&
      is_row_statistic(shifted->operands[1], ReduceOp::max, shifted->operands[0], length);
  return is_stabilised ? shifted->operands[0] : shifted;
}

/// dot * scale + bias
struct Scores {
  Value dot = nullptr;
  Value scale = nullptr;
  Value bias = nullptr;
  Value minus_infinity_where = nullptr;
  bool zeroes_nan_rows = false;
};

/// `shape` is that of the weights in the second product, which all is reshaped to.
std::optional<Scores> affine_scores(Value value, const Shape& shape, int steps_left) {
  value = peel(value);
  Graph& graph = *value->graph;
  if (value->is<op::MatMul>()) {
    if (!std::ranges::equal(std::span(value->shape).last(2), std::span(shape).last(2))) return {};
    return Scores{value, ir::full(graph, DType::f32, shape, 1.0),
                  ir::full(graph, DType::f32, shape, 0.0)};
  }
  const auto* pointwise = value->as<op::Pointwise>();
  if (pointwise == nullptr || steps_left == 0 || value->operands.size() < 2) return std::nullopt;
  const ScalarOp op = pointwise->scalar;
  const size_t first = value->operands.size() - 2;
  for (size_t side = 0; side < 2; ++side) {
    auto scores = affine_scores(value->operands[first + side], shape, steps_left - 1);
    if (!scores) continue;
    const Value other = ir::cast(ir::reshape(value->operands[first + 1 - side], shape), DType::f32);
    const bool unbiased = is_uniformly(scores->bias, 0);
    if (op == ScalarOp::add || (op == ScalarOp::sub && side == 0)) {
      scores->bias = ir::apply(op, {scores->bias, other});
    } else if (op == ScalarOp::mul || (op == ScalarOp::div && side == 0)) {
      scores->scale = ir::apply(op, {scores->scale, other});
      if (!unbiased) scores->bias = ir::apply(op, {scores->bias, other});
      scores->minus_infinity_where = nullptr;
    } else if (op == ScalarOp::select) {
      const Value condition = ir::reshape(value->operands[0], shape);
      const auto choose = [&](Value kept, ir::Operand masked) {
        return side == 0 ? ir::select(condition, kept, masked)
                         : ir::select(condition, masked, kept);
      };
      if (!absorbs_scores(other)) scores->scale = choose(scores->scale, 0.0);
      scores->bias = choose(scores->bias, other);
      const bool closes = is_uniformly(other, -INFINITY) && side == 1;
      scores->minus_infinity_where = closes ? condition : nullptr;
    } else {
      continue;
    }
    return scores;
  }
  return std::nullopt;
}

bool tests_for_nan(Value condition, Value value) {
  if (!is_op(condition, ScalarOp::bit_not)) return false;
  const Value same = condition->operands[0];
  return is_op(same, ScalarOp::equal) && same->operands[0] == value && same->operands[1] == value;
}

/// The scores behind the weights. Zeroing the weights of rows that were wholly masked is what the
/// attention primitive does anyway.
std::optional<Scores> scores_behind(Value weights, const Shape& shape) {
  weights = peel(weights);
  Value zeroed_where = nullptr;
  bool zeroes_nan = false;
  if (is_op(weights, ScalarOp::select) && is_uniformly(weights->operands[1], 0)) {
    zeroes_nan = tests_for_nan(weights->operands[0], weights->operands[2]);
    if (!zeroes_nan) zeroed_where = ir::reshape(weights->operands[0], shape);
    weights = peel(weights->operands[2]);
  }
  const Value operand = softmax_operand(weights, shape.back());
  if (operand == nullptr) return std::nullopt;
  auto scores = affine_scores(operand, shape, longest_score_chain);
  if (scores) scores->zeroes_nan_rows = zeroes_nan;
  if (scores && zeroed_where != nullptr && zeroed_where != scores->minus_infinity_where) return {};
  return scores;
}

/// A factor far from 1 may be what brings q or k into the range of half.
bool is_far_from_one(Value factor) {
  constexpr double far = 64;
  const Value source = ir::source_of(factor);
  return source->is<op::Constant>() &&
         !ir::test_range(source, {.low = 1 / far, .high = far, .zero_is_below = true}).is_within();
}

/// Takes factors that are the same for all of a head out of `operand` and into `scale`.
Value hoist_scale(Value operand, Value& scale) {
  const Value source = ir::source_of(operand);
  const bool divides = is_op(source, ScalarOp::div);
  if ((!divides && !is_op(source, ScalarOp::mul)) || ir::is_guarded(operand)) return operand;
  const auto seen = [&](size_t side) {
    return ir::reindex(source->operands[side], operand->shape, ir::view_of(operand).index);
  };
  for (size_t side = divides ? 1 : 0; side < 2; ++side) {
    const Value factor = seen(side);
    const std::vector<bool> varies = ir::varying_axes(factor);
    if (factor->reads_inputs || varies.rbegin()[0] || varies.rbegin()[1] || is_far_from_one(factor))
      continue;
    const Value per_head = ir::cast(ir::narrow(factor, varies), DType::f32);
    scale = divides ? ir::div(scale, per_head) : ir::mul(scale, per_head);
    return hoist_scale(seen(1 - side), scale);
  }
  return operand;
}

/// x, if the value is x rounded to FP8 with some scale. Else the value itself.
Value before_fp8(Value value) {
  const Value restored = peel(value);
  if (!is_op(restored, ScalarOp::mul) || !is_op(restored->operands[0], ScalarOp::round_e4m3))
    return value;
  const Value quotient = peel(restored->operands[0]->operands[0]);
  const auto scale = ir::known_uniform(restored->operands[1]);
  const bool undoes =
      scale && is_op(quotient, ScalarOp::div) && ir::known_uniform(quotient->operands[1]) == scale;
  return undoes ? quotient->operands[0] : value;
}

/// For a product of the weights, and of the values with the keys as their last axis.
Value attention_of(Value node, Value weights, Value values, const Precisions& precisions) {
  const Shape& shape = weights->shape;
  // Files round the weights only for the sake of FP8 tensor cores. One pass never has them whole.
  auto scores = scores_behind(precisions.quantizes ? before_fp8(weights) : weights, shape);
  if (!scores) return nullptr;
  const auto is_head_size = [](const Expr& size) {
    return size.is_constant() && size.constant() <= largest_head;
  };
  const Value v = ir::move_axis(values, node->rank() - 1, node->rank() - 2);
  if (!is_head_size(scores->dot->operands[0]->shape.back()) || !is_head_size(v->shape.back())) {
    return nullptr;
  }
  const auto factor = [&](Value operand) {
    Shape batched(shape.begin(), shape.end() - 2);
    batched.insert(batched.end(), operand->shape.end() - 2, operand->shape.end());
    return ir::cast(hoist_scale(ir::reshape(operand, batched), scores->scale), node->dtype);
  };
  const Value q = factor(scores->dot->operands[0]);
  const Value k = factor(scores->dot->operands[1]);
  OriginPtr& origin = node->graph->origin;
  for (const Value part : {scores->dot, peel(weights)}) {
    origin = precisions.stricter(origin, part->origin);
  }
  credit(*node->graph, {scores->dot, peel(weights), node});
  return ir::attention(q, k, v, scores->scale, scores->bias, {scores->zeroes_nan_rows});
}

Value as_attention(Value node, const Precisions& precisions) {
  if (!node->is<op::MatMul>()) return nullptr;
  const Value left = node->operands[0];
  const Value right = node->operands[1];
  if (const Value result = attention_of(node, left, right, precisions)) return result;
  // Convolutional networks keep the channels first, and so write v @ weights^T.
  const Value result = attention_of(node, right, left, precisions);
  return result != nullptr ? ir::move_axis(result, node->rank() - 1, node->rank() - 2) : nullptr;
}

}  // namespace

void recognise_attention(Graph& graph, const PassOptions& options) {
  rewrite(graph, [&](const Site& site) { return as_attention(site.node, options.precision); });
}

}  // namespace quench::passes
