#pragma once

#include <string>
#include <vector>

#include "cuda/codegen/kernel_writer.h"
#include "cuda/codegen/scalar_graph.h"

namespace quench::cuda {

/// Turns index expressions and guards into nodes of a ScalarGraph.
class IndexLowering {
 public:
  using Id = ScalarGraph::Id;

  IndexLowering(ScalarGraph& graph, KernelWriter& writer) : graph_(graph), writer_(writer) {}

  /// The variable that stands for a node of type index_t. Ids count up from 0.
  Expr variable(Id node, const Expr& extent);
  Expr variable(std::string name, const Expr& extent, ScalarGraph::Needs needs = 0) {
    return variable(graph_.leaf(std::move(name), needs), extent);
  }

  /// An offset or a count, as index_t.
  Id index(const Expr& expr);
  /// Any expression, as long long.
  Id wide_index(const Expr& expr);

  Id holds(const Guard& guard);
  Id both(Id a, Id b);
  Id truth(bool value) { return graph_.leaf(value ? "true" : "false"); }

 private:
  Id polynomial(const Expr& expr, bool wide);
  Id atom(const Atom& atom, bool wide);
  Id condition(const Expr& nonnegative);

  ScalarGraph& graph_;
  KernelWriter& writer_;
  std::vector<Id> variables_;
};

/// The greatest number that divides every term but the constant; 0 for a constant.
int64_t term_divisor(const Expr& expr);

/// An equivalent of `condition >= 0` without a common factor, so that 8 i + 1 < 64 and
/// 8 i + 7 < 64 are spelled alike.
Expr lowest_terms(const Expr& condition);

}  // namespace quench::cuda
