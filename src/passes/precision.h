#pragma once

#include <vector>

#include "ir/query.h"
#include "schedule/schedule.h"

namespace quench {

/// Half is a storage format: this says which values may be stored in it, should they be stored at
/// all, and how each product multiplies.
class PrecisionPolicy {
 public:
  PrecisionPolicy(const Graph& graph, const std::vector<Value>& nodes, Precision precision);

  DType storage_type(Value value) const;
  Math math(Value product) const;

 private:
  struct Facts {
    bool beyond_half = false;  ///< May leave half's range, or needs more digits than it has.
    bool sensitive = false;    ///< Feeds an angle or an index, where small errors become large.
    bool statistic = false;    ///< A reduction, or made of such alone.
    bool repeated = false;     ///< Broadcast, and so small enough to be wide at no cost.
  };

  bool normalises(Value node) const;
  bool is_statistic(Value node) const;
  bool is_beyond_half(Value node) const;
  void mark_operands(Value node);

  Precision precision_;
  DType narrow_;
  ir::NodeMap<Facts> facts_;
};

DType operand_type(Math math);

}  // namespace quench
