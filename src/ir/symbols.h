#pragma once

#include <functional>

#include "ir/graph.h"

/// Which symbols a node or an expression depends on.
namespace quench::ir {

/// Visits the node's sizes, and each expression that its operation holds.
void for_each_expr(const Node& node, const std::function<void(const Expr&)>& visit);
void for_each_symbol(const Expr& expr, const std::function<void(int id)>& visit);

/// The greatest id of a symbol in it, or -1.
int newest_symbol(const Expr& expr);
/// Whether the shapes of the graph's inputs decide it, rather than what a run finds on its way.
bool is_set_by_inputs(const Graph& graph, const Expr& expr);
/// Whether it has a symbol that no profile bounds.
bool is_open_ended(const Expr& expr);

}  // namespace quench::ir
