// (x V + b) W  ->  x (V W) + b W, where nothing lies between two products and that is less work.

#include "passes/codes.h"
#include "passes/decisions.h"
#include "passes/packed_weights.h"
#include "passes/passes.h"
#include "passes/ranges.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// The weights are multiplied while building, which should not be noticed.
constexpr double most_multiplications = 1 << 27;

bool is_linear_layer(Value node, const Precisions& precisions) {
  return node->is<op::MatMul>() && node->rank() == 2 && node->reads_inputs &&
         node->dtype == DType::f32 && node->operands[1]->is_fixed() && !multiplies_codes(node) &&
         precisions.pinned(node->origin) == NodePrecision() && packed_bits(node->operands[1]) == 0;
}

/// Looks through a reshape that keeps the rows.
Value as_rows(Value value) {
  const Value source = ir::source_of(value);
  const bool keeps_rows =
      ir::is_reshape(value) && source->rank() > 0 && source->shape.back() == value->shape.back();
  return keeps_rows ? source : value;
}

/// The first row of a fixed value whose rows are all alike.
Value common_row(Value value) {
  std::vector<bool> varies = ir::varying_axes(value);
  if (std::find(varies.begin(), varies.end() - 1, true) != varies.end() - 1) return nullptr;
  varies.back() = true;
  const Value row = ir::narrow(value, varies);
  return row->is_fixed() ? ir::reshape(row, {1, row->size()}) : nullptr;
}

Value merged(Value second, const Users& users, const Precisions& precisions) {
  Value first = as_rows(second->operands[0]);
  Value bias = nullptr;
  if (ir::is_op(first, ScalarOp::add) && users.is_sole(first)) {
    bias = common_row(first->operands[1]);
    if (bias == nullptr) return nullptr;
    first = as_rows(first->operands[0]);
  }
  if (!is_linear_layer(first, precisions) || !users.is_sole(first)) return nullptr;
  const Value inner = first->operands[1];
  const Value outer = second->operands[1];
  const double multiplications =
      ir::typical_size(inner) * static_cast<double>(outer->shape[0].constant());
  if (multiplications > most_multiplications ||
      outer->shape[0].constant() * inner->shape[1].constant() >=
          inner->size().constant() + outer->size().constant() ||
      derives_from_tiny_constant(inner) || derives_from_tiny_constant(outer)) {
    return nullptr;
  }
  credit(*second->graph, {first, second});
  const Value product = ir::matmul_transposed(first->operands[0], ir::matmul(outer, inner));
  return bias != nullptr ? ir::add(product, ir::matmul_transposed(bias, outer)) : product;
}

}  // namespace

void merge_linear_layers(Graph& graph, const PassOptions& options) {
  const Decisions decisions(graph, graph.live_nodes(), options.precision);
  rewrite(graph, [&](const Site& site) -> Value {
    if (!is_linear_layer(site.node, options.precision) || decisions.feeds_decision(site.original)) {
      return nullptr;
    }
    return merged(site.node, site.users, options.precision);
  });
}

}  // namespace quench::passes
