#include "passes/boundaries.h"

#include <algorithm>
#include <numeric>

#include "passes/precision.h"

namespace quench {
namespace {

/// A set of slots. Those between which a branch or a loop moves tensors count as one.
class SlotSet {
 public:
  explicit SlotSet(const host::HostProgram& host_program)
      : parents_(host_program.slots.size()), is_marked_(host_program.slots.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
    join(host_program.steps);
  }

  /// Returns whether it is new.
  bool insert(int slot) {
    const bool is_new = !is_marked_[root(slot)];
    is_marked_[root(slot)] = true;
    return is_new;
  }

  /// The positions in the list of those that are in the set.
  std::vector<int> positions_in(const std::vector<int>& slots) {
    std::vector<int> positions;
    for (int i = 0; i < std::ssize(slots); ++i) {
      if (is_marked_[root(slots[i])]) positions.push_back(i);
    }
    return positions;
  }

 private:
  int root(int slot) {
    while (parents_[slot] != slot) slot = parents_[slot] = parents_[parents_[slot]];
    return slot;
  }

  void join(const std::vector<int>& from, const std::vector<int>& to) {
    for (size_t i = 0; i < from.size(); ++i) parents_[root(from[i])] = root(to[i]);
  }

  void join(const host::Statements& steps) {
    for (const host::Statement& step : steps) {
      if (const auto* move = std::get_if<host::Move>(&step.what)) {
        join(move->from, move->to);
      } else if (const auto* branch = std::get_if<host::Branch>(&step.what)) {
        join(branch->yes);
        join(branch->no);
      } else if (const auto* loop = std::get_if<host::Loop>(&step.what)) {
        join(loop->body);
        join(loop->carry.from, loop->carry.to);
        join(loop->layers, loop->stacks);
      }
    }
  }

  std::vector<int> parents_;
  std::vector<bool> is_marked_;
};

/// Backwards from the decisions. A function on the host, such as NMS, is one.
void find_decisions(const host::Pieces& pieces, Precisions& precisions,
                    std::vector<Boundary>& boundaries) {
  SlotSet slots(pieces.host_program);
  for (bool is_first = true, has_grown = true; has_grown; is_first = false) {
    has_grown = false;
    for (size_t i = boundaries.size(); i-- > 0;) {
      const host::Part& part = pieces.host_program.parts[i];
      const Graph* graph = pieces.segments[i].graph.get();
      std::vector<int> outputs = slots.positions_in(part.outputs);
      if (!is_first && outputs == boundaries[i].outputs_feeding_decisions) continue;
      boundaries[i].outputs_feeding_decisions = std::move(outputs);
      precisions.boundary = boundaries[i];
      std::optional<Decisions> decisions;
      if (graph != nullptr) decisions.emplace(*graph, graph->live_nodes(), precisions);
      for (size_t input = 0; input < part.inputs.size(); ++input) {
        if (decisions && !decisions->feeds_decision(graph->inputs[input].value)) continue;
        has_grown |= slots.insert(part.inputs[input]);
      }
    }
  }
}

/// Forwards from what leaves the range of half.
void find_ranges(const host::Pieces& pieces, Precisions& precisions,
                 std::vector<Boundary>& boundaries) {
  SlotSet slots(pieces.host_program);
  for (bool is_first = true, has_grown = true; has_grown; is_first = false) {
    has_grown = false;
    for (size_t i = 0; i < boundaries.size(); ++i) {
      const host::Part& part = pieces.host_program.parts[i];
      const Graph* graph = pieces.segments[i].graph.get();
      std::vector<int> inputs = slots.positions_in(part.inputs);
      if (graph == nullptr || (!is_first && inputs == boundaries[i].inputs_beyond_half)) continue;
      boundaries[i].inputs_beyond_half = std::move(inputs);
      precisions.boundary = boundaries[i];
      const PrecisionPolicy policy(*graph, graph->live_nodes(), precisions);
      for (size_t output = 0; output < part.outputs.size(); ++output) {
        if (!policy.range().is_exceeded_by(graph->outputs[output].value)) continue;
        has_grown |= slots.insert(part.outputs[output]);
      }
    }
  }
}

}  // namespace

std::vector<Boundary> find_boundaries(const host::Pieces& pieces, Precisions precisions) {
  std::vector<Boundary> boundaries(pieces.segments.size());
  if (boundaries.size() == 1) return boundaries;
  find_decisions(pieces, precisions, boundaries);
  if (narrowest_half(precisions)) find_ranges(pieces, precisions, boundaries);
  return boundaries;
}

}  // namespace quench
