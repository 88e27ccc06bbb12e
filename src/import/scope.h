#pragma once

#include <string_view>
#include <unordered_map>

#include "import/import.h"
#include "import/onnx_node.h"

namespace quench::importer {

/// What all the scopes of one import share.
struct Import {
  const onnx::Model& model;
  ControlFlow& flow;
  const ImportOptions& options;
  bool met_unsupported_operator = false;
  int64_t nodes_imported = 0;
  std::unordered_map<const onnx::Graph*, std::vector<const onnx::Node*>> orders;
};

/// Imports one ONNX graph (the main one, a subgraph or a function's body), and knows its names.
class Scope {
 public:
  /// Of the main graph.
  explicit Scope(Import& import) : Scope(import, import.model.opsets, {}, nullptr, 0) {}

  ControlFlow& flow() const { return import_.flow; }
  Graph& graph() const { return flow().graph; }
  const ImportOptions& options() const { return import_.options; }
  /// See OnnxNode::identity.
  uint64_t identity_of(const onnx::Node& node) const;
  const std::vector<Expr>& trips() const { return trips_; }
  /// The outputs of `body`. Call it once.
  Items run(const onnx::Graph& body, const Items& arguments);
  Items run_nested(const onnx::Node& owner, const onnx::Graph& subgraph, const Items& arguments,
                   const Expr& trip);

 private:
  Scope(Import& import, const onnx::Opsets& opsets, Attributes given, const Scope* outer,
        int depth);

  Item look_up(const std::string& name) const;
  Attributes attributes_of(const onnx::Node& node) const;
  int64_t default_opset() const;
  void import_node(const onnx::Node& node);
  void adapt_inputs(const onnx::Node& node, Items& inputs) const;
  Items outputs_of(const onnx::Node& node, Items inputs);
  Items call(const onnx::Node& caller, const onnx::Function& function, Items arguments,
             Attributes attributes);

  Import& import_;
  const onnx::Opsets& opsets_;
  Attributes given_;  ///< By the caller of the function that this scope is in.
  const Scope* outer_;
  int depth_;
  std::vector<Expr> trips_;
  uint64_t identity_ = 0;  ///< Of the node whose subgraph or function this is.
  std::unordered_map<std::string_view, Item> items_;
  std::unordered_map<std::string_view, const Tensor*> initializers_;
};

}  // namespace quench::importer
