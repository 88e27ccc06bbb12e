#pragma once

#include <vector>

#include "ir/query.h"
#include "passes/requested_precision.h"

namespace quench {

/// The values whose last digit can matter. See docs/numerics.md, rules 1 and 2.
///
/// A decision is a comparison, a sort, a rounding or a cast to an integer. Products end the search
/// for what lies ahead of one: they are computed once, and in no fixed order anyway.
class Decisions {
 public:
  Decisions(const Graph& graph, const std::vector<Value>& nodes, const Precisions& precisions);

  /// Such a value is computed as written, and is stored with all the digits of its type.
  bool feeds_decision(Value value) const { return facts_[value].feeds_decision; }
  /// Whether all readers must see the same bits, wherever the value is computed. That goes for
  /// the operand of a minimum or maximum too, so that x - min(x) is never negative.
  bool is_exact(Value value) const { return feeds_decision(value) || facts_[value].feeds_extremum; }
  /// Whether the value is rounded to a byte for a product of codes, which loses far more than any
  /// rewrite does. That is no decision.
  bool quantizes(Value value) const { return facts_[value].quantizes; }

 private:
  struct Facts {
    bool feeds_decision = false;
    bool feeds_extremum = false;
    bool quantizes = false;
    bool has_effect = false;  ///< For a comparison: a result jumps where its outcome changes.
  };

  bool decides(Value node) const;
  void mark_operands(Value node);

  ir::NodeMap<Facts> facts_;
};

/// Whether the node is a minimum or maximum reduction.
bool is_extremum(Value node);

/// Whether the node selects between two formulas of x that agree at the constant with which it
/// compares x, as a leaky ReLU does.
bool is_continuous_select(Value node);

}  // namespace quench
