#pragma once

#include <vector>

#include "ir/query.h"
#include "passes/decisions.h"
#include "passes/product_math.h"
#include "passes/ranges.h"
#include "passes/requested_precision.h"

namespace quench {

/// Half is a storage format: this says which values may be stored in it, should they be stored at
/// all, and how each product multiplies.
class PrecisionPolicy {
 public:
  PrecisionPolicy(const Graph& graph, const std::vector<Value>& nodes, Precisions precisions);

  DType storage_type(Value value) const;
  Math math(Value product) const;
  const HalfRange& range() const { return range_; }
  const Decisions& decisions() const { return decisions_; }

 private:
  struct Facts {
    bool beyond_half = false;    ///< May leave half's range, or needs more digits than it has.
    bool scaled_down = false;    ///< Beyond half only for the tiny constants in it.
    bool sensitive = false;      ///< Feeds an angle or an index, where small errors become large.
    bool statistic = false;      ///< A reduction, or made of such alone.
    bool repeated = false;       ///< Broadcast, and so small enough to be wide at no cost.
    bool kept_wide = false;      ///< Was asked to be float32, or only moves what was.
    bool is_used_whole = false;  ///< Something other than a sum reads it.
    bool is_normalised = false;  ///< A norm's or a bounded function's result, but for constants.
    bool long_sum = false;       ///< Accumulates many terms, or only moves what does.
    bool carries_input = false;  ///< May be as large as a float32 input, through no product.
    bool is_mask = false;  ///< Goes into attention's bias, so an input may be the least float.
    std::optional<Math> code_math;
    std::optional<DType> codes;  ///< The type in which a product of codes reads it.
  };

  bool normalises(Value node) const;
  bool scales_sums(Value node) const;
  bool is_statistic(Value node) const;
  bool is_normalised(Value node) const;
  bool is_beyond_half(Value node) const;
  bool is_scaled_down(Value node) const;
  bool is_kept_wide(Value node) const;
  bool carries_input(Value node) const;
  bool needs_range(Value factor) const;
  void mark_operands(Value node);

  Precisions precisions_;
  std::optional<DType> half_;  ///< The one whose range counts.
  Decisions decisions_;
  HalfRange range_;
  ir::NodeMap<Facts> facts_;
};

}  // namespace quench
