// [resize(x) y] [W; V]  ->  resize(x W) + y V. A product treats all pixels alike, and a resize all
// channels, so the product can run on the few pixels. The large tensor is then never stored.

#include <algorithm>
#include <utility>

#include "passes/codes.h"
#include "passes/decisions.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// Of a trilinear interpolation, and then some.
constexpr int deepest_resampling = 10;

bool is_same_in_all_channels(Value value) { return !ir::varying_axes(value).back(); }

/// Whether the view only picks pixels: it has all the channels of its source, in their order.
bool picks_pixels(Value view) {
  const auto* reindex = view->as<op::Reindex>();
  if (reindex == nullptr || reindex->index.empty() || !reindex->guard.empty() ||
      view->operands[0]->shape.back() != view->shape.back()) {
    return false;
  }
  const int last = view->rank() - 1;
  return reindex->index.back() == variables_over(view->shape).back() &&
         std::none_of(reindex->index.begin(), reindex->index.end() - 1,
                      [&](const Expr& coordinate) { return coordinate.uses(last); });
}

/// Whether this operand of a step of a resampling is a weight or a condition.
bool is_coefficient(Value step, size_t position) {
  return ir::is_op(step, ScalarOp::select)
             ? position == 0
             : ir::is_op(step, ScalarOp::mul) && is_same_in_all_channels(step->operands[position]);
}

/// The smaller tensor, if each pixel of the value is a weighted sum of some of its pixels.
Value resampled_from(Value value, int depth = deepest_resampling) {
  if (depth == 0) return nullptr;
  if (picks_pixels(value)) {
    const Value source = value->operands[0];
    return 2 * ir::typical_size(source) <= ir::typical_size(value)
               ? source
               : resampled_from(source, depth - 1);
  }
  if (!ir::is_any_op(value, {ScalarOp::add, ScalarOp::mul, ScalarOp::select, ScalarOp::cast})) {
    return nullptr;
  }
  Value source = nullptr;
  for (size_t i = 0; i < value->operands.size(); ++i) {
    const Value operand = value->operands[i];
    if (is_coefficient(value, i) && is_same_in_all_channels(operand)) continue;
    const Value found = is_float(operand->dtype) ? resampled_from(operand, depth - 1) : nullptr;
    const bool is_linear =
        source == nullptr || (source == found && !ir::is_op(value, ScalarOp::mul));
    if (found == nullptr || is_coefficient(value, i) || !is_linear) return nullptr;
    source = found;
  }
  return source;
}

/// The same resampling of `replacement`, which has other channels than `source`.
Value resample_like(Value value, Value source, Value replacement) {
  if (value == source) return replacement;
  Shape shape = value->shape;
  shape.back() = replacement->shape.back();
  if (value->is<op::Reindex>()) {
    Index index = ir::view_of(value).index;
    index.back() = variables_over(shape).back();
    return ir::reindex(resample_like(value->operands[0], source, replacement), shape, index);
  }
  std::vector<ir::Operand> operands;
  for (size_t i = 0; i < value->operands.size(); ++i) {
    const Value operand = value->operands[i];
    operands.emplace_back(is_coefficient(value, i)
                              ? ir::broadcast_to(ir::slice(operand, value->rank() - 1, 0, 1), shape)
                              : resample_like(operand, source, replacement));
  }
  const ScalarOp op = value->as<op::Pointwise>()->scalar;
  return op == ScalarOp::cast ? ir::cast(operands[0].value, value->dtype) : ir::apply(op, operands);
}

/// With any number of leading axes.
Value times(Value x, Value weights) {
  Shape shape = x->shape;
  const Value rows =
      ir::reshape(x, {product(std::span(shape).first(shape.size() - 1)), shape.back()});
  shape.back() = weights->shape[0];
  return ir::reshape(ir::matmul_transposed(rows, weights), shape);
}

Value multiply_first(Value node, const Users& users, const Target& target) {
  const Value input = node->operands[0];
  const Value weights = node->operands[1];
  const Value whole = ir::source_of(input);
  const auto* concat = whole->as<op::Concat>();
  const bool has_parts = concat != nullptr && concat->axis == whole->rank() - 1 &&
                         ir::is_reshape(input) && whole->shape.back() == input->shape.back();
  if (!users.is_sole(input) && !picks_pixels(input)) return nullptr;
  if (has_parts && !users.is_sole(whole)) return nullptr;

  std::vector<Value> kept;
  std::vector<Value> kept_weights;
  Value sum = nullptr;
  int64_t first = 0;
  for (const Value part : has_parts ? whole->operands : std::vector{input}) {
    if (!part->shape.back().is_constant()) return nullptr;
    const int64_t channels = part->shape.back().constant();
    const Value own = ir::slice(weights, 1, std::exchange(first, first + channels), channels);
    // With far more results than channels, resampling those would cost more than it saves.
    const Value source =
        2 * channels >= node->shape[1].constant() && channels % target.channel_multiple == 0
            ? resampled_from(part)
            : nullptr;
    if (source == nullptr || source->dtype != node->dtype || !source->reads_inputs) {
      kept.push_back(part);
      kept_weights.push_back(own);
      continue;
    }
    const Value term = ir::reshape(resample_like(part, source, times(source, own)), node->shape);
    sum = sum != nullptr ? ir::add(sum, term) : term;
  }
  if (sum == nullptr || kept.empty()) return sum;
  const Value rest = times(ir::concat(kept, whole->rank() - 1), ir::concat(kept_weights, 1));
  return ir::add(ir::reshape(rest, node->shape), sum);
}

}  // namespace

void multiply_before_resampling(Graph& graph, const PassOptions& options) {
  const Decisions decisions(graph, graph.live_nodes(), options.precision);
  rewrite(graph, [&](const Site& site) -> Value {
    const Value node = site.node;
    const bool is_plain = node->is<op::MatMul>() && node->rank() == 2 && node->reads_inputs &&
                          node->operands[1]->is_fixed() && !multiplies_codes(node) &&
                          options.precision.pinned(node->origin) == NodePrecision();
    if (!is_plain || decisions.feeds_decision(site.original)) return nullptr;
    return multiply_first(node, site.users, options.target);
  });
}

}  // namespace quench::passes
