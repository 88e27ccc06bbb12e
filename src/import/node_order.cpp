#include "import/node_order.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <unordered_map>

#include "base/error.h"
#include "onnx/custom_operators.h"

namespace quench::importer {
namespace {

using Names = std::set<std::string_view>;
/// For each node, the positions of the nodes that it reads.
using Dependencies = std::vector<std::vector<size_t>>;

Names names_read(const onnx::Node& node);

/// Those that it takes from the graphs around it.
Names outer_names(const onnx::Graph& graph) {
  Names names;
  for (const onnx::Node& node : graph.nodes) names.merge(names_read(node));
  for (const onnx::ValueInfo& output : graph.outputs) names.insert(output.name);
  for (const onnx::ValueInfo& input : graph.inputs) names.erase(input.name);
  for (const onnx::Initializer& initializer : graph.initializers) names.erase(initializer.name);
  for (const onnx::Node& node : graph.nodes) {
    for (const std::string& output : node.outputs) names.erase(output);
  }
  return names;
}

Names names_read(const onnx::Node& node) {
  Names names(node.inputs.begin(), node.inputs.end());
  for (const onnx::Attribute& attribute : node.attributes) {
    for (const onnx::Graph& subgraph : attribute.graphs) names.merge(outer_names(subgraph));
  }
  return names;
}

/// The roots and all that they depend on, dependencies first. Without recursion: chains are long.
std::vector<size_t> post_order(const onnx::Graph& graph, const Dependencies& dependencies,
                               const std::vector<size_t>& roots) {
  enum class State : std::uint8_t { unseen, open, done };
  std::vector<State> states(dependencies.size());
  std::vector<size_t> order;
  std::vector<size_t> stack(roots.rbegin(), roots.rend());
  while (!stack.empty()) {
    const size_t node = stack.back();
    if (states[node] != State::unseen) {
      if (states[node] == State::open) order.push_back(node);
      states[node] = State::done;
      stack.pop_back();
      continue;
    }
    states[node] = State::open;
    for (const size_t producer : dependencies[node]) {
      if (states[producer] == State::open) {
        fail("the graph has a cycle through the tensor \"{}\"", graph.nodes[producer].outputs[0]);
      }
      if (states[producer] == State::unseen) stack.push_back(producer);
    }
  }
  return order;
}

}  // namespace

std::vector<const onnx::Node*> needed_nodes(const onnx::Graph& graph) {
  std::unordered_map<std::string_view, size_t> producers;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& output : graph.nodes[i].outputs) {
      if (!output.empty() && !producers.emplace(output, i).second) {
        fail("two nodes produce the tensor \"{}\"", output);
      }
    }
  }
  const auto producers_of = [&](const Names& names) {
    std::vector<size_t> positions;
    for (const std::string_view name : names) {
      if (const auto found = producers.find(name); found != producers.end()) {
        positions.push_back(found->second);
      }
    }
    return positions;
  };
  Dependencies dependencies;
  for (const onnx::Node& node : graph.nodes) dependencies.push_back(producers_of(names_read(node)));
  Names outputs;
  for (const onnx::ValueInfo& output : graph.outputs) outputs.insert(output.name);
  for (const onnx::Node& node : graph.nodes) {
    if (node.op_type != onnx::assertion_operator) continue;
    outputs.insert(node.outputs.begin(), node.outputs.end());
  }

  std::vector<size_t> needed = post_order(graph, dependencies, producers_of(outputs));
  std::ranges::sort(needed);
  std::vector<const onnx::Node*> nodes;
  for (const size_t i : post_order(graph, dependencies, needed)) nodes.push_back(&graph.nodes[i]);
  return nodes;
}

}  // namespace quench::importer
