#include "passes/passes.h"
#include "passes/precision.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// Up to here attention is bound by reading the keys.
constexpr int64_t decoding_queries = 8;
/// From here on, for queries and for keys, a pass that rounds them takes less than it saves.
constexpr int64_t long_sequence = 512;

/// For a view of a cache that is appended to in place: the same, with the old tokens taken from the
/// input. The address is the same, but a kernel can see that they need not wait for the new ones.
Value with_old_tokens_apart(Value view) {
  const Value cache = ir::source_of(view);
  const auto* append = cache->as<op::Scatter>();
  if (append == nullptr || !append->in_place || !append->extents.empty() || ir::is_guarded(view)) {
    return view;
  }
  const Shape& added = cache->operands[1]->shape;
  const Index at = variables_over(added);
  const Index index = ir::view_of(view).index;
  for (int axis = 0; axis < std::ssize(added) && std::ssize(added) == cache->rank(); ++axis) {
    const Expr start = append->index[axis] - at[axis];
    Index shifted = at;
    shifted[axis] = append->index[axis];
    if (start == 0 || start.has_variables() || shifted != append->index ||
        !provably_less(index[axis], start + added[axis])) {
      continue;
    }
    const Value both = ir::concat(
        {ir::slice(cache->operands[0], axis, 0, start), ir::slice(cache, axis, start, added[axis])},
        axis);
    return ir::reindex(both, view->shape, index);
  }
  return view;
}

/// Whether the value lies in the caller's memory, whose type no precision changes.
bool is_callers(Value value) {
  const auto is_it = [&](const Port& output) { return output.value == value; };
  return value->is<op::Input>() || ((value->is<op::Concat>() || value->is<op::Scatter>()) &&
                                    std::ranges::any_of(value->graph->outputs, is_it));
}

Value rounded_beforehand(Value operand, DType half) {
  const auto rounded = [&](Value x) { return ir::cast(ir::cast(x, half), DType::f32); };
  if (!ir::repeats(operand)) return rounded(operand);
  return ir::rebuild(operand, {rounded(operand->operands[0])});
}

}  // namespace

void prepare_attention_operands(Graph& graph, const PassOptions& options) {
  if (!options.target.attention_copies_cache) return;
  const std::vector<Value> nodes = graph.live_nodes();
  if (std::ranges::none_of(nodes, &Node::is<op::Attention>)) return;
  const PrecisionPolicy precision(graph, nodes, options.precision);
  rewrite(graph, [&](const Site& site) -> Value {
    if (!site.node->is<op::Attention>()) return nullptr;
    std::vector<Value> operands = site.node->operands;
    const auto scores = std::span(operands[3]->shape).last(2);
    const bool is_long = std::min(scores[0].hint(), scores[1].hint()) >= long_sequence;
    const DType multiplied = operand_type(precision.math(site.original), 0);
    for (int i = 0; i < 3; ++i) {
      if (scores[0].range().max <= decoding_queries) {
        if (i > 0) operands[i] = with_old_tokens_apart(operands[i]);
      } else if (is_long && is_half(multiplied) && operands[i]->dtype == DType::f32 &&
                 is_callers(ir::source_of(site.original->operands[i]))) {
        operands[i] = rounded_beforehand(operands[i], multiplied);
      }
    }
    return ir::rebuild(site.node, operands);
  });
}

}  // namespace quench::passes
