#include "cpu/tiles/pieces.h"

#include <algorithm>
#include <set>

namespace quench::cpu {
namespace {

/// Each piece is compiled from the whole nest's code.
constexpr int64_t most_pieces = 64;
/// Starting a piece costs about as much as this many of its lanes.
constexpr int64_t least_lanes = 2 * tile_lanes;

/// The places along the axis at which the choice between two values changes, and its two ends.
std::set<int64_t> cuts_along(const Nest& nest, int axis) {
  const Expr& size = nest.shape[axis];
  if (!size.is_constant() || (nest.columns & axis_bit(axis)) != 0) return {};
  const Expr position = Expr::variable(axis, size);
  std::set<int64_t> cuts = {0, size.constant()};
  for (const Instruction& instruction : nest.code) {
    if (instruction.kind != Instruction::Kind::within) continue;
    for (const Expr& condition : instruction.access.guard) {
      for (const Expr& cut : {position - condition, position + condition + 1}) {
        if (cut.is_constant()) cuts.insert(std::clamp<int64_t>(cut.constant(), 0, size.constant()));
      }
    }
  }
  return cuts;
}

/// Drops the conditions that always hold. Returns false if one never does.
bool settle(Guard& guard) {
  std::erase_if(guard, provably_nonnegative);
  return std::ranges::none_of(guard, [](const Expr& e) { return provably_less(e, 0); });
}

/// Makes the choices that are the same throughout the nest. What they leave unused is never run.
void settle_choices(Nest& nest) {
  for (Instruction& instruction : nest.code) {
    const DType dtype = instruction.dtype;
    if (!settle(instruction.access.guard)) {
      instruction = {.dtype = dtype, .number = int64_t{0}};
    } else if (instruction.kind == Instruction::Kind::within && instruction.access.guard.empty()) {
      instruction = {.dtype = dtype, .number = int64_t{1}};
    } else if (instruction.kind == Instruction::Kind::apply &&
               instruction.scalar == ScalarOp::select) {
      const Instruction& condition = nest.code[instruction.operands[0]];
      if (condition.kind != Instruction::Kind::constant) continue;
      const int chosen = instruction.operands[to_integer(condition.number) != 0 ? 1 : 2];
      instruction = {.kind = Instruction::Kind::apply, .dtype = dtype, .operands = {chosen}};
    }
  }
}

Nest piece_of(const Nest& nest, int axis, int64_t begin, int64_t end) {
  Shape shape = nest.shape;
  shape[axis] = end - begin;
  Index index = variables_over(shape);
  index[axis] = index[axis] + begin;
  Nest piece = reindex(nest, shape, index, nest.columns);
  settle_choices(piece);
  return piece;
}

}  // namespace

void for_each_expr(Nest& nest, const std::function<void(Expr&)>& change) {
  for (Instruction& instruction : nest.code) quench::for_each_expr(instruction, change);
  for (Store& store : nest.stores) {
    change(store.access.offset);
    for (Expr& condition : store.access.guard) change(condition);
  }
}

Nest reindex(Nest nest, Shape shape, const Index& index, Axes columns) {
  const int old_rank = rank_of(nest);
  const int shift = static_cast<int>(shape.size()) - old_rank;
  for_each_expr(nest, [&](Expr& expr) {
    if (!expr.has_variables()) return;
    expr = replace(expr, [&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind != Atom::Kind::variable) return std::nullopt;
      return atom.id < old_rank ? index[atom.id] : Expr::variable(atom.id + shift, atom.a);
    });
  });
  for (Instruction& instruction : nest.code) {
    if (instruction.kind == Instruction::Kind::bind) instruction.variable += shift;
  }
  nest.shape = std::move(shape);
  nest.columns = columns;
  return nest;
}

std::vector<Nest> cut_into_pieces(const Nest& nest) {
  int axis = 0;
  std::set<int64_t> cuts;
  for (int other = 0; other < rank_of(nest); ++other) {
    std::set<int64_t> own = cuts_along(nest, other);
    if (own.size() <= cuts.size()) continue;
    axis = other;
    cuts = std::move(own);
  }
  const int64_t count = std::ssize(cuts) - 1;
  if (count < 2 || count > most_pieces || product(nest.shape).hint() < count * least_lanes)
    return {};
  std::vector<Nest> pieces;
  for (auto begin = cuts.begin(); std::next(begin) != cuts.end(); ++begin) {
    pieces.push_back(piece_of(nest, axis, *begin, *std::next(begin)));
  }
  return pieces;
}

}  // namespace quench::cpu
