#include "import/import.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/work.h"
#include "import/cases.h"
#include "import/input_sizes.h"
#include "import/narrow_types.h"
#include "import/operators.h"
#include "import/scope.h"

namespace quench {
namespace {

using importer::Import;
using importer::Item;

Value output_value(ControlFlow& flow, const onnx::ValueInfo& declared, const Item& given) {
  const Item item = with_usual_rank(flow, given, fmt::format("output \"{}\"", declared.name));
  if (item.tensor == nullptr) {
    fail("output \"{}\" is not a tensor. Sequences and optionals are supported only inside a model",
         declared.name);
  }
  const DType dtype = onnx::is_known(declared.dtype) ? declared.dtype : item.dtype;
  return importer::encode(item.tensor, dtype, {.saturate = false});
}

/// Nothing in a decoder need relate the lengths of two layers' caches, yet caches that grow alike
/// are equally long. With one symbol for them, the layers share their kernels.
void assume_equal_lengths(Graph& graph, const std::map<std::string, std::string>& state) {
  std::vector<std::pair<Expr, Expr>> lengths;  // Before a step and after it.
  for (const Port& output : graph.outputs) {
    if (!state.contains(output.name)) continue;
    const auto input = std::ranges::find(graph.inputs, state.at(output.name), &Port::name);
    if (input == graph.inputs.end() || input->value->rank() != output.value->rank()) continue;
    for (int axis = 0; axis < output.value->rank(); ++axis) {
      const Expr& before = input->value->shape[axis];
      const Expr& after = output.value->shape[axis];
      const Atom* own = before.as_atom();
      if (own == nullptr || own->kind != Atom::Kind::symbol || before == after) continue;
      const auto like = std::ranges::find_if(lengths, [&](const auto& other) {
        return other.second == replace(after, [&](const Atom& symbol) {
                 return symbol.id == own->id ? std::optional(other.first) : std::nullopt;
               });
      });
      if (like == lengths.end() || !graph.assume_equal(like->first, before)) {
        lengths.emplace_back(before, after);
      }
    }
  }
}

void import_graph(Import& import, const importer::InputSizes& sizes) {
  const onnx::Graph& source = import.model.graph;
  const importer::Items outputs =
      importer::Scope(import).run(source, sizes.declare(import.flow.graph));
  for (size_t i = 0; i < outputs.size(); ++i) {
    import.flow.graph.outputs.push_back(
        {source.outputs[i].name, output_value(import.flow, source.outputs[i], outputs[i])});
  }
  assume_equal_lengths(import.flow.graph, import.options.state);
}

int64_t count_nodes(const onnx::Graph& graph) {
  int64_t count = std::ssize(graph.nodes);
  for (const onnx::Node& node : graph.nodes) {
    for (const onnx::Attribute& attribute : node.attributes) {
      for (const onnx::Graph& subgraph : attribute.graphs) count += count_nodes(subgraph);
    }
  }
  return count;
}

std::unique_ptr<ControlFlow> import_until_settled(const onnx::Model& model,
                                                  const ImportOptions& options) {
  importer::InputSizes sizes(model.graph, options);
  // Each round but the last removes a symbol, or raises a hint.
  while (true) {
    auto flow = std::make_unique<ControlFlow>();
    Import import{model, *flow, options};
    try {
      import_graph(import, sizes);
      if (!import.met_unsupported_operator && !sizes.learn_from(flow->graph)) return flow;
    } catch (const Error&) {
      // The node may have needed a size that the nodes before it have shown to be fixed.
      if (!import.met_unsupported_operator && !sizes.learn_from(flow->graph)) throw;
    }
    if (import.met_unsupported_operator) {
      throw Error(importer::describe_unsupported_operators(model));
    }
  }
}

}  // namespace

std::unique_ptr<ControlFlow> import_model(const onnx::Model& model, const ImportOptions& options) {
  if (model.graph.outputs.empty()) fail("the model has no outputs");
  int64_t nodes = count_nodes(model.graph);
  for (const onnx::Function& function : model.functions) nodes += count_nodes(function.body);
  const int64_t steps = limits::steps + limits::import_steps_per_node * nodes;
  std::unique_ptr<ControlFlow> flow;
  if (!finishes_within(steps, [&] { flow = import_until_settled(model, options); })) {
    fail(
        "the model expands beyond the limit for its {} nodes, which is {} steps of work. Look for "
        "deeply nested functions or short loops, and inline the functions with onnx.inliner",
        nodes, steps);
  }
  return flow;
}

}  // namespace quench
