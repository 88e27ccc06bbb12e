#include "ir/symbols.h"

#include <algorithm>

namespace quench::ir {

void for_each_expr(const Node& node, const std::function<void(const Expr&)>& visit) {
  const auto all = [&](const std::vector<Expr>& list) {
    for (const Expr& expr : list) visit(expr);
  };
  all(node.shape);
  if (const auto* sizes = node.as<op::Sizes>()) all(sizes->elements);
  if (const auto* iota = node.as<op::Iota>()) visit(iota->element);
  if (const auto* gather = node.as<op::Gather>()) {
    all(gather->index);
    all(gather->extents);
  }
  if (const auto* scatter = node.as<op::Scatter>()) {
    all(scatter->index);
    all(scatter->extents);
  }
  if (const auto* conv = node.as<op::Conv>()) all(conv->pads);
  if (const auto* view = node.as<op::Reindex>()) {
    all(view->index);
    all(view->guard);
  }
}

void for_each_symbol(const Expr& expr, const std::function<void(int id)>& visit) {
  for_each_atom(expr, [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::symbol) visit(atom.id);
  });
}

int newest_symbol(const Expr& expr) {
  int newest = -1;
  for_each_symbol(expr, [&](int id) { newest = std::max(newest, id); });
  return newest;
}

bool is_set_by_inputs(const Graph& graph, const Expr& expr) {
  // The inputs' symbols are the oldest.
  const int newest = newest_symbol(expr);
  const auto reaches = [&](const Expr& size) { return newest_symbol(size) >= newest; };
  return newest < 0 || std::ranges::any_of(graph.inputs, [&](const Port& input) {
           return std::ranges::any_of(input.value->shape, reaches);
         });
}

}  // namespace quench::ir
