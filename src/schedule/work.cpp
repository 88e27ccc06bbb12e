#include "schedule/work.h"

#include <algorithm>
#include <set>

namespace quench {
namespace {

/// Up to this size a scattered store costs less than another kernel.
constexpr double small_transpose = 1 << 17;

bool is_computed(Value value) { return !value->operands.empty(); }

Traversal own_order(const Shape& shape) {
  return {shape, variables_over(shape), variables_over(shape)};
}

/// The order of the source of a permuting view, if a copy should follow it. It can then join the
/// region that computes the source, as a permuted store.
std::optional<Traversal> source_order(Value value) {
  const Value source = ir::source_of(value);
  if (ir::keeps_order(value) || !is_computed(source) || source->size() != value->size()) return {};
  const Expr address = ir::address_of(value);
  Traversal order = memory_order(value->shape, address);
  const Expr position = flatten(variables_over(order.sizes), order.sizes);
  if (join_digits(substitute(address, order.index)) != position) return std::nullopt;
  const Expr target = flatten(order.index, value->shape);
  const bool coalesced = stride_of(target, static_cast<int>(order.sizes.size()) - 1) == Expr(1);
  if (!coalesced && ir::typical_size(value) > small_transpose) return std::nullopt;
  return order;
}

class WorkList {
 public:
  explicit WorkList(const Storage& storage) : storage_(storage) {}

  void add_node(Value node) {
    if (ir::is_gemm(node)) {
      for (int i = 0; i < 2; ++i) fill(storage_.operand(node, i).place);
    }
    if (!storage_.is_stored(node) || node->is<op::Input>() || node->is<op::Constant>()) return;
    const Place home = storage_.home(node);
    if (has_task(node)) {
      const auto rows = std::span(node->shape).first(node->rank() - 1);
      add({Work::Kind::task, node, home, product(rows), node->shape.back()});
    } else if (const auto* reduce = node->as<op::Reduce>()) {
      const auto columns = std::span(node->operands[0]->shape).last(reduce->axes);
      add({Work::Kind::reduce, node, home, node->size(), product(columns)});
    } else if (const auto* scatter = node->as<op::Scatter>()) {
      // An append is the last part of a concat, and joins its producer as those do.
      if (scatter->in_place && scatter->extents.empty()) {
        return add_copy(node->operands[1], home, scatter->index);
      }
      if (!scatter->in_place) add_copy(node->operands[0], home, variables_over(node->shape));
      add({Work::Kind::scatter, node, home, 1, node->operands[1]->size()});
    } else if (node->is<op::Concat>() && is_best_in_parts(node)) {
      add_parts(node, home);
    } else {
      add({Work::Kind::define, node, home, 1, node->size()});
    }
  }

  /// Sees that a place other than a home gets its value.
  void fill(const Place& place) {
    const Value value = place.value;
    const bool at_home = storage_.is_stored(value) && storage_.home(value) == place;
    const bool is_weight = value->is<op::Constant>() && place.output < 0;
    if (at_home || is_weight || !filled_.insert(place).second) return;
    add_copy(value, place, variables_over(value->shape));
  }

  std::vector<Work> take() { return std::move(list_); }

 private:
  /// Each producer can write its own slice of a concat, which saves a pass over the data. The
  /// alternative, one kernel that evaluates all the parts and selects, suits only a few cheap
  /// parts that would each need a kernel.
  bool is_best_in_parts(Value concat) const {
    constexpr int cheap_selection = 32;
    const auto joins_producer = [&](Value part) {
      const Value source = ir::source_of(part);
      return is_computed(source) && storage_.is_stored(source) && !source->is<op::Concat>() &&
             (ir::keeps_order(part) || source_order(part));
    };
    const auto& parts = concat->operands;
    int cost = 0;
    for (const Value part : parts) cost += storage_.cost(part) + 1;
    const auto like_first = [&](Value part) { return part->size() == parts[0]->size(); };
    return cost > cheap_selection || std::ranges::any_of(parts, joins_producer) ||
           std::ranges::all_of(parts, like_first);
  }

  void add_parts(Value concat, const Place& place) {
    const int axis = concat->as<op::Concat>()->axis;
    Expr start;
    for (const Value part : concat->operands) {
      Index target = variables_over(part->shape);
      target[axis] = target[axis] + start;
      add_copy(part, place, target);
      start = start + part->shape[axis];
    }
  }

  void add_copy(Value value, const Place& place, const Index& target) {
    add({Work::Kind::copy, value, place, 1, value->size(),
         source_order(value).value_or(own_order(value->shape)),
         flatten(target, place.value->shape)});
  }

  void add(Work work) {
    const Expr stored = work.kind == Work::Kind::reduce ? work.rows : work.size();
    if (stored == 0) return;
    Lowering trial(storage_, column_variable + 1, [&](const Place& place, const Expr& offset) {
      work.reads.push_back({place, offset});
      return static_cast<int>(work.reads.size());
    });
    Store store = lower_work(work, trial, row_major_position(work.rows, work.columns));
    work.instructions = static_cast<int>(trial.finish({&store.value}).size());
    if (work.kind == Work::Kind::task) add_task_reads(work);
    list_.push_back(std::move(work));
  }

  void add_task_reads(Work& work) const {
    const Value node = work.value;
    for (size_t i = 0; i < node->operands.size(); ++i) {
      const Value operand = node->operands[i];
      if (ir::is_gemm(node)) {
        work.reads.push_back({storage_.operand(node, static_cast<int>(i)).place, 0});
        continue;
      }
      Lowering(storage_, operand->rank(), [&](const Place& place, const Expr&) {
        work.reads.push_back({place, 0});
        return 0;
      }).evaluate(operand, variables_over(operand->shape));
    }
  }

  const Storage& storage_;
  std::set<Place> filled_;
  std::vector<Work> list_;
};

Store lower_reduction(const Work& work, Lowering& lowering) {
  const Value node = work.value;
  const Value source = node->operands[0];
  const Expr row = Expr::variable(row_variable, work.rows);
  const Expr column = Expr::variable(column_variable, work.columns);
  Index index = unflatten(row, node->shape);
  const Shape reduced(source->shape.begin() + node->rank(), source->shape.end());
  for (const Expr& coordinate : unflatten(column, reduced)) index.push_back(coordinate);
  const int total = lowering.emit({.kind = Instruction::Kind::reduce,
                                   .dtype = working_type(node->dtype),
                                   .operands = {lowering.evaluate(source, index)},
                                   .combine = node->as<op::Reduce>()->combine});
  return {{0, row, {}}, total, true};
}

Store lower_scatter(Value node, Lowering& lowering, const Expr& position) {
  const auto& scatter = *node->as<op::Scatter>();
  const Value updates = node->operands[1];
  const Index index = unflatten(position, updates->shape);
  const Index bound =
      lowering.bind(std::span(node->operands).subspan(2), scatter.extents, index, true);
  const Index target = substitute(scatter.index, bound);
  Access access{0, flatten(target, node->shape), {}};
  for (const Expr& coordinate : target) add_condition(access.guard, coordinate);
  add_condition(access.guard, node->size() - 1);
  return {access, lowering.evaluate(updates, index), false, scatter.combine};
}

}  // namespace

std::vector<Work> list_work(const Graph& graph, const std::vector<Value>& nodes,
                            const Storage& storage) {
  WorkList list(storage);
  for (const Value node : nodes) list.add_node(node);
  for (size_t position = 0; position < graph.outputs.size(); ++position) {
    const Value value = graph.outputs[position].value;
    if (storage.is_copied_by_reader(value)) continue;
    list.fill({value, value->dtype, static_cast<int>(position)});
  }
  return list.take();
}

Store lower_work(const Work& work, Lowering& lowering, const Expr& position) {
  const Value value = work.value;
  switch (work.kind) {
    case Work::Kind::define:
      return {{0, position, {}}, lowering.compute(value, unflatten(position, value->shape))};
    case Work::Kind::copy: {
      const auto index_at = [&](const Expr& element) {
        return substitute(work.order.index, unflatten(element, work.order.sizes));
      };
      // In a slice of a task the position may overshoot, and its digits then do not join again.
      const Expr offset =
          join_digits(substitute(work.offset, index_at(Expr::variable(0, work.size()))));
      return {{0, join_digits(substitute(offset, 0, position)), {}},
              lowering.evaluate(value, index_at(position))};
    }
    case Work::Kind::reduce:
      return lower_reduction(work, lowering);
    case Work::Kind::task:
      return {
          {0, position, {}},
          lowering.emit({.kind = Instruction::Kind::result, .dtype = working_type(value->dtype)})};
    default:
      return lower_scatter(value, lowering, position);
  }
}

}  // namespace quench
