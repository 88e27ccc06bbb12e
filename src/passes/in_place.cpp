#include "passes/in_place.h"

#include <algorithm>
#include <unordered_map>

#include "passes/rewrite.h"

namespace quench {
namespace {

/// For a value that only permutes its source's axes, or adds or drops some of size 1: where each
/// element of the source lies in it.
std::optional<Index> inverse_permutation(Value value) {
  if (ir::is_guarded(value)) return std::nullopt;
  const Index index = ir::view_of(value).index;
  const Shape& shape = ir::source_of(value)->shape;
  Index inverse;
  for (const Expr& variable : variables_over(value->shape)) {
    const auto axis = std::ranges::find(index, variable) - index.begin();
    if (variable != 0 && (axis == std::ssize(index) || shape[axis] != value->shape[inverse.size()]))
      return std::nullopt;
    inverse.push_back(variable == 0 ? 0 : Expr::variable(static_cast<int>(axis), shape[axis]));
  }
  return substitute(index, inverse) == variables_over(shape) ? std::optional(inverse)
                                                             : std::nullopt;
}

/// An output, as writes into an input.
struct Writes {
  /// A node that is part of the output, or all of it, and where its elements lie there.
  struct Part {
    Value node = nullptr;
    Index index;
  };

  std::optional<int> axis;
  op::Scatter scatter;
  std::vector<Value> operands;  ///< The scatter's, after its data.
  std::vector<Part> parts;
  Value data = nullptr;  ///< What the model's own Scatter copies. Null for an append.
};

/// What follows `front` in `whole` along the axis, or null if it does not start so. Exporters may
/// stack several caches, each of which has been appended to. `start` is where both lie.
Value appended(Value whole, Value front, int axis, const Index& start,
               std::vector<Writes::Part>& parts) {
  if (const auto* stack = whole->as<op::Concat>(); stack != nullptr && stack->axis != axis) {
    std::vector<Value> rests;
    Expr offset;
    for (const Value part : whole->operands) {
      const Expr& size = part->shape[stack->axis];
      Index own = start;
      own[stack->axis] = own[stack->axis] + offset;
      rests.push_back(
          appended(part, ir::slice(front, stack->axis, offset, size), axis, own, parts));
      if (rests.back() == nullptr) return nullptr;
      offset = offset + size;
    }
    return ir::concat(rests, stack->axis);
  }
  const Expr& held = front->shape[axis];
  if (!ir::source_of(whole)->is<op::Concat>() || !provably_less(held, whole->shape[axis] + 1) ||
      ir::slice(whole, axis, 0, held) != front) {
    return nullptr;
  }
  if (std::optional<Index> index = inverse_permutation(whole)) {
    std::ranges::transform(*index, start, index->begin(), std::plus());
    parts.push_back({ir::source_of(whole), *index});
  }
  return ir::slice(whole, axis, held, whole->shape[axis] - held);
}

std::optional<Writes> as_append(Value input, Value output, int axis) {
  Writes writes = {.axis = axis};
  const Value rest = appended(output, input, axis, Index(input->rank()), writes.parts);
  if (rest == nullptr) return std::nullopt;
  writes.operands = {rest};
  Index& index = writes.scatter.index = variables_over(rest->shape);
  index[axis] = index[axis] + input->shape[axis];
  // Where a layer's part feeds a later layer's new tokens, its readers cannot wait for the write.
  int newest = -1;
  for (std::vector<Value> pending = {rest}; !pending.empty();) {
    const Value node = pending.back();
    pending.pop_back();
    if (node->id > output->id || node->is<op::Reindex>()) {
      pending.insert(pending.end(), node->operands.begin(), node->operands.end());
    } else {
      newest = std::max(newest, node->id);
    }
  }
  std::erase_if(writes.parts, [&](const Writes::Part& part) { return part.node->id <= newest; });
  return writes;
}

std::optional<Writes> as_scatter(Value input, Value output, std::optional<int> axis) {
  const Value node = ir::source_of(output);
  const auto& scatter = *node->as<op::Scatter>();
  const Value data = node->operands[0];
  // One that combines could not be run again, as profiling does.
  if (ir::source_of(data) != input || scatter.combine) return std::nullopt;
  const std::optional<Index> inverse = inverse_permutation(output);
  Shape added(input->rank());
  if (axis) added[*axis] = output->shape[*axis] - input->shape[*axis];
  if (!inverse || !std::ranges::all_of(added, provably_nonnegative) ||
      ir::reindex(data, output->shape, ir::view_of(output).index) !=
          ir::pad(input, Shape(input->rank()), added)) {
    return std::nullopt;
  }
  return Writes{axis,
                {substitute(*inverse, scatter.index), scatter.extents},
                {node->operands.begin() + 1, node->operands.end()},
                {{node, *inverse}},
                data};
}

std::optional<Writes> find_writes(Value input, Value output) {
  if (input->dtype != output->dtype || input->rank() != output->rank()) return std::nullopt;
  std::optional<int> axis;
  for (int i = 0; i < input->rank(); ++i) {
    if (input->shape[i] == output->shape[i]) continue;
    if (axis) return std::nullopt;
    axis = i;
  }
  if (ir::source_of(output)->is<op::Scatter>()) return as_scatter(input, output, axis);
  return axis ? as_append(input, output, *axis) : std::nullopt;
}

class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(graph) {
    for (const Value node : graph.live_nodes()) {
      for (const Value operand : node->operands) ++uses_[operand];
    }
    for (const Port& output : graph.outputs) ++uses_[output.value];
  }

  /// `input` is a position in the graph. The result lacks the model's own.
  std::optional<InPlaceOutput> add(size_t input, size_t output, bool may_grow) {
    const Value old = graph_.inputs[input].value;
    const Value result = graph_.outputs[output].value;
    if (!may_grow && old->shape != result->shape) return std::nullopt;
    std::optional<Writes> writes = find_writes(old, result);
    // An append leaves the old elements as they are. After a scatter, no one may ask for them.
    if (!writes || (writes->data != nullptr && (uses_[old] > 1 || uses_[writes->data] > 1)) ||
        std::ranges::any_of(writes->parts, [&](auto& p) { return stand_ins_.contains(p.node); })) {
      return std::nullopt;
    }

    graph_.origin = ir::source_of(result)->origin;
    InPlaceOutput found = {.output = output, .axis = writes->axis};
    Value buffer = old;
    if (const std::optional<int> axis = writes->axis) {
      found.length = result->shape[*axis];
      found.needs_zeros = writes->data != nullptr;
      Shape room = old->shape;
      room[*axis] = capacity_for(found.length);
      found.capacity = room[*axis].as_atom()->id;
      buffer = graph_.inputs[input].value = graph_.intern(old->op, old->dtype, room, {});
      stand_ins_[old] = ir::slice(buffer, *axis, 0, old->shape[*axis]);
    }
    writes->scatter.in_place = static_cast<int>(output);
    writes->operands.insert(writes->operands.begin(), buffer);
    const Value updated =
        graph_.intern(writes->scatter, old->dtype, buffer->shape, writes->operands);
    for (const auto& [node, index] : writes->parts) {
      stand_ins_[node] = ir::reindex(updated, node->shape, index);
    }
    graph_.outputs[output].value = updated;
    return found;
  }

  void finish() { substitute_nodes(graph_, stand_ins_); }

 private:
  Expr capacity_for(const Expr& length) {
    const auto known = std::ranges::find(capacities_, length, &std::pair<Expr, Expr>::first);
    if (known != capacities_.end()) return known->second;
    const Range range = {std::clamp<int64_t>(length.range().min, 0, 1), largest_size};
    return capacities_.emplace_back(length, graph_.add_symbol(range, length.hint())).second;
  }

  Graph& graph_;
  std::unordered_map<Value, int> uses_;
  StandIns stand_ins_;
  std::vector<std::pair<Expr, Expr>> capacities_;  ///< Each after its length.
};

/// Whether a slot is an input of the model that nothing reads before the outputs have memory.
bool is_read_last(const host::HostProgram& program, int slot) {
  const auto reads = [&](const host::Part& part) {
    return std::ranges::count(part.inputs, slot) > 0;
  };
  return slot < std::ssize(program.shape_inputs) && !program.shape_inputs[slot] &&
         std::ranges::count_if(program.parts, reads) == 1;
}

}  // namespace

std::optional<CacheUpdate> find_cache_update(Value input, Value output) {
  const std::optional<Writes> writes = find_writes(input, output);
  if (!writes) return std::nullopt;
  const Shape& written = writes->operands[0]->shape;
  if (writes->data == nullptr) return CacheUpdate{writes->axis, written[writes->axis.value()]};
  const auto tokens = std::ranges::find_if(written, [&](const Expr& size) {
    return !size.is_constant() && std::ranges::count(input->shape, size) == 0;
  });
  return CacheUpdate{writes->axis, tokens != written.end() ? *tokens : 1};
}

std::vector<InPlaceOutput> update_in_place(host::Pieces& pieces, size_t outputs,
                                           const std::map<size_t, size_t>& state) {
  host::HostProgram& program = pieces.host_program;
  Graph& graph = *pieces.segments.back().graph;
  const std::vector<int>& slots = program.parts.back().inputs;
  std::optional<Rewriter> rewriter;
  std::vector<InPlaceOutput> found;
  for (size_t output = 0; output < outputs; ++output) {
    const bool is_state = state.contains(output);
    if (!is_state && !ir::source_of(graph.outputs[output].value)->is<op::Scatter>()) continue;
    if (!rewriter) rewriter.emplace(graph);
    for (size_t input = 0; input < slots.size(); ++input) {
      const auto slot = static_cast<size_t>(slots[input]);
      if ((is_state && state.at(output) != slot) || !is_read_last(program, slots[input])) continue;
      if (std::optional<InPlaceOutput> cache = rewriter->add(input, output, is_state)) {
        cache->input = slot;
        found.push_back(*std::move(cache));
        break;
      }
    }
  }
  if (rewriter) rewriter->finish();

  program.symbols = graph.symbols;
  program.foreseeable.resize(graph.symbols.size());
  for (const host::Segment& segment : pieces.segments) {
    if (segment.graph) segment.graph->symbols = program.symbols;
  }
  return found;
}

}  // namespace quench
