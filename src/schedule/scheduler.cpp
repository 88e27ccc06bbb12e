// Turns fused groups into regions and buffers.

#include "schedule/scheduler.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "ir/builder.h"
#include "schedule/fusion.h"
#include "schedule/index_bounds.h"

namespace quench {
namespace {

template <typename T>
void add_once(std::vector<T>& list, const T& item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

std::string kind_of(const Group& group) {
  const Value first = group.members[0].work->value;
  if (group.kind == Work::Kind::reduce) return "reduce";
  if (group.kind == Work::Kind::scatter) return "scatter";
  if (group.kind != Work::Kind::task) return "pointwise";
  if (first->is<op::MatMul>() || first->is<op::PackedMatMul>()) return "matmul";
  if (first->is<op::Conv>()) return "conv";
  if (first->is<op::Attention>()) return "attention";
  if (first->is<op::Nms>()) return "nms";
  return first->is<op::Scan>() ? "scan" : "sort";
}

/// The places that some group reads and another writes.
std::set<Place> shared_places(const std::vector<Group>& groups) {
  std::set<Place> shared;
  for (const Group& group : groups) {
    std::set<Place> own;
    for (const Group::Member& member : group.members) {
      for (const Work::Read& read : member.work->reads) {
        if (!own.contains(read.place)) shared.insert(read.place);
      }
      own.insert(member.work->place);
    }
  }
  return shared;
}

class Assembler {
 public:
  Assembler(const Graph& graph, const PrecisionPolicy& precision, const Storage& storage)
      : precision_(precision), storage_(storage), may_assume_(graph.may_assume) {
    schedule_.symbols = graph.symbols;
    schedule_.requirements = graph.requirements;
    for (const auto& [name, value] : graph.inputs) {
      schedule_.inputs.push_back({name, value->dtype, value->shape});
      buffer_of({value, value->dtype});
    }
    for (const auto& [name, value] : graph.outputs) {
      buffer_of({value, value->dtype, static_cast<int>(schedule_.outputs.size())});
      schedule_.outputs.push_back({name, value->dtype, value->shape});
    }
  }

  void add(const Group& group, const std::set<Place>& shared) {
    region_ = {.after = group.after, .kind = kind_of(group)};
    extents_ = {group.rows * group.columns, group.rows};
    if (group.kind == Work::Kind::task) region_.task = task_of(group.members[0].work->value);
    region_.body = body_of(group, shared);
    for (const Group::Member& member : group.members) add_origins(member.work->value, true);
    visited_.clear();
    const auto fits = [&](const Expr& bound) { return is_narrow(bound); };
    region_.wide_indices = !std::ranges::all_of(extents_, fits) ||
                           !std::ranges::all_of(intermediate_bounds(region_, extents_), fits);
    schedule_.regions.push_back(std::move(region_));
  }

  Schedule take() { return std::move(schedule_); }

 private:
  int buffer_of(const Place& place) {
    const auto [found, added] = buffers_.emplace(place, static_cast<int>(buffers_.size()));
    if (!added) return found->second;
    const Value value = place.value;
    Buffer buffer{.dtype = place.dtype, .size = value->size(), .origin = value->origin};
    if (value->rank() > 0 && value->shape.back().is_constant()) {
      buffer.row_size = value->shape.back().constant();
    }
    if (place.output >= 0) {
      buffer.kind = Buffer::Kind::output;
      buffer.position = place.output;
    } else if (value->is<op::Input>() && place.dtype == value->dtype) {
      buffer.kind = Buffer::Kind::input;
      buffer.position = value->as<op::Input>()->position;
    } else if (const auto* constant = value->as<op::Constant>()) {
      buffer.kind = Buffer::Kind::constant;
      buffer.constant = constant->peek();
      if (constant->recipe() != nullptr) buffer.recipe = ir::cast(constant->recipe(), place.dtype);
    }
    schedule_.buffers.push_back(std::move(buffer));
    return found->second;
  }

  int use(const Place& place, std::vector<int>& uses) {
    const int buffer = buffer_of(place);
    add_once(uses, buffer);
    extents_.push_back(place.value->size());
    return buffer;
  }

  Lowering new_lowering(int loop_variables) {
    return {storage_, loop_variables,
            [this](const Place& place, const Expr&) { return use(place, region_.reads); }};
  }

  std::vector<Instruction> finish(const Lowering& lowering, const std::vector<int*>& results) {
    extents_.insert(extents_.end(), lowering.extents().begin(), lowering.extents().end());
    return lowering.finish(results);
  }

  /// Readers in the same region see a value in float32, unless they must agree with those that load
  /// it or with the model's own type.
  DType type_seen_by_readers(const Work& work, bool is_written) const {
    const Decisions& decisions = precision_.decisions();
    if (decisions.feeds_decision(work.value)) return work.value->dtype;
    return is_written && decisions.is_exact(work.value) ? work.place.dtype : DType::f32;
  }

  Body body_of(const Group& group, const std::set<Place>& shared) {
    Body body{group.rows, group.columns};
    Lowering lowering = new_lowering(column_variable + 1);
    for (const auto& [work, per_row, part] : group.members) {
      const Embedding where =
          part.value_or(Embedding{per_row ? Expr::variable(row_variable, group.rows)
                                          : row_major_position(group.rows, group.columns)});
      lowering.restrict_loads(where.is_paired ? Guard() : where.guard);
      lowering.allow_partners(where.may_read_partners());
      Store store = lower_work(*work, lowering, where.position);
      for (const Expr& condition : where.guard) add_condition(store.access.guard, condition);
      const bool is_written =
          !work->defines() || work->place.output >= 0 || shared.contains(work->place);
      if (work->defines()) {
        const DType seen_as = type_seen_by_readers(*work, is_written);
        if (is_half(seen_as)) store.value = lowering.rounded(store.value, seen_as);
        lowering.define(work->value, store.value);
      }
      if (!is_written) continue;
      store.per_row = per_row;
      store.access.buffer = use(work->place, region_.writes);
      body.stores.push_back(std::move(store));
    }
    std::vector<int*> results;
    for (Store& store : body.stores) results.push_back(&store.value);
    body.code = finish(lowering, results);
    return body;
  }

  Function function_of(Value value, const Shape& shape, const Index& index) {
    Lowering lowering = new_lowering(static_cast<int>(shape.size()));
    int result = lowering.evaluate(value, index);
    Function function{shape, finish(lowering, {&result})};
    // Only an unused bind can come after the result.
    function.code.resize(result + 1);
    return function;
  }

  Function function_of(Value value) {
    return function_of(value, value->shape, variables_over(value->shape));
  }

  Function rows_of(Value value) {
    const Shape leading(value->shape.begin(), value->shape.end() - 1);
    const Shape shape = {product(leading), value->shape.back()};
    Index index = unflatten(Expr::variable(row_variable, shape[0]), leading);
    index.push_back(Expr::variable(column_variable, shape[1]));
    return function_of(value, shape, index);
  }

  Strided operand_of(Value product, int position) {
    auto [place, layout] = storage_.operand(product, position);
    layout.buffer = use(place, region_.reads);
    return layout;
  }

  MatMulTask packed_task(Value node, const op::PackedMatMul& op, Math math) {
    const auto buffer = [&](int position) { return operand_of(node, position).buffer; };
    const Expr& depth = node->operands[0]->shape[1];
    const Strided a = operand_of(node, 0);
    const Strided b = {buffer(op.codes), 0, {node->shape[1], depth}, {depth, 1}};
    PackedWeights weights = {op.format, buffer(op.scales), buffer(op.factors)};
    if (!op.format.common_zero) weights.zeros = buffer(op.zeros);
    if (op.format.has_gains) weights.gains = buffer(static_cast<int>(node->operands.size()) - 1);
    return {.a = a, .b = b, .math = math, .packed = weights};
  }

  /// Of an operand of an NMS, with its boxes and classes as one axis.
  Function candidates_of(Value value) {
    const Shape candidates = {value->shape[1], value->shape[2]};
    Shape shape = {value->shape[0], product(candidates)};
    if (value->rank() == 4) shape.push_back(value->shape[3]);
    Index index = variables_over(shape);
    const Index place = unflatten(index[1], candidates);
    index[1] = place[0];
    index.insert(index.begin() + 2, place[1]);
    extents_.push_back(shape[1]);
    return function_of(value, shape, index);
  }

  Task task_of(Value node) {
    const auto& x = node->operands;
    if (const auto* scan = node->as<op::Scan>()) return ScanTask{rows_of(x[0]), scan->combine};
    if (const auto* sort = node->as<op::Sort>()) return SortTask{rows_of(x[0]), sort->descending};
    if (const auto* rule = node->as<op::Nms>()) {
      return NmsTask{candidates_of(x[0]), candidates_of(x[1]), x[0]->shape[2], *rule};
    }
    const Math math = precision_.math(node);
    if (const auto* conv = node->as<op::Conv>()) {
      const bool may_round = precision_.storage_type(node) == operand_type(math, 0);
      return ConvTask{
          operand_of(node, 0), operand_of(node, 1), *conv, node->shape, math, may_round};
    }
    if (node->is<op::MatMul>()) return MatMulTask{operand_of(node, 0), operand_of(node, 1), math};
    if (const auto* packed = node->as<op::PackedMatMul>()) return packed_task(node, *packed, math);
    return AttentionTask{function_of(x[0]),
                         function_of(x[1]),
                         function_of(x[2]),
                         function_of(x[3]),
                         function_of(x[4]),
                         math,
                         node->as<op::Attention>()->zeroes_nan_rows,
                         copy_of(x[1]),
                         copy_of(x[2])};
  }

  std::optional<Access> copy_of(Value operand) {
    const Value cache = ir::source_of(operand);
    if (!storage_.is_copied_by_reader(cache)) return std::nullopt;
    return Access{use(storage_.home(cache), region_.writes), ir::address_of(operand),
                  first_showing(operand).value_or(Guard())};
  }

  void add_origins(Value value, bool is_member) {
    if ((!is_member && storage_.is_stored(value)) || !visited_.insert(value).second) return;
    for (const Value operand : value->operands) add_origins(operand, false);
    const bool is_moved = value->is<op::Reindex>() && !is_member;
    if (value->origin && !is_moved) add_once(region_.origins, value->origin);
  }

  /// Without a profile no size has a bound, so the common case is assumed and checked.
  bool is_narrow(const Expr& extent) {
    if (extent.range().max <= largest_narrow_index || assumed_narrow_.contains(extent)) return true;
    bool unbounded = false;
    for_each_atom(extent, [&](const Atom& atom) {
      unbounded |= atom.kind == Atom::Kind::symbol && atom.range.max > largest_narrow_index;
    });
    if (!may_assume_ || !unbounded || extent.hint() > largest_narrow_index) return false;
    assumed_narrow_.insert(extent);
    schedule_.requirements.push_back({Requirement::Kind::nonnegative,
                                      largest_narrow_index - extent,
                                      true,
                                      "indices were taken to fit in 32 bits",
                                      {}});
    return true;
  }

  const PrecisionPolicy& precision_;
  const Storage& storage_;
  bool may_assume_;
  Schedule schedule_;
  std::map<Place, int> buffers_;
  std::unordered_set<Expr, ExprHash> assumed_narrow_;

  // The region in the making.
  Region region_;
  std::vector<Expr> extents_;
  std::set<Value> visited_;
};

}  // namespace

Schedule make_schedule(const Graph& graph, const Target& target, const Precisions& precision) {
  const std::vector<Value> nodes = graph.live_nodes();
  const PrecisionPolicy policy(graph, nodes, precision);
  const Storage storage(graph, nodes, policy, target);
  const std::vector<Work> work = list_work(graph, nodes, storage);
  const std::vector<Group> groups = fuse(work, target);
  const std::set<Place> shared = shared_places(groups);
  Assembler assembler(graph, policy, storage);
  for (const Group& group : groups) assembler.add(group, shared);
  return assembler.take();
}

}  // namespace quench
