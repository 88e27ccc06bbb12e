#pragma once

#include <vector>

#include "import/import.h"
#include "import/onnx_node.h"

namespace quench::importer {

/// The shapes of a model's inputs, and what has been learned about their dynamic sizes.
///
/// Each dynamic axis starts with a symbol of its own, since exporters' names for them are
/// unreliable. Importing reveals equations between the symbols; once those are solved, importing
/// again gives a graph in which equal sizes are spelled alike.
class InputSizes {
 public:
  InputSizes(const onnx::Graph& model_graph, const ImportOptions& options);

  /// Adds the symbols and the inputs to an empty graph.
  Items declare(Graph& graph) const;
  /// Solves what it can of the graph's requirements. False if that is nothing.
  bool learn_from(const Graph& graph);

 private:
  struct Input {
    std::string name;
    DType dtype;
    Shape shape;  ///< With a symbol for each dynamic axis.
  };

  Expr add_axis(const AxisRange& range);
  Expr solved(const Expr& size) const;
  bool solve(const Expr& zero);
  void narrow(const Expr& size, Range allowed);

  bool may_assume_;
  std::vector<Input> inputs_;
  std::vector<AxisRange> ranges_;       ///< By symbol.
  Shape solutions_;                     ///< By symbol, over the symbols that are not solved.
  std::vector<Requirement> equations_;  ///< Those that were solved.
};

}  // namespace quench::importer
