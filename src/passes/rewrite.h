#pragma once

#include <functional>
#include <unordered_map>

#include "ir/builder.h"
#include "ir/query.h"

namespace quench {

/// How many nodes and outputs use each value, looking through views.
class Users {
 public:
  void add(Value value, int count) { counts_[ir::source_of(value)] += count; }
  int of(Value value) const {
    const auto found = counts_.find(ir::source_of(value));
    return found == counts_.end() ? 0 : found->second;
  }
  /// True also of the nodes that a rule has only just made.
  bool is_sole(Value value) const { return of(value) <= 1; }

 private:
  std::unordered_map<Value, int> counts_;
};

struct Site {
  Value node;      ///< With its operands already rewritten.
  Value original;  ///< As the pass found it.
  const Users& users;
};

/// Gives a value of the node's type and shape that means the same, or null to keep the node.
using Rule = std::function<Value(const Site&)>;

/// Applies the rule once to each live node, operands first. Dead nodes fall away by themselves,
/// and new nodes take the origin of the one that they replace.
void rewrite(Graph& graph, const Rule& rule);

/// What takes the place of some nodes. A stand-in's own operands are replaced in turn, so it may be
/// made of any nodes that do not depend on the one that it replaces.
using StandIns = std::unordered_map<Value, Value>;
void substitute_nodes(Graph& graph, const StandIns& stand_ins);

/// For a rule whose new nodes do the work of these too, so that a profile still names them.
void credit(Graph& graph, const std::vector<Value>& merged);

}  // namespace quench
