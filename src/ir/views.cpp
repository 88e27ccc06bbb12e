// The builder's views and concatenation.

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/folding.h"
#include "ir/query.h"

namespace quench::ir {
namespace {

constexpr const char* broadcast_rule = "sizes that are broadcast together must be equal or 1";

bool may_be_one(const Expr& size) { return !provably_differ(size, 1); }

Expr broadcast_size(Graph& graph, const Expr& a, const Expr& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (b.is_constant() || !may_be_one(b)) return a.is_constant() ? a : b;
  if (!may_be_one(a)) return a;
  if (graph.assume_equal(a, b)) return graph.simplified(a) == b ? b : a;
  return graph.undecided_broadcast(a, b);
}

/// Where to read an axis of size `from` that is broadcast to size `to`.
Expr broadcast_coordinate(Graph& graph, const Expr& from, const Expr& to, const Expr& coordinate) {
  if (from == 1) return 0;
  if (from == to) return coordinate;
  if (!may_be_one(from)) {
    graph.require_equal(from, to, broadcast_rule);
    return coordinate;
  }
  if (graph.assume_equal(from, to)) return coordinate;
  graph.require_equal((from - 1) * (from - to), 0, broadcast_rule);
  return coordinate * min(max(from - 1, 0), 1);
}

/// The part of a concat that holds all of a view, and the index into it.
std::optional<std::pair<Value, Index>> find_part(Value concat, int axis, Index index) {
  for (const Value part : concat->operands) {
    if (provably_less(index[axis], part->shape[axis])) return std::pair(part, index);
    index[axis] = index[axis] - part->shape[axis];
    if (!provably_nonnegative(index[axis])) break;
  }
  return std::nullopt;
}

/// Two slices of one view that have changed places, as exporters spell a roll.
std::optional<Value> as_rotation(const std::vector<Value>& parts, int axis, const Shape& shape) {
  if (parts.size() != 2) return std::nullopt;
  const auto* tail = parts[0]->as<op::Reindex>();
  const auto* head = parts[1]->as<op::Reindex>();
  if (tail == nullptr || head == nullptr || parts[0]->operands != parts[1]->operands ||
      !tail->guard.empty() || !head->guard.empty()) {
    return std::nullopt;
  }
  // The head's index must be linear along the axis, and run on into the tail's.
  const Expr& cut = parts[1]->shape[axis];
  const auto is_linear = [&](const Expr& e) { return stride_of(e, axis).has_value(); };
  Index continued = variables_over(parts[0]->shape);
  continued[axis] = continued[axis] + cut;
  if (!std::ranges::all_of(head->index, is_linear) ||
      substitute(head->index, continued) != tail->index) {
    return std::nullopt;
  }
  Index rotated = variables_over(shape);
  rotated[axis] = mod(rotated[axis] + cut, shape[axis]);
  return reindex(parts[0]->operands[0], shape, substitute(head->index, rotated));
}

/// A stack of views of one source, each a fixed step on from the last and filled where it runs
/// off the source, as in an unrolled loop over shifts.
std::optional<Value> as_progression(const std::vector<Value>& parts, int axis, const Shape& shape) {
  const Value source = source_of(parts[0]);
  const auto is_layer = [&](Value x) { return x->shape[axis] == 1 && source_of(x) == source; };
  if (!std::ranges::all_of(parts, is_layer)) return std::nullopt;
  Index index = view_of(parts[0]).index;
  const Index second = view_of(parts[1]).index;
  Guard guard;
  for (size_t i = 0; i < index.size(); ++i) {
    const Expr step = second[i] - index[i];
    if (step.has_variables()) return std::nullopt;
    index[i] = index[i] + step * Expr::variable(axis, shape[axis]);
    add_bounds(guard, index[i], source->shape[i]);
  }
  const Value whole = reindex(source, shape, index, guard, view_of(parts.back()).fill);
  for (size_t layer = 0; layer < parts.size(); ++layer) {
    if (slice(whole, axis, static_cast<int64_t>(layer), 1) != parts[layer]) return std::nullopt;
  }
  return whole;
}

}  // namespace

Value reindex(Value x, const Shape& shape, Index index, const Guard& guard, Scalar fill) {
  ensure(std::ssize(index) == x->rank(), "a view has one coordinate for each axis");
  Graph& graph = *x->graph;
  Guard undecided;
  for (const Expr& condition : guard) {
    if (provably_less(condition, 0)) return full(graph, x->dtype, shape, fill);
    add_condition(undecided, condition);
  }
  if (undecided.empty()) fill = 0.0;
  fill = Tensor::filled(x->dtype, {}, fill).get(0);
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (x->shape[axis] == 1) index[axis] = 0;
  }
  if (undecided.empty() && shape == x->shape && index == variables_over(shape)) return x;

  if (const auto* inner = x->as<op::Reindex>()) {
    if (undecided.empty() || inner->guard.empty() || inner->fill == fill) {
      if (!inner->guard.empty()) fill = inner->fill;
      for (const Expr& condition : substitute(inner->guard, index)) undecided.push_back(condition);
      return reindex(x->operands[0], shape, substitute(inner->index, index), undecided, fill);
    }
  }
  if (const auto* inner = x->as<op::Iota>(); inner != nullptr && undecided.empty()) {
    return iota(graph, shape, join_digits(substitute(inner->element, index)));
  }
  if (const auto* inner = x->as<op::Concat>()) {
    if (const auto part = find_part(x, inner->axis, index)) {
      return reindex(part->first, shape, part->second, undecided, fill);
    }
  }
  return make(op::Reindex{std::move(index), std::move(undecided), fill}, x->dtype, shape, {x});
}

Value reshape(Value x, const Shape& shape) {
  if (shape == x->shape) return x;
  x->graph->require_equal(x->size(), product(shape), "a reshape must keep the number of elements");
  // Axes that stay as they are at either end need no arithmetic, however their sizes are spelled.
  const Index result = variables_over(shape);
  const auto shared = std::min(std::ssize(shape), std::ssize(x->shape));
  ptrdiff_t front = 0;
  ptrdiff_t back = 0;
  while (front < shared && shape[front] == x->shape[front]) ++front;
  while (front + back < shared && shape.rbegin()[back] == x->shape.rbegin()[back]) ++back;
  const auto middle = [&](const Shape& all) {
    return Shape(all.begin() + front, all.end() - back);
  };

  Index index(result.begin(), result.begin() + front);
  for (Expr& coordinate : unflatten(flatten(middle(result), middle(shape)), middle(x->shape))) {
    index.push_back(std::move(coordinate));
  }
  index.insert(index.end(), result.end() - back, result.end());
  return reindex(x, shape, std::move(index));
}

Value transpose(Value x, const std::vector<int>& order) {
  std::vector<int> axes(x->rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(order, axes)) {
    fail("a transpose must name each of the {} axes once", x->rank());
  }
  Shape shape;
  Index index(order.size());
  for (const int axis : order) {
    index[axis] = Expr::variable(static_cast<int>(shape.size()), x->shape[axis]);
    shape.push_back(x->shape[axis]);
  }
  return reindex(x, shape, std::move(index));
}

Value move_axis(Value x, int from, int to) {
  std::vector<int> order(x->rank());
  std::iota(order.begin(), order.end(), 0);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

Value unsqueeze(Value x, int axis) {
  Shape shape = x->shape;
  shape.insert(shape.begin() + axis, 1);
  Index index = variables_over(shape);
  index.erase(index.begin() + axis);
  return reindex(x, shape, std::move(index));
}

Value slice(Value x, int axis, const Expr& start, const Expr& count, int64_t step) {
  Shape shape = x->shape;
  shape[axis] = count;
  Index index = variables_over(shape);
  index[axis] = start + index[axis] * step;
  return reindex(x, shape, std::move(index));
}

Value pad(Value x, const Shape& before, const Shape& after, Scalar fill) {
  Shape shape = x->shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    shape[axis] = before[axis] + shape[axis] + after[axis];
    x->graph->require_at_least(shape[axis], 0, "padding cannot remove more than there is");
  }
  Index index = variables_over(shape);
  Guard guard;
  for (int axis = 0; axis < x->rank(); ++axis) {
    index[axis] = index[axis] - before[axis];
    add_bounds(guard, index[axis], x->shape[axis]);
  }
  return reindex(x, shape, std::move(index), guard, fill);
}

Value narrow(Value x, const std::vector<bool>& kept_axes) {
  Shape shape = x->shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (!kept_axes[axis]) shape[axis] = 1;
  }
  return reindex(x, shape, variables_over(shape));
}

Shape broadcast_shapes(Graph& graph, const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  for (size_t back = 0; back < std::min(a.size(), b.size()); ++back) {
    const Expr& x = a[a.size() - 1 - back];
    const Expr& y = b[b.size() - 1 - back];
    if (!may_be_one(x) && !may_be_one(y) && provably_differ(x, y)) {
      fail("cannot broadcast {} with {}: the sizes {} and {} differ", to_string(a), to_string(b), x,
           y);
    }
    shape[shape.size() - 1 - back] = broadcast_size(graph, x, y);
  }
  return shape;
}

Value broadcast_to(Value x, const Shape& shape) {
  if (x->shape == shape) return x;
  if (x->shape.size() > shape.size()) {
    fail("cannot broadcast {} to {}, which has fewer axes", to_string(x->shape), to_string(shape));
  }
  const Index result = variables_over(shape);
  const size_t added = shape.size() - x->shape.size();
  Index index;
  for (size_t axis = added; axis < shape.size(); ++axis) {
    index.push_back(
        broadcast_coordinate(*x->graph, x->shape[axis - added], shape[axis], result[axis]));
  }
  return reindex(x, shape, std::move(index));
}

Value concat(const std::vector<Value>& parts, int axis) {
  ensure(!parts.empty(), "a concat has a part");
  const Value first = parts[0];
  Shape shape = first->shape;
  shape[axis] = 0;
  std::vector<Value> kept;
  for (const Value part : parts) {
    if (part->rank() != first->rank() || part->dtype != first->dtype) {
      fail("cannot join {}{} and {}{}: types and ranks must agree", dtype_name(first->dtype),
           to_string(first->shape), dtype_name(part->dtype), to_string(part->shape));
    }
    for (int other = 0; other < first->rank(); ++other) {
      if (other == axis) continue;
      first->graph->require_equal(shape[other], part->shape[other],
                                  "joined tensors must have equal sizes on the other axes");
    }
    if (part->shape[axis] == 0) continue;
    shape[axis] = shape[axis] + part->shape[axis];
    // Sizes that are equal only by a requirement get one spelling.
    Shape own = shape;
    own[axis] = part->shape[axis];
    kept.push_back(reindex(part, own, variables_over(own)));
  }
  if (kept.size() <= 1) return kept.empty() ? first : kept[0];
  if (const auto rotation = as_rotation(kept, axis, shape)) return *rotation;
  if (const auto progression = as_progression(kept, axis, shape)) return *progression;
  return make(op::Concat{axis}, first->dtype, std::move(shape), std::move(kept));
}

}  // namespace quench::ir
