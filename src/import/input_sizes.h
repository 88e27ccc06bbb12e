#pragma once

#include <optional>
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
  /// Solves what it can of the graph's requirements, or else makes the hints meet them. False if
  /// nothing changes.
  bool learn_from(const Graph& graph);

 private:
  struct Input {
    std::string name;
    DType dtype;
    Shape shape;  ///< With a symbol for each dynamic axis.
  };

  Expr add_axis(const AxisRange& range);
  /// With the symbols' present ranges, and each solved one replaced once.
  Expr substituted(const Expr& size) const;
  Expr solved(const Expr& size);
  bool solve(const Expr& zero);
  void narrow(const Expr& size, Range allowed);
  bool raise_hints(const Graph& graph);

  bool may_assume_;
  std::vector<Input> inputs_;
  std::vector<AxisRange> ranges_;  ///< By symbol.
  /// By symbol. While equations are being solved, one may have symbols that were solved after it.
  std::vector<std::optional<Expr>> solutions_;
  std::vector<int> solved_symbols_;     ///< In order.
  std::vector<Requirement> equations_;  ///< Those that were solved.
};

}  // namespace quench::importer
