#pragma once

// What the files of the simplifier share.

#include <algorithm>
#include <limits>

#include "shape/expr.h"

namespace quench {

inline constexpr int64_t unbounded_above = std::numeric_limits<int64_t>::max();
inline constexpr int64_t unbounded_below = std::numeric_limits<int64_t>::min();

/// A saturated bound stands for infinity.
inline bool is_saturated(int64_t bound) {
  return bound == unbounded_above || bound == unbounded_below;
}

inline Range operator+(Range a, Range b) {
  const auto add = [](int64_t x, int64_t y, int64_t infinity) {
    int64_t sum = 0;
    if (x == infinity || y == infinity) return infinity;
    if (__builtin_add_overflow(x, y, &sum)) return x > 0 ? unbounded_above : unbounded_below;
    return sum;
  };
  return {add(a.min, b.min, unbounded_below), add(a.max, b.max, unbounded_above)};
}

inline Range operator*(Range a, Range b) {
  const auto multiply = [](int64_t x, int64_t y) -> int64_t {
    int64_t product = 0;
    if (x == 0 || y == 0) return 0;
    if (is_saturated(x) || is_saturated(y) || __builtin_mul_overflow(x, y, &product)) {
      return (x > 0) == (y > 0) ? unbounded_above : unbounded_below;
    }
    return product;
  };
  const auto [least, most] = std::minmax({multiply(a.min, b.min), multiply(a.min, b.max),
                                          multiply(a.max, b.min), multiply(a.max, b.max)});
  return {least, most};
}

inline int64_t divide_down(int64_t a, int64_t b) {
  if (b <= 0) return 0;
  return a / b - (a % b < 0 ? 1 : 0);
}

inline int64_t remainder_up(int64_t a, int64_t b) {
  if (b <= 0) return 0;
  return a % b + (a % b < 0 ? b : 0);
}

inline constexpr int last_variable_bit = 63;
inline uint64_t variable_bit(int id) { return uint64_t{1} << std::min(id, last_variable_bit); }

inline bool is_leaf(const Atom& atom) {
  return atom.kind == Atom::Kind::symbol || atom.kind == Atom::Kind::variable;
}

bool atom_before(const AtomPtr& a, const AtomPtr& b);
bool same_atom(const AtomPtr& a, const AtomPtr& b);
/// Simplifies nothing, but that a range of one value gives that value.
Expr make_atom(Atom::Kind kind, int id, const Expr& a, const Expr& b, Range range);

/// Here a term may have no factors.
inline Expr to_expr(Term term) {
  if (term.factors.empty()) return term.coefficient;
  return Expr::sum({std::move(term)}, 0);
}

/// `c` where a = c * atom + rest, and no term of `rest` has the atom as a factor.
Expr coefficient_of(const Expr& a, const AtomPtr& atom);

template <typename ValueOfLeaf>
int64_t evaluate_with(const Expr& a, const ValueOfLeaf& value_of) {
  const auto value_of_atom = [&](const Atom& atom) -> int64_t {
    if (is_leaf(atom)) return value_of(atom);
    const int64_t x = evaluate_with(atom.a, value_of);
    const int64_t y = evaluate_with(atom.b, value_of);
    switch (atom.kind) {
      case Atom::Kind::floor_div:
        return divide_down(x, y);
      case Atom::Kind::mod:
        return remainder_up(x, y);
      case Atom::Kind::min:
        return std::min(x, y);
      default:
        return std::max(x, y);
    }
  };
  // Unsigned, so that overflow wraps.
  auto total = static_cast<uint64_t>(a.constant());
  for (const Term& term : a.terms()) {
    auto value = static_cast<uint64_t>(term.coefficient);
    for (const AtomPtr& atom : term.factors) value *= static_cast<uint64_t>(value_of_atom(*atom));
    total += value;
  }
  return static_cast<int64_t>(total);
}

}  // namespace quench
