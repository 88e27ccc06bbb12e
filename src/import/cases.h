#pragma once

#include <quench/errors.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "import/onnx_node.h"

/// Ranks that only a run decides. A value's rank is fixed, so such a tensor is a *choice* between
/// values, and each node that reads it is imported once for each case. Nothing runs until the cases
/// agree in rank again. There they become the sides of one branch.
namespace quench::importer {

struct Case {
  Item item;
  Block needs;  ///< What must be checked if it is computed. It has no actions.
};

struct Choice {
  Expr condition;  ///< 0 or 1.
  Case yes;
  Case no;
  bool usual = false;  ///< The case to insist on where only one can be had.
};

/// 1 where the size is 1, else 0.
Expr is_one(const Expr& size);

/// One side of a condition, imported apart.
struct Side {
  Block block;
  Items outputs;
  std::optional<DetailedError> problem;  ///< Why it could not be imported.
};
Side record_side(ControlFlow& flow, const std::function<Items()>& import, bool may_fail = true);

/// The outputs of whichever side a run takes. One with a problem is refused.
Items join(ControlFlow& flow, const Expr& condition, Side yes, Side no, bool usual);
/// Imports both sides and joins them. The second is the usual one.
Items choose(ControlFlow& flow, const Expr& condition, const std::function<Items()>& yes,
             const std::function<Items()>& no);

using CaseFunction = std::function<Items(Items)>;
/// Calls the function with each combination of the inputs' cases, and joins what it gives.
Items for_each_case(ControlFlow& flow, Items inputs, const CaseFunction& function);
/// The same, but no output is a choice. Where the ranks still differ, the usual case is required.
Items merge_cases(ControlFlow& flow, Items inputs, const CaseFunction& function);
/// Requires the rank that the item has in its usual case. `what` names it.
Item with_usual_rank(ControlFlow& flow, const Item& item, std::string_view what);

/// Lets branches and loops carry items whose ranks vary. Each becomes one tensor for every rank
/// that it may have, with a new first axis whose size is 1 for the true one and 0 for the others.
class Ranks {
 public:
  /// Adds the ranks that the items may have, and makes theirs the usual ones. False if none is new.
  bool widen(const Items& items);
  Items spread(ControlFlow& flow, const Items& items) const;
  /// Undoes `spread`, or with `stacked`, does so for the stacks that a loop has made of its
  /// results.
  Items gather(ControlFlow& flow, const Items& spread, bool stacked = false) const;
  size_t spread_size() const;

 private:
  std::vector<Items> examples_;  ///< For each item, a tensor of each rank. The usual one is first.
};

}  // namespace quench::importer
