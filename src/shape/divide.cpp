// Division and remainder, which undo the index arithmetic of reshapes.

#include <numeric>

#include "shape/atoms.h"
#include "shape/expr.h"
#include "shape/memo.h"

namespace quench {
namespace {

/// a = divisor * quotient + remainder, where the remainder has no term that the divisor's leading
/// term divides. Its value may be of any size.
struct Division {
  Expr quotient;
  Expr remainder;
};

std::optional<Term> divide_term(const Term& a, const Term& b) {
  if (a.coefficient % b.coefficient != 0 ||
      !std::ranges::includes(a.factors, b.factors, atom_before)) {
    return std::nullopt;
  }
  Term quotient{a.coefficient / b.coefficient, {}};
  std::ranges::set_difference(a.factors, b.factors, std::back_inserter(quotient.factors),
                              atom_before);
  return quotient;
}

Division divide(const Expr& a, const Expr& b) {
  const Term leading = b.is_constant() ? Term{b.constant(), {}} : b.terms()[0];
  Division result{b.is_constant() ? divide_down(a.constant(), b.constant()) : 0, a};
  if (b.is_constant()) result.remainder = a.with_constant(remainder_up(a.constant(), b.constant()));
  while (true) {
    Expr step;
    for (const Term& term : result.remainder.terms()) {
      if (auto quotient = divide_term(term, leading)) step = step + to_expr(*std::move(quotient));
    }
    if (step == 0) return result;
    result = {result.quotient + step, result.remainder - step * b};
  }
}

Term common_factor(const Term& a, const Term& b) {
  Term common{std::gcd(a.coefficient, b.coefficient), {}};
  std::ranges::set_intersection(a.factors, b.factors, std::back_inserter(common.factors),
                                atom_before);
  return common;
}

bool is_remainder_of(const Expr& a, const Expr& divisor) {
  return provably_nonnegative(a) && provably_less(a, divisor);
}

/// a = unit * high + low with 0 <= low < unit, and b = unit * divisor.
struct LowDigit {
  Expr unit, high, low, divisor;
};

/// Finds the low part of `a` that cannot affect a / b, as `lane` in (8 * i + lane) / 64.
std::optional<LowDigit> find_low_digit(const Expr& a, const Expr& b) {
  Term content = b.constant() != 0 ? Term{b.constant(), {}} : b.terms()[0];
  for (const Term& term : b.terms()) content = common_factor(content, term);
  std::vector<Expr> tried = {1, b};
  const auto terms = a.terms();
  for (size_t i = 0; i < terms.size(); ++i) {
    for (size_t j = 0; j <= i; ++j) {
      const Expr unit = to_expr(common_factor(content, common_factor(terms[i], terms[j])));
      if (unit.range().min < 0 || std::ranges::find(tried, unit) != tried.end()) continue;
      tried.push_back(unit);
      const auto [high, low] = divide(a, unit);
      if (is_remainder_of(low, unit)) return LowDigit{unit, high, low, divide(b, unit).quotient};
    }
  }
  return std::nullopt;
}

Range quotient_range(Range a, Range b) {
  const int64_t least_divisor = std::max<int64_t>(b.min, 1);
  const int64_t most_divisor = std::max<int64_t>(b.max, 1);
  const auto bound = [](int64_t x, int64_t divisor) {
    return x == unbounded_above || x == unbounded_below ? x : divide_down(x, divisor);
  };
  Range range{a.min < 0 ? bound(a.min, least_divisor) : a.min / most_divisor,
              a.max < 0 ? divide_down(a.max, most_divisor) : bound(a.max, least_divisor)};
  if (b.min <= 0) range = {std::min<int64_t>(range.min, 0), std::max<int64_t>(range.max, 0)};
  return range;
}

/// a / b, if it is the same whatever the unknowns are.
std::optional<int64_t> fixed_quotient(const Expr& a, const Expr& b) {
  if (b.hint() <= 0) return std::nullopt;
  const int64_t guess = divide_down(a.hint(), b.hint());
  const bool worth_trying = b.is_constant() || guess == 0 || guess == -1;
  if (worth_trying && is_remainder_of(a - b * guess, b)) return guess;
  return std::nullopt;
}

Expr divide_remainder(const Expr& a, const Expr& b) {
  if (const auto quotient = fixed_quotient(a, b)) return *quotient;
  if (const auto digit = find_low_digit(a, b)) return floor_div(digit->high, digit->divisor);
  if (const Atom* inner = a.with_constant(0).as_atom()) {
    if (inner->kind == Atom::Kind::floor_div) {
      return floor_div(inner->a + inner->b * a.constant(), inner->b * b);
    }
    if (inner->kind == Atom::Kind::mod && a.constant() == 0) {
      if (const auto digits = exact_div(inner->b, b)) return mod(floor_div(inner->a, b), *digits);
    }
  }
  return make_atom(Atom::Kind::floor_div, 0, a, b, quotient_range(a.range(), b.range()));
}

int division_count(const Expr& a) {
  int count = 0;
  for_each_atom(a, [&](const Atom& atom) { count += is_leaf(atom) ? 0 : 1; });
  return count;
}

std::vector<AtomPtr> remainders_in(const Expr& a) {
  std::vector<AtomPtr> found;
  for (const Term& term : a.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (atom->kind == Atom::Kind::mod) found.push_back(atom);
    }
  }
  return found;
}

std::optional<Expr> join_one_digit(const Expr& a) {
  const std::vector<AtomPtr> remainders = remainders_in(a);
  if (remainders.empty()) return std::nullopt;
  const int count = division_count(a);
  for (const AtomPtr& low : remainders) {
    const Expr weight = coefficient_of(a, low);
    const Expr& base = low->b;
    // x % d = x - d * (x / d)
    Expr joined = a + weight * (low->a - base * floor_div(low->a, base) - Expr::of(low));
    if (division_count(joined) < count - 1) return joined;
    // d * (y % e) + x % d = (d * y + x % d) % (d * e)
    for (const AtomPtr& high : remainders) {
      if (high == low || coefficient_of(a, high) != weight * base) continue;
      const Expr both = mod(join_digits(base * high->a + Expr::of(low)), base * high->b);
      joined = a + weight * (both - base * Expr::of(high) - Expr::of(low));
      if (division_count(joined) < count) return joined;
    }
  }
  return std::nullopt;
}

Expr simplest_quotient(const Expr& a, const Expr& b) {
  const auto [quotient, remainder] = divide(a, b);
  return remainder == 0 ? quotient : quotient + divide_remainder(remainder, b);
}

Expr simplest_remainder(const Expr& a, const Expr& b) {
  Expr rest = divide(a, b).remainder;
  if (rest == 0) return rest;
  if (const auto quotient = fixed_quotient(rest, b)) return rest - b * *quotient;
  if (const auto digit = find_low_digit(rest, b)) {
    return digit->unit * mod(digit->high, digit->divisor) + digit->low;
  }
  for (const AtomPtr& inner : remainders_in(rest)) {
    const Expr weight = coefficient_of(rest, inner);
    if (exact_div(inner->b, b) && weight.is_constant()) {
      return mod(rest + weight * (inner->a - Expr::of(inner)), b);
    }
  }
  const int64_t most = b.range().max;
  return make_atom(Atom::Kind::mod, 0, rest, b, {0, is_saturated(most) ? most : most - 1});
}

Expr with_digits_joined(const Expr& a) {
  Expr result = a;
  while (auto joined = join_one_digit(result)) result = *std::move(joined);
  return result;
}

}  // namespace

std::optional<Expr> exact_div(const Expr& a, const Expr& b) {
  if (b.is_constant() && b.constant() <= 0) return std::nullopt;
  Division division = divide(a, b);
  if (division.remainder != 0) return std::nullopt;
  return std::move(division.quotient);
}

Expr floor_div(const Expr& a, const Expr& b) {
  if (b == 1) return a;
  return b.range().max <= 0 ? 0 : memoised<simplest_quotient>(a, b);
}

Expr ceil_div(const Expr& a, const Expr& b) { return floor_div(a + b - 1, b); }

Expr mod(const Expr& a, const Expr& b) {
  return b.range().max <= 1 ? 0 : memoised<simplest_remainder>(a, b);
}

Expr join_digits(const Expr& a) { return memoised<with_digits_joined>(a); }

}  // namespace quench
