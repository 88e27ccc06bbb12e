#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "base/target.h"
#include "ir/query.h"
#include "passes/precision.h"
#include "schedule/schedule.h"

namespace quench {

/// A value in memory, in row-major order. One value may have several places.
struct Place {
  Value value = nullptr;
  DType dtype = DType::f32;
  int output = -1;  ///< The graph output whose buffer it is, if any.

  auto key() const { return std::tuple(value->id, dtype, output); }
  bool operator==(const Place& other) const { return key() == other.key(); }
  bool operator<(const Place& other) const { return key() < other.key(); }
};

/// Where a MatMul or Conv finds an operand. The layout's buffer is not filled in.
struct OperandPlace {
  Place place;
  Strided layout;
};

/// Decides which values are stored. Every other one is recomputed, as a function of its index,
/// wherever it is used. Storing is only an offer: if fusion brings all the readers of a value into
/// the region that computes it, it never reaches memory.
class Storage {
 public:
  Storage(const Graph& graph, const std::vector<Value>& nodes, const PrecisionPolicy& precision,
          const Target& target);

  bool is_stored(Value value) const { return facts_[value].stored; }
  /// Of computing an element from stored values, in additions.
  int cost(Value value) const { return is_stored(value) ? 1 : facts_[value].cost; }
  /// Whether this output is written by the attention that reads it, and is not stored otherwise.
  bool is_copied_by_reader(Value value) const { return facts_[value].copied_by_reader; }
  /// Where readers find a stored value.
  Place home(Value value) const;
  OperandPlace operand(Value product, int position) const;
  const Decisions& decisions() const { return precision_.decisions(); }

 private:
  struct Facts {
    int users = 0;           ///< Distinct nodes and outputs that use it, looking through views.
    double evaluations = 0;  ///< How often each element would be computed if it were not stored.
    bool demanded = false;   ///< Some user needs it in memory.
    bool forbidden = false;  ///< As large as attention's scores, and only there to modify them.
    bool continues = false;  ///< A task or reduction, or the sole use of such: free to fuse there.
    bool slides = false;     ///< A view reads it along diagonals, so lanes share no element.
    bool stored = false;
    bool copied_by_reader = false;
    int cost = 0;          ///< Of computing an element from stored values.
    Value sink = nullptr;  ///< The pointwise node in which all its uses, all pointwise, meet again.
    bool escapes = false;  ///< There is none.
    Value first_user = nullptr;
    bool forks = false;         ///< It has a second user.
    Value stream = nullptr;     ///< A full-sized stored value that computing it reads,
    bool more_streams = false;  ///< and whether there are others.
    int output = -1;
  };

  void count_uses(Value node);
  void note_sink(Value operand, Value user);
  void demand_attention_operand(Value value, bool few_queries);
  void let_attention_copy(Value attention);
  void forbid_scores(Value value, double scores);
  void estimate(Value node);
  bool should_store(Value node) const;

  const PrecisionPolicy& precision_;
  ir::NodeMap<Facts> facts_;
};

/// For a view that shows all of its source, and repeats it only for the heads that share it: where
/// it shows each element for the first time.
std::optional<Guard> first_showing(Value view);

/// Whether the node has a task of its own: a product, a scan, a sort or an NMS.
inline bool has_task(Value node) {
  return ir::is_product(node) || node->is<op::Scan>() || node->is<op::Sort>() ||
         node->is<op::Nms>();
}

}  // namespace quench
