#include "import/import.h"

#include "base/error.h"
#include "import/input_sizes.h"
#include "import/narrow_types.h"
#include "import/operators.h"
#include "import/scope.h"

namespace quench {
namespace {

using importer::Import;
using importer::Item;

Value output_value(const onnx::ValueInfo& declared, const Item& item) {
  if (item.tensor == nullptr) {
    fail("output \"{}\" is not a tensor. Sequences and optionals are supported only inside a model",
         declared.name);
  }
  const DType dtype = onnx::is_known(declared.dtype) ? declared.dtype : item.dtype;
  return importer::encode(item.tensor, dtype, {.saturate = false});
}

void import_graph(Import& import, const importer::InputSizes& sizes) {
  const onnx::Graph& source = import.model.graph;
  const importer::Items outputs =
      importer::Scope(import).run(source, sizes.declare(import.flow.graph));
  for (size_t i = 0; i < outputs.size(); ++i) {
    import.flow.graph.outputs.push_back(
        {source.outputs[i].name, output_value(source.outputs[i], outputs[i])});
  }
}

}  // namespace

std::unique_ptr<Flow> import_model(const onnx::Model& model, const ImportOptions& options) {
  if (model.graph.outputs.empty()) fail("the model has no outputs");
  importer::InputSizes sizes(model.graph, options);
  // Each round but the last removes a symbol.
  while (true) {
    auto flow = std::make_unique<Flow>();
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

}  // namespace quench
