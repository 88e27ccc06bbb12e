#include "passes/rewrite.h"

#include <algorithm>

#include "base/error.h"

namespace quench {
namespace {

ir::NodeMap<int> count_users(const Graph& graph, const std::vector<Value>& nodes) {
  ir::NodeMap<int> counts(graph);
  for (const Port& output : graph.outputs) ++counts[output.value];
  std::for_each(nodes.rbegin(), nodes.rend(), [&](Value node) {
    for (const Value operand : node->operands) {
      counts[operand] += node->is<op::Reindex>() ? counts[node] : 1;
    }
  });
  return counts;
}

Value substituted(Value node, const StandIns& stand_ins, StandIns& results) {
  if (const auto done = results.find(node); done != results.end()) return done->second;
  if (const auto other = stand_ins.find(node); other != stand_ins.end()) {
    const Value result = substituted(other->second, stand_ins, results);
    return results[node] = result;
  }
  std::vector<Value> operands;
  for (const Value operand : node->operands) {
    operands.push_back(substituted(operand, stand_ins, results));
  }
  node->graph->origin = node->origin;
  const Value result = ir::rebuild(node, operands);
  // Sizes that only a requirement makes equal keep their spelling.
  return results[node] = ir::reindex(result, node->shape, variables_over(node->shape));
}

}  // namespace

void substitute_nodes(Graph& graph, const StandIns& stand_ins) {
  StandIns results;
  // In order, to keep the recursion shallow.
  for (const Value node : graph.live_nodes()) substituted(node, stand_ins, results);
  for (Port& output : graph.outputs) output.value = results.at(output.value);
  graph.origin = nullptr;
}

void credit(Graph& graph, const std::vector<Value>& merged) {
  if (!graph.origin) return;
  Origin origin = *graph.origin;
  for (const Value value : merged) {
    if (value->origin) origin.merged.push_back(value->origin);
  }
  graph.origin = std::make_shared<const Origin>(std::move(origin));
}

void rewrite(Graph& graph, const Rule& rule) {
  const std::vector<Value> nodes = graph.live_nodes();
  const ir::NodeMap<int> counts = count_users(graph, nodes);
  ir::NodeMap<Value> replacements(graph);
  Users users;
  for (const Value original : nodes) {
    graph.origin = original->origin;
    std::vector<Value> operands;
    operands.reserve(original->operands.size());
    for (const Value operand : original->operands) operands.push_back(replacements[operand]);

    Value node = ir::rebuild(original, operands);
    if (const Value better = rule({node, original, users})) node = better;
    ensure(node->dtype == original->dtype && node->rank() == original->rank(),
           "a rewrite keeps the type and rank");
    // Sizes that only a requirement makes equal keep their spelling.
    if (node->shape != original->shape) {
      node = ir::reindex(node, original->shape, variables_over(original->shape));
    }
    replacements[original] = node;

    const bool counted =
        original->is<op::Reindex>() && ir::source_of(node) == ir::source_of(operands[0]);
    if (!counted) users.add(node, counts[original]);
  }
  graph.origin = nullptr;
  for (Port& output : graph.outputs) output.value = replacements[output.value];
}

}  // namespace quench
