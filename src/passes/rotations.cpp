// A rotary embedding mixes each column of a product with one other, a fixed distance away. The
// weights are reordered so that the two are adjacent, and the epilogue then has both.
//
// No spelling is matched. A value is evaluated for the first columns of the pairs and for the
// second, through its views and concats, and must come out as a formula of the pair and of tables
// that all heads share. One value for all the product's columns then holds each such result.

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "passes/layout.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// Of the pointwise steps and concats from a product to its rotation.
constexpr int deepest_rotation = 8;
/// Of all that is looked at for one formula.
constexpr int most_rotation_steps = 96;
constexpr int64_t widest_rotation = 512;

/// The last product that a value is made of by pointwise steps, views and concats.
struct Descent {
  Value product = nullptr;
  int depth = 0;  ///< 0 while each element is where the product has it, as after a bias.
};
using Descents = ir::NodeMap<Descent>;

Descent descent_of(Value node, const Descents& descents, const Precisions& precisions) {
  if (precisions.pinned(node->origin) != NodePrecision() || node->size().hint() == 0) return {};
  if (node->is<op::MatMul>()) {
    const bool is_plain = node->rank() == 2 && node->reads_inputs &&
                          node->operands[1]->is_fixed() && node->shape[1].constant() % 8 == 0;
    return {is_plain ? node : nullptr};
  }
  const bool is_view = node->is<op::Reindex>() && !ir::is_guarded(node);
  if (!is_view && !node->is<op::Pointwise>() && !node->is<op::Concat>()) return {};
  Descent own;
  for (const Value operand : node->operands) {
    const Descent& other = descents[operand];
    if (other.product == nullptr) continue;
    if (own.product == nullptr || own.product->id < other.product->id) own = other;
    if (own.product == other.product) own.depth = std::max(own.depth, other.depth);
  }
  if (own.product == nullptr) return {};
  if (own.depth > 0 ? !is_view : node->is<op::Concat>() || !ir::keeps_order(node)) ++own.depth;
  return own.depth <= deepest_rotation ? own : Descent();
}

/// The part of a concat that has this index, if that is certain, and the index there.
std::pair<Value, Index> part_at(Value concat, Index index) {
  Expr& along = index[concat->as<op::Concat>()->axis];
  for (const Value part : concat->operands) {
    const Expr& size = part->shape[concat->as<op::Concat>()->axis];
    if (provably_less(along, size)) return {part, index};
    along = along - size;
    if (!provably_nonnegative(along)) break;
  }
  return {};
}

/// Adds the positions in the product that one element is made of.
void add_sources(Value node, const Index& index, const Descents& descents,
                 std::set<int64_t>& positions) {
  if (descents[node].depth == 0) {
    positions.insert(flatten(index, node->shape).hint());
  } else if (const auto* view = node->as<op::Reindex>()) {
    add_sources(node->operands[0], substitute(view->index, index), descents, positions);
  } else if (node->is<op::Concat>()) {
    const auto [part, within] = part_at(node, index);
    if (part != nullptr && descents[part].product == descents[node].product) {
      add_sources(part, within, descents, positions);
    }
  } else {
    for (const Value operand : node->operands) {
      if (descents[operand].product != descents[node].product) continue;
      add_sources(operand, index, descents, positions);
    }
  }
}

/// Whether a value is the same at two places, by the way that it is made.
bool is_same_at(Value node, const Index& one, const Index& other, int depth = deepest_rotation) {
  if (one == other) return true;
  if (depth == 0) return false;
  if (const auto* view = node->as<op::Reindex>()) {
    return view->guard.empty() && is_same_at(node->operands[0], substitute(view->index, one),
                                             substitute(view->index, other), depth - 1);
  }
  if (node->is<op::Concat>()) {
    const auto [part, within] = part_at(node, one);
    const auto [other_part, within_other] = part_at(node, other);
    return part != nullptr && part == other_part &&
           is_same_at(part, within, within_other, depth - 1);
  }
  return node->is<op::Pointwise>() && std::ranges::all_of(node->operands, [&](Value operand) {
           return is_same_at(operand, one, other, depth - 1);
         });
}

/// Whether a table reads this product or a later one. Two rotations could then wait for each other.
bool comes_after(Value value, Value product) {
  std::unordered_set<Value> seen;
  for (std::vector<Value> pending = {value}; !pending.empty();) {
    const Value node = pending.back();
    pending.pop_back();
    if (node->id < product->id || !seen.insert(node).second) continue;
    if (node->is<op::MatMul>()) return true;
    pending.insert(pending.end(), node->operands.begin(), node->operands.end());
  }
  return false;
}

/// The columns of a product that a value rotates: `heads` runs of `size`, which start `pitch`
/// apart. A run is made of blocks, and each block's first half is paired with its second.
struct RotatedColumns {
  int64_t first = 0;
  int64_t distance = 1;
  int64_t heads = 1;
  int64_t size = 0;
  int64_t pitch = 0;

  int64_t block() const { return 2 * distance; }

  /// It asks only for the column's block, so that it is the same for neighbours in the epilogue.
  Guard has(const Expr& column) const {
    const Expr blocks = floor_div(column, block()) - first / block();
    Guard guard;
    add_bounds(guard, blocks, heads * pitch / block());
    add_bounds(guard, mod(blocks, pitch / block()), size / block());
    return guard;
  }
};

/// Writes a value as a formula over the product's rows and columns, which is right in the first (0)
/// or the second (1) column of each of its pairs.
class SideFormula {
 public:
  SideFormula(Value value, const RotatedColumns& columns, int side, const Descents& descents)
      : descents_(descents), product_(descents[value].product), distance_(columns.distance) {
    const Shape sizes = {product_->shape[0], columns.heads, columns.size / columns.block(),
                         distance_};
    const Index at = variables_over(sizes);
    const Expr in_head = at[2] * columns.block() + side * distance_ + at[3];
    own_ = at[0] * product_->shape[1] + columns.first + at[1] * columns.pitch + in_head;
    partner_ = own_ + (side == 0 ? distance_ : -distance_);
    const Index there = variables_over(product_->shape);
    const Expr block = floor_div(mod(there[1] - columns.first, columns.pitch), columns.block());
    digits_ = {there[0], 0, mod(block, sizes[2]), mod(there[1], distance_)};
    const Expr position = (at[0] * columns.heads + at[1]) * columns.size + in_head;
    result_ = at_index(value, unflatten(position, value->shape));
  }

  /// Null if there is none.
  Value result() const { return result_; }
  /// The product, after the steps that all its columns take.
  Value source() const { return source_; }

 private:
  static constexpr int head_variable = 1;
  static constexpr int place_variable = 3;

  Value at_index(Value node, const Index& index) {
    if (++steps_ > most_rotation_steps) return nullptr;
    const auto uses_head = [](const Expr& coordinate) { return coordinate.uses(head_variable); };
    if (descents_[node].product != product_ && std::ranges::none_of(index, uses_head)) {
      if (comes_after(node, product_)) return nullptr;
      return ir::reindex(node, product_->shape, substitute(in_first_half(node, index), digits_));
    }
    if (node->is<op::Reindex>() && !ir::is_guarded(node)) {
      Index inner = substitute(ir::view_of(node).index, index);
      std::ranges::transform(inner, inner.begin(), join_digits);
      return at_index(node->operands[0], inner);
    }
    if (descents_[node].product == product_ && descents_[node].depth == 0) {
      return in_pair(node, flatten(index, node->shape));
    }
    if (node->is<op::Concat>()) {
      const auto [part, within] = part_at(node, index);
      return part != nullptr ? at_index(part, within) : nullptr;
    }
    if (!node->is<op::Pointwise>()) return nullptr;
    std::vector<Value> operands;
    for (const Value operand : node->operands) {
      if (operands.emplace_back(at_index(operand, index)) == nullptr) return nullptr;
    }
    node->graph->origin = node->origin;
    return ir::rebuild(node, operands);
  }

  /// Tables often hold each angle twice, half a block apart. Both sides then share one load.
  Index in_first_half(Value table, const Index& index) const {
    Index earlier = index;
    for (int axis = 0; axis < table->rank(); ++axis) {
      const Expr place = Expr::variable(place_variable, distance_);
      earlier[axis] = substitute(index[axis], place_variable, place - distance_);
      const bool is_inside =
          provably_nonnegative(earlier[axis]) && provably_less(earlier[axis], table->shape[axis]);
      if (earlier[axis] != index[axis] && !is_inside) return index;
    }
    return is_same_at(table, index, earlier) ? earlier : index;
  }

  Value in_pair(Value node, const Expr& position) {
    const Value matrix = ir::reshape(node, product_->shape);
    if (provably_equal(position, own_)) return matrix;
    if (!provably_equal(position, partner_)) return nullptr;
    source_ = node;
    const Index at = variables_over(product_->shape);
    const Expr side = mod(floor_div(at[1], distance_), 2);
    return ir::reindex(matrix, product_->shape, {at[0], at[1] + (1 - 2 * side) * distance_});
  }

  const Descents& descents_;
  Value product_;
  int64_t distance_;
  // Over the row, the head, the block and the place in half a block.
  Expr own_;
  Expr partner_;
  Index digits_;  ///< Those four, over the product's row and column.
  int steps_ = 0;
  Value source_ = nullptr;
  Value result_ = nullptr;
};

/// Where the guard, which is over the shape of `inside`, holds.
Value select_where(const Guard& guard, Value inside, Value outside) {
  if (guard.empty() || inside == outside) return inside;
  const Value yes = ir::scalar(*inside->graph, DType::boolean, int64_t{1});
  return ir::select(ir::reindex(yes, inside->shape, {}, guard, int64_t{0}), inside, outside);
}

struct Rotation {
  Value value = nullptr;
  RotatedColumns columns;
  Value formula = nullptr;  ///< Of the product's shape.
  Value source = nullptr;
};

std::optional<Rotation> as_rotation(Value value, const Descents& descents) {
  const Value product = descents[value].product;
  const auto sources_of = [&](int64_t position) {
    std::set<int64_t> sources;
    add_sources(value, unflatten(position, value->shape), descents, sources);
    return sources;
  };
  const std::optional<Expr> width = exact_div(value->size(), product->shape[0]);
  if (!width || !width->is_constant()) return std::nullopt;
  const std::set<int64_t> pair = sources_of(0);
  if (pair.size() != 2) return std::nullopt;

  RotatedColumns columns = {.first = *pair.begin(), .distance = *pair.rbegin() - *pair.begin()};
  const int64_t block = columns.block();
  const int64_t all = product->shape[1].constant();
  // The epilogue's vectors must stay vectors.
  if ((block != 2 && block % 8 != 0) || columns.first % block != 0 || all % block != 0) return {};
  for (int64_t size = block; size <= std::min(width->constant(), widest_rotation); size += block) {
    if (width->constant() % size != 0) continue;
    columns.size = columns.pitch = size;
    columns.heads = width->constant() / size;
    if (columns.heads > 1) {
      const std::set<int64_t> next = sources_of(size);
      columns.pitch = next.empty() ? 0 : *next.begin() - columns.first;
    }
    if (columns.pitch < size || columns.pitch % block != 0 ||
        columns.first + (columns.heads - 1) * columns.pitch + size > all) {
      continue;
    }
    const SideFormula first(value, columns, 0, descents);
    if (first.result() == nullptr || first.source() == nullptr) continue;
    const SideFormula second(value, columns, 1, descents);
    if (second.result() == nullptr) continue;
    const Expr side = mod(floor_div(Expr::variable(1, all), columns.distance), 2);
    return Rotation{value, columns, select_where({-side}, first.result(), second.result()),
                    first.source()};
  }
  return std::nullopt;
}

/// The product, computed with the columns of each pair side by side.
Value with_pairs_adjacent(Value product, int64_t distance) {
  const auto block_of = [&](const Expr& column) {
    return floor_div(column, 2 * distance) * 2 * distance;
  };
  const Value weights = product->operands[1];
  const Index w = variables_over(weights->shape);
  const Expr filter = block_of(w[0]) + mod(w[0], 2) * distance + mod(floor_div(w[0], 2), distance);
  product->graph->origin = product->origin;
  const Value paired = ir::matmul_transposed(product->operands[0],
                                             ir::reindex(weights, weights->shape, {filter, w[1]}));
  const Index at = variables_over(product->shape);
  const Expr column =
      block_of(at[1]) + mod(at[1], distance) * 2 + mod(floor_div(at[1], distance), 2);
  return ir::reindex(paired, product->shape, {at[0], column});
}

/// What the columns that no rotation has, such as the values beside queries and keys, are a view
/// of.
Value unrotated_source(const Rotation& rotation) {
  Value source = rotation.source;
  const DType dtype = rotation.value->dtype;
  while (source->dtype != dtype && ir::is_op(source, ScalarOp::cast)) source = source->operands[0];
  return source->dtype == dtype ? ir::source_of(source) : nullptr;
}

/// `rotations` are those of one product, and `views` those of its unrotated_source().
void add_stand_ins(Value product, const std::vector<Rotation>& rotations,
                   const std::vector<Value>& views, StandIns& stand_ins) {
  const Shape& shape = product->shape;
  const int64_t distance = rotations[0].columns.distance;
  if (distance > 1) stand_ins[product] = with_pairs_adjacent(product, distance);

  product->graph->origin = rotations[0].value->origin;
  const Value source = unrotated_source(rotations[0]);
  Value whole = source != nullptr ? ir::reshape(source, shape) : rotations[0].formula;
  for (const Rotation& rotation : rotations) {
    whole =
        select_where(rotation.columns.has(Expr::variable(1, shape[1])), rotation.formula, whole);
  }
  for (const auto& [value, columns, formula, own_source] : rotations) {
    const Shape heads = {shape[0], columns.heads, columns.size};
    const Index at = variables_over(heads);
    const Index there = {at[0], columns.first + at[1] * columns.pitch + at[2]};
    stand_ins[value] = ir::reshape(ir::reindex(whole, heads, there), value->shape);
  }
  // These read the new value too, so that it is the only one to be stored.
  for (const Value view : views) {
    const Index index = unflatten(ir::address_of(view), shape);
    const auto is_apart = [&](const Rotation& rotation) {
      return std::ranges::any_of(rotation.columns.has(index[1]),
                                 [](const Expr& condition) { return provably_less(condition, 0); });
    };
    if (ir::is_guarded(view) || !std::ranges::all_of(rotations, is_apart)) continue;
    stand_ins[view] = ir::reindex(whole, view->shape, index);
  }
}

/// Whether one value can hold this rotation beside those.
bool fits_beside(const Rotation& rotation, const std::vector<Rotation>& others) {
  const RotatedColumns& own = rotation.columns;
  return std::ranges::all_of(others, [&](const Rotation& other) {
    bool overlaps = false;
    for (int64_t i = 0; i < own.heads * own.size; i += own.block()) {
      overlaps |= other.columns.has(own.first + i / own.size * own.pitch + i % own.size).empty();
    }
    return !overlaps && other.columns.distance == own.distance &&
           other.value->dtype == rotation.value->dtype;
  });
}

bool narrows(Value node) {
  return ir::is_op(node, ScalarOp::cast) && is_half(node->dtype) &&
         node->operands[0]->dtype == DType::f32;
}

/// What the value is an exact copy of, in this half type.
Value before_widening(Value value, DType half) {
  const Value source = ir::source_of(value);
  if (!ir::is_op(source, ScalarOp::cast) || source->operands[0]->dtype != half ||
      ir::is_guarded(value)) {
    return nullptr;
  }
  return ir::reindex(source->operands[0], value->shape, ir::view_of(value).index);
}

/// A partial rotation in float32 widens the rest of each head too, only to narrow it again.
Value narrow_parts(const Site& site) {
  const Value whole = narrows(site.node) ? site.node->operands[0] : nullptr;
  if (whole == nullptr || !whole->is<op::Concat>() || !site.users.is_sole(whole)) return nullptr;
  const DType half = site.node->dtype;
  if (before_widening(whole->operands.back(), half) == nullptr) return nullptr;
  std::vector<Value> parts;
  for (const Value part : whole->operands) {
    const Value original = before_widening(part, half);
    parts.push_back(original != nullptr ? original : ir::cast(part, half));
  }
  return ir::concat(parts, whole->as<op::Concat>()->axis);
}

/// A partial rotation is joined with the rest of each head, which now lies beside it.
Value rejoin_parts(const Site& site) {
  const auto* concat = site.node->as<op::Concat>();
  if (concat == nullptr) return nullptr;
  const std::vector<Value> parts = rejoined_parts(site.node->operands, concat->axis);
  return parts.size() == 1 ? parts[0] : nullptr;
}

void rotate_in_epilogues(Graph& graph, const PassOptions& options) {
  const std::vector<Value> nodes = graph.live_nodes();
  // Such a value's rotation ends with the cast.
  ir::NodeMap<bool> is_narrowed(graph);
  for (const Value node : nodes) {
    if (narrows(node) && ir::is_reshape(node->operands[0])) {
      is_narrowed[ir::source_of(node->operands[0])] = true;
    }
  }
  Descents descents(graph);
  ir::NodeMap<std::vector<Value>> views(graph);
  ir::NodeMap<std::vector<Rotation>> rotations(graph);
  for (const Value node : nodes) {
    if (node->is<op::Reindex>()) views[node->operands[0]].push_back(node);
    const auto [product, depth] = descents[node] = descent_of(node, descents, options.precision);
    if (depth == 0 || node->is<op::Reindex>() || !is_float(node->dtype) || is_narrowed[node])
      continue;
    const std::optional<Rotation> rotation = as_rotation(node, descents);
    if (!rotation || !fits_beside(*rotation, rotations[product])) continue;
    rotations[product].push_back(*rotation);
    descents[node] = {};
  }
  graph.origin = nullptr;

  StandIns stand_ins;
  for (const Value node : nodes) {
    if (rotations[node].empty()) continue;
    const Value source = unrotated_source(rotations[node][0]);
    add_stand_ins(node, rotations[node], source != nullptr ? views[source] : std::vector<Value>(),
                  stand_ins);
  }
  if (stand_ins.empty()) return;
  substitute_nodes(graph, stand_ins);
  rewrite(graph, rejoin_parts);
}

/// concat(-b, a), where a and b are slices of one value, reads that through a single view. A kernel
/// then loads one side and not both, and can see that it stays within a row. So a rotation that
/// follows the norm of a head joins that norm's kernel.
Value swap_by_view(const Site& site) {
  const auto* concat = site.node->as<op::Concat>();
  const std::vector<Value>& parts = site.node->operands;
  if (concat == nullptr || parts.size() != 2 || parts[0]->shape != parts[1]->shape ||
      ir::is_guarded(parts[0]) || !ir::is_op(ir::source_of(parts[0]), ScalarOp::neg)) {
    return nullptr;
  }
  const Value first = ir::reindex(ir::source_of(parts[0])->operands[0], parts[0]->shape,
                                  ir::view_of(parts[0]).index);
  const Value source = ir::source_of(first);
  const Expr& half = first->shape[concat->axis];
  if (source != ir::source_of(parts[1]) || ir::is_guarded(first) || ir::is_guarded(parts[1]) ||
      !half.is_constant() || half == 0) {
    return nullptr;
  }
  Index within = variables_over(site.node->shape);
  const Expr side = floor_div(within[concat->axis], half);
  within[concat->axis] = mod(within[concat->axis], half);
  Index index = ir::view_of(first).index;
  const Index second = ir::view_of(parts[1]).index;
  for (size_t axis = 0; axis < index.size(); ++axis) {
    const Expr distance = second[axis] - index[axis];
    if (!distance.is_constant()) return nullptr;
    index[axis] = substitute(index[axis], within) + side * distance;
  }
  const Value swapped = ir::reindex(source, site.node->shape, index);
  return select_where({-side}, ir::apply(ScalarOp::neg, swapped), swapped);
}

}  // namespace

void pair_rotations(Graph& graph, const PassOptions& options) {
  if (!options.target.pairs_columns) return;
  rewrite(graph, narrow_parts);
  rotate_in_epilogues(graph, options);
  rewrite(graph, swap_by_view);
}

}  // namespace quench::passes
