#pragma once

#include <vector>

#include "ir/query.h"
#include "passes/precisions.h"
#include "schedule/schedule.h"

namespace quench {

/// Half is a storage format: this says which values may be stored in it, should they be stored at
/// all, and how each product multiplies.
class PrecisionPolicy {
 public:
  PrecisionPolicy(const Graph& graph, const std::vector<Value>& nodes, Precisions precisions);

  DType storage_type(Value value) const;
  Math math(Value product) const;

 private:
  struct Facts {
    bool beyond_half = false;    ///< May leave half's range, or needs more digits than it has.
    bool sensitive = false;      ///< Feeds an angle or an index, where small errors become large.
    bool statistic = false;      ///< A reduction, or made of such alone.
    bool repeated = false;       ///< Broadcast, and so small enough to be wide at no cost.
    bool kept_wide = false;      ///< Was asked to be float32, or only moves what was.
    bool becomes_codes = false;  ///< An integer product reads it, but for clamps and shifts.
    std::optional<Math> integer_math;
    std::optional<DType> codes;  ///< The type in which an integer product reads it.
  };

  bool normalises(Value node) const;
  bool is_statistic(Value node) const;
  bool is_beyond_half(Value node) const;
  bool is_kept_wide(Value node) const;
  void mark_operands(Value node);

  Precisions precisions_;
  bool uses_f16_;
  ir::NodeMap<Facts> facts_;
};

}  // namespace quench
