// Every stored value is row-major in its own shape. So a layout is chosen by giving a node another
// shape, and putting a view after it that restores the old one.

#include "passes/layout.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

Value seen_through(Value value, const Traversal& order) {
  return ir::reindex(value, order.sizes, order.index);
}

bool is_row_major(const Traversal& order, const Shape& shape) {
  return flatten(order.index, shape) == flatten(variables_over(order.sizes), order.sizes);
}

/// The order of a view's source. If the view only rearranges it, this is the source's own shape.
Traversal order_of(Value view) {
  const Value source = ir::source_of(view);
  const Expr address = ir::address_of(view);
  Traversal order = memory_order(view->shape, address);
  const Expr position = flatten(variables_over(order.sizes), order.sizes);
  if (ir::is_guarded(view) || source->size() != view->size() ||
      join_digits(substitute(address, order.index)) != position) {
    return order;
  }
  const Index digits =
      unflatten(flatten(variables_over(source->shape), source->shape), order.sizes);
  return {source->shape, substitute(order.index, digits), ir::view_of(view).index};
}

/// Which axis of the original shape a digit of a traversal comes from.
int axis_of(const Expr& digit) {
  int axis = 0;
  for_each_atom(digit, [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::variable) axis = atom.id;
  });
  return axis;
}

/// One view for two that follow each other along this axis, and in their source too.
Value rejoined(Value first, Value second, int axis) {
  if (ir::source_of(first) != ir::source_of(second) || ir::is_guarded(first) ||
      ir::is_guarded(second) || !first->is<op::Reindex>() || !second->is<op::Reindex>()) {
    return nullptr;
  }
  Shape shape = first->shape;
  shape[axis] = shape[axis] + second->shape[axis];
  Index index = ir::view_of(first).index;
  for (Expr& coordinate : index) {
    coordinate = substitute(join_digits(coordinate), variables_over(shape));
  }
  Index further = variables_over(second->shape);
  further[axis] = further[axis] + first->shape[axis];
  const auto shows = [&](Value part, const Index& place) {
    return std::ranges::equal(substitute(index, place), ir::view_of(part).index, provably_equal);
  };
  if (!shows(second, further) || !shows(first, variables_over(first->shape))) {
    return nullptr;
  }
  return ir::reindex(ir::source_of(first), shape, index);
}

class LayoutChooser {
 public:
  Value operator()(const Site& site) {
    const Value node = site.node;
    const Value result = node->reads_inputs ? reorder(node) : nullptr;
    const Value source = ir::source_of(result != nullptr ? result : node);
    if (ir::is_product(source) || std::ranges::any_of(source->operands, [&](Value operand) {
          return !ir::is_broadcast(operand) && follows_product(operand);
        })) {
      after_products_.insert(source);
    }
    return result;
  }

 private:
  bool follows_product(Value value) const { return after_products_.contains(ir::source_of(value)); }

  /// The operand whose order to follow: a large one, whose order a product has fixed, and of
  /// those the latest, whose kernel the node can join.
  Value leader(std::span<const Value> operands) const {
    const auto rank = [&](Value operand) {
      const bool whole = !ir::is_broadcast(operand);
      return std::tuple(operand->reads_inputs, whole, follows_product(operand),
                        ir::typical_size(whole ? operand : ir::source_of(operand)),
                        ir::source_of(operand)->id);
    };
    return *std::ranges::max_element(operands, {}, rank);
  }

  Value reorder(Value node) const {
    if (node->size() == 0) return nullptr;
    if (node->is<op::Pointwise>()) return reorder_pointwise(node);
    if (node->is<op::Gather>()) return reorder_gather(node);
    if (node->is<op::Concat>()) return reorder_concat(node);
    const auto* reduce = node->as<op::Reduce>();
    if (reduce == nullptr || !node->operands[0]->is<op::Reindex>()) return nullptr;
    return reduce_in_memory_order(reduce->combine, node->operands[0], reduce->axes);
  }

  Value reorder_pointwise(Value node) const {
    const Value view = leader(node->operands);
    if (!view->is<op::Reindex>()) return nullptr;
    const Traversal order = order_of(view);
    std::vector<Value> operands;
    for (const Value operand : node->operands) {
      const bool is_source = operand == view && order.sizes == view->operands[0]->shape &&
                             order.inverse == ir::view_of(view).index && !ir::is_guarded(view);
      operands.push_back(is_source ? view->operands[0] : seen_through(operand, order));
    }
    return ir::reindex(ir::rebuild(node, operands), node->shape, order.inverse);
  }

  static Value reorder_gather(Value node) {
    const auto& gather = *node->as<op::Gather>();
    const Value data = node->operands[0];
    const Expr address = flatten(gather.index, data->shape);
    // A loaded position is taken to advance with the axes that nothing else accounts for.
    Index stand_ins = variables_over(node->shape);
    for (const Value position : std::span(node->operands).subspan(1)) {
      const std::vector<bool> varies = ir::varying_axes(position);
      Expr sum;
      for (int axis = 0; axis < node->rank(); ++axis) {
        if (varies[axis] && !address.uses(axis)) sum = sum + stand_ins[axis];
      }
      stand_ins.push_back(sum);
    }
    const Traversal order = memory_order(node->shape, substitute(address, stand_ins));
    if (is_row_major(order, node->shape)) return nullptr;

    Index variables = order.index;
    for (const Expr& loaded :
         variables_over(gather.extents, static_cast<int>(order.sizes.size()))) {
      variables.push_back(loaded);
    }
    std::vector<Value> positions;
    for (const Value position : std::span(node->operands).subspan(1)) {
      positions.push_back(seen_through(position, order));
    }
    const Value picked = ir::gather(data, order.sizes, substitute(gather.index, variables),
                                    positions, gather.extents);
    return ir::reindex(picked, node->shape, order.inverse);
  }

  Value reorder_concat(Value node) const {
    const Value view = leader(node->operands);
    const int joined = node->as<op::Concat>()->axis;
    // An axis that is cut into digits goes where its last digit does.
    std::vector<int> order(node->rank());
    std::iota(order.begin(), order.end(), 0);
    const Index digits = memory_order(view->shape, ir::address_of(view)).inverse;
    for (const Expr& digit : digits) {
      std::erase(order, axis_of(digit));
      order.push_back(axis_of(digit));
    }
    // A stack's new axis has no place in memory: keep it beside its old neighbour.
    if (view->shape[joined] == 1) {
      std::erase(order, joined);
      int neighbour = joined - 1;
      while (neighbour >= 0 && view->shape[neighbour] == 1) --neighbour;
      order.insert(neighbour < 0 ? order.begin() : std::ranges::find(order, neighbour) + 1, joined);
    }

    std::vector<Value> parts = rejoined_parts(node->operands, joined);
    for (Value& part : parts) part = ir::transpose(part, order);
    std::vector<int> inverse(order.size());
    for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int>(i);
    return ir::transpose(ir::concat(parts, inverse[joined]), inverse);
  }

  std::unordered_set<Value> after_products_;
};

}  // namespace

Value reduce_in_memory_order(ReduceOp combine, Value operand, int axes) {
  const Shape result(operand->shape.begin(), operand->shape.end() - axes);
  const Traversal order = memory_order(operand->shape, ir::address_of(operand));
  std::vector<int> reduced;
  Index kept;
  for (size_t digit = 0; digit < order.sizes.size(); ++digit) {
    if (axis_of(order.inverse[digit]) >= std::ssize(result)) {
      reduced.push_back(static_cast<int>(digit));
    } else {
      kept.push_back(order.inverse[digit]);
    }
  }
  return ir::reindex(ir::reduce(combine, seen_through(operand, order), reduced, false), result,
                     kept);
}

std::vector<Value> rejoined_parts(const std::vector<Value>& parts, int axis) {
  std::vector<Value> fewer;
  for (const Value part : parts) {
    const Value both = fewer.empty() ? nullptr : rejoined(fewer.back(), part, axis);
    if (both != nullptr) fewer.pop_back();
    fewer.push_back(both != nullptr ? both : part);
  }
  return fewer;
}

void choose_layouts(Graph& graph, const PassOptions& /*options*/) {
  rewrite(graph, LayoutChooser());
}

}  // namespace quench::passes
