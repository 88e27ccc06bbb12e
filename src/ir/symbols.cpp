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
  return newest_symbol(expr) < graph.input_symbols();
}

bool is_open_ended(const Expr& expr) {
  // Less than the largest size, as solving an equation may have narrowed the range a little.
  constexpr int64_t no_bound = int64_t{1} << 30U;
  bool found = false;
  for_each_atom(expr, [&](const Atom& atom) {
    found |= atom.kind == Atom::Kind::symbol && atom.range.max >= no_bound;
  });
  return found;
}

}  // namespace quench::ir
