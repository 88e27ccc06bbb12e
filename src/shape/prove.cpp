// Proving inequalities, and min and max, which simplify by them.

#include "base/error.h"
#include "shape/atoms.h"
#include "shape/expr.h"
#include "shape/extremes.h"
#include "shape/memo.h"

namespace quench {
namespace {

/// Each step of a proof removes one atom, and min and max make it branch.
constexpr int proof_depth = 6;
/// Larger claims are judged by their range alone, which keeps every proof quick.
constexpr int64_t largest_claim = 40;

std::optional<Expr> extreme_of_atom(const Atom& atom, bool greatest) {
  if (atom.kind == Atom::Kind::variable) return greatest ? atom.a - 1 : 0;
  const auto a = extreme_over_variables(atom.a, greatest);
  if (atom.kind == Atom::Kind::min || atom.kind == Atom::Kind::max) {
    const auto b = extreme_over_variables(atom.b, greatest);
    if (!a || !b) return std::nullopt;
    return atom.kind == Atom::Kind::min ? min(*a, *b) : max(*a, *b);
  }
  if (atom.b.has_variables()) return std::nullopt;
  if (atom.kind == Atom::Kind::mod) return greatest ? atom.b - 1 : 0;
  if (!a) return std::nullopt;
  return floor_div(*a, atom.b);
}

/// Most claims that cannot be proved are simply false, and two samples show it cheaply.
bool has_counterexample(const Expr& a) {
  const auto at_last_index = [](const Atom& leaf) {
    return leaf.kind == Atom::Kind::symbol ? leaf.a.constant() : leaf.a.hint() - 1;
  };
  return a.hint() < 0 || (a.has_variables() && evaluate_with(a, at_last_index) < 0);
}

/// Counting each symbol from its least value lets intervals see that b * t >= t.
bool nonnegative_in_symbols(const Expr& a) {
  const Expr shifted = replace(a, [](const Atom& symbol) {
    const Range range = symbol.range;
    return Expr::symbol(symbol.id, range + Range{-range.min, -range.min}, 0) + range.min;
  });
  return shifted.range().min >= 0;
}

bool prove(const Expr& a, int depth);

/// Proves slope * atom + rest >= 0 by replacing the atom with a bound.
bool prove_without(const Atom& atom, const Expr& slope, const Expr& rest, int depth) {
  const bool rises = slope.range().min >= 0;
  if (!rises && slope.range().max > 0) return false;
  const auto holds_at = [&](const Expr& value) { return prove(slope * value + rest, depth); };
  if (atom.kind == Atom::Kind::min || atom.kind == Atom::Kind::max) {
    const bool either_bounds_it = rises == (atom.kind == Atom::Kind::max);
    if (either_bounds_it) return holds_at(atom.a) || holds_at(atom.b);
    return holds_at(atom.a) && holds_at(atom.b);
  }
  const int64_t bound = rises ? atom.range.min : atom.range.max;
  if (!is_saturated(bound) && holds_at(bound)) return true;
  if (atom.kind == Atom::Kind::mod) return !rises && atom.b.range().min > 0 && holds_at(atom.b - 1);
  if (!atom.b.is_constant()) return false;
  // Multiply through by the divisor. The whole is an integer, so more than -1 is enough.
  const Expr numerator = rises ? atom.a - atom.b + 1 : atom.a;
  return prove(slope * numerator + rest * atom.b + atom.b - 1, depth);
}

bool prove(const Expr& a, int depth) {
  const Range range = a.range();
  if (range.min >= 0) return true;
  if (range.max < 0 || depth == 0 || a.complexity() > largest_claim) return false;
  if (has_counterexample(a)) return false;
  if (a.has_variables()) {
    const auto least = extreme_over_variables(a, false);
    return least && prove(*least, depth);
  }
  for (const Term& term : a.terms()) {
    const AtomPtr& atom = term.factors.back();
    if (is_leaf(*atom)) continue;
    const Expr slope = coefficient_of(a, atom);
    return prove_without(*atom, slope, a - slope * Expr::of(atom), depth - 1);
  }
  return nonnegative_in_symbols(a);
}

bool has_proof(const Expr& a) {
  try {
    return prove(a, proof_depth);
  } catch (const Error&) {
    return false;  // A bound overflowed, which proves nothing.
  }
}

bool provably_at_most(const Expr& a, const Expr& b) {
  // The ranges come first because exporters clamp with INT64_MAX, where subtraction overflows.
  const Range x = a.range();
  const Range y = b.range();
  if (a == unbounded_below || b == unbounded_above) return true;
  if (x.max <= y.min && !is_saturated(x.max)) return true;
  if (x.min >= y.max || a == unbounded_above || b == unbounded_below) return false;
  return provably_nonnegative(b - a);
}

/// A size within min(size, bound) or max(size, bound), without an inner clamp that the bound makes
/// idle: max(max(n - 1, 0) - 2, 0) is max(n - 3, 0).
std::optional<Expr> without_idle_clamp(Atom::Kind kind, const Expr& size, int64_t bound) {
  if (size.has_variables()) return std::nullopt;
  const Atom::Kind opposite = kind == Atom::Kind::min ? Atom::Kind::max : Atom::Kind::min;
  const auto is_idle = [&](const Expr& x) {
    return kind == Atom::Kind::min ? x.range().min >= bound : x.range().max <= bound;
  };
  for (const Term& term : size.terms()) {
    const Atom& inner = *term.factors[0];
    if (term.factors.size() > 1 || inner.kind != (term.coefficient > 0 ? kind : opposite)) continue;
    const Expr rest = size - to_expr(term);
    Expr one = rest + inner.a * term.coefficient;
    Expr other = rest + inner.b * term.coefficient;
    if (is_idle(one)) return other;
    if (is_idle(other)) return one;
  }
  return std::nullopt;
}

Expr extremum(Atom::Kind kind, Expr a, Expr b) {
  const bool least = kind == Atom::Kind::min;
  if (provably_at_most(a, b)) return least ? a : b;
  if (provably_at_most(b, a)) return least ? b : a;
  if (a.is_constant()) std::swap(a, b);
  if (const auto plain =
          b.is_constant() ? without_idle_clamp(kind, a, b.constant()) : std::nullopt) {
    return extremum(kind, *plain, b);
  }
  if (b.hash() < a.hash()) std::swap(a, b);
  const auto pick = [&](int64_t x, int64_t y) { return least ? std::min(x, y) : std::max(x, y); };
  return make_atom(kind, 0, a, b,
                   {pick(a.range().min, b.range().min), pick(a.range().max, b.range().max)});
}

}  // namespace

std::optional<Expr> extreme_over_variables(const Expr& a, bool greatest) {
  for (const Term& term : a.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (atom->variable_mask == 0) continue;
      const Expr slope = coefficient_of(a, atom);
      if (coefficient_of(slope, atom) != 0) return std::nullopt;
      const auto never_negative = [](const Expr& x) {
        return x.has_variables() ? x.range().min >= 0 : provably_nonnegative(x);
      };
      const bool rises = never_negative(slope);
      if (!rises && !never_negative(-slope)) return std::nullopt;
      const auto extreme = extreme_of_atom(*atom, rises == greatest);
      if (!extreme) return std::nullopt;
      return extreme_over_variables(a + slope * (*extreme - Expr::of(atom)), greatest);
    }
  }
  return a;
}

bool provably_nonnegative(const Expr& a) { return a.range().min >= 0 || memoised<has_proof>(a); }

bool provably_equal(const Expr& a, const Expr& b) {
  if (a == b) return true;
  if (a.hint() != b.hint()) return false;
  const Expr difference = join_digits(a - b);
  return provably_nonnegative(difference) && provably_nonnegative(-difference);
}

bool provably_differ(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return a != b;
  if (a.range().max < b.range().min || b.range().max < a.range().min) return true;
  return provably_less(a, b) || provably_less(b, a);
}

Expr min(const Expr& a, const Expr& b) { return extremum(Atom::Kind::min, a, b); }

Expr max(const Expr& a, const Expr& b) { return extremum(Atom::Kind::max, a, b); }

Expr less_than(const Expr& a, const Expr& b) {
  if (provably_at_most(b, a)) return 0;
  if (a.range().max < b.range().min) return 1;
  return min(max(b - a, 0), 1);
}

}  // namespace quench
