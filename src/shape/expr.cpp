// Polynomials: their normal form, arithmetic, evaluation and text.

#include "shape/expr.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/limits.h"
#include "base/work.h"
#include "shape/atoms.h"

namespace quench {

struct Expr::Polynomial {
  std::vector<Term> terms;
  Range range;  // Without the constant.
  uint64_t hash = 0;
  uint64_t variable_mask = 0;
  int64_t complexity = 0;
};

namespace {

int64_t checked_add(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_add_overflow(a, b, &result)) fail("a size does not fit in 64 bits");
  return result;
}

int64_t checked_mul(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result)) fail("a size does not fit in 64 bits");
  return result;
}

void check_complexity(int64_t atoms) {
  if (atoms <= limits::expression_atoms) return;
  fail(
      "a size or an index has become a formula of over {} terms, which is the limit. Give the "
      "model's inputs fixed shapes, or export it with fewer reshapes in a row",
      limits::expression_atoms);
}

bool factors_before(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return a.factors.size() > b.factors.size();
  return std::lexicographical_compare(a.factors.begin(), a.factors.end(), b.factors.begin(),
                                      b.factors.end(), atom_before);
}

bool same_factors(const Term& a, const Term& b) {
  return std::ranges::equal(a.factors, b.factors, same_atom);
}

Expr rebuild_atom(const Atom& atom, const Expr& a, const Expr& b) {
  switch (atom.kind) {
    case Atom::Kind::floor_div:
      return floor_div(a, b);
    case Atom::Kind::mod:
      return mod(a, b);
    case Atom::Kind::min:
      return min(a, b);
    default:
      return max(a, b);
  }
}

/// `variables` masks those that may change; without it symbols may change too.
Expr replace_leaves(const Expr& a, const Replacement& replacement,
                    std::optional<uint64_t> variables) {
  if (a.is_constant() || (variables && (a.variable_mask() & *variables) == 0)) return a;
  const auto replace_atom = [&](const AtomPtr& atom) -> Expr {
    if (variables && (atom->variable_mask & *variables) == 0) return Expr::of(atom);
    if (!is_leaf(*atom)) {
      return rebuild_atom(*atom, replace_leaves(atom->a, replacement, variables),
                          replace_leaves(atom->b, replacement, variables));
    }
    if (auto value = replacement(*atom)) return *value;
    if (atom->kind == Atom::Kind::symbol || variables) return Expr::of(atom);
    return Expr::variable(atom->id, replace_leaves(atom->a, replacement, variables));
  };
  std::vector<Term> terms;
  int64_t constant = a.constant();
  for (const Term& term : a.terms()) {
    Expr value = term.coefficient;
    for (const AtomPtr& factor : term.factors) value = value * replace_atom(factor);
    terms.insert(terms.end(), value.terms().begin(), value.terms().end());
    constant = checked_add(constant, value.constant());
  }
  return Expr::sum(std::move(terms), constant);
}

std::string atom_text(const Atom& atom) {
  static constexpr const char* names[] = {"s", "i", "div", "mod", "min", "max"};
  const char* name = names[static_cast<int>(atom.kind)];
  if (is_leaf(atom)) return fmt::format("{}{}", name, atom.id);
  return fmt::format("{}({},{})", name, atom.a, atom.b);
}

}  // namespace

bool atom_before(const AtomPtr& a, const AtomPtr& b) {
  return std::tie(a->kind, a->id, a->hash) < std::tie(b->kind, b->id, b->hash);
}

bool same_atom(const AtomPtr& a, const AtomPtr& b) {
  return a == b || (a->hash == b->hash && a->kind == b->kind && a->id == b->id && a->a == b->a &&
                    a->b == b->b);
}

Expr make_atom(Atom::Kind kind, int id, const Expr& a, const Expr& b, Range range) {
  if (range.min == range.max && !is_saturated(range.min)) return range.min;
  Atom atom{kind, id, a, b, range};
  atom.hash = mix_hash(mix_hash(mix_hash(static_cast<uint64_t>(kind) + 1, id), a.hash()), b.hash());
  if (kind == Atom::Kind::symbol) atom.hash = mix_hash(mix_hash(atom.hash, range.min), range.max);
  atom.variable_mask =
      kind == Atom::Kind::variable ? variable_bit(id) : a.variable_mask() | b.variable_mask();
  return Expr::of(std::make_shared<const Atom>(std::move(atom)));
}

Expr Expr::symbol(int id, Range range, int64_t hint) {
  ensure(range.min <= range.max, "a symbol has a value");
  return make_atom(Atom::Kind::symbol, id, std::clamp(hint, range.min, range.max), 0, range);
}

Expr Expr::variable(int id, const Expr& extent) {
  const int64_t most = extent.range().max;
  // An axis that is 0 or 1 long keeps its variable, or it would pass for one that is not there.
  const int64_t last =
      is_saturated(most) ? most : std::max<int64_t>(most - 1, extent.is_constant() ? 0 : 1);
  return make_atom(Atom::Kind::variable, id, extent, 0, {0, last});
}

Expr Expr::of(AtomPtr atom) {
  std::vector<Term> terms(1);
  terms[0].factors.push_back(std::move(atom));
  return sum(std::move(terms), 0);
}

Expr Expr::sum(std::vector<Term> terms, int64_t constant) {
  int64_t factors = 0;
  for (const Term& term : terms) factors += std::ssize(term.factors);
  count_work(1 + factors);
  std::ranges::sort(terms, factors_before);
  for (size_t i = 1; i < terms.size(); ++i) {
    if (!same_factors(terms[i - 1], terms[i])) continue;
    terms[i].coefficient =
        checked_add(std::exchange(terms[i - 1].coefficient, 0), terms[i].coefficient);
  }
  std::erase_if(terms, [](const Term& term) { return term.coefficient == 0; });
  Polynomial polynomial = {std::move(terms)};

  Expr result = constant;
  if (polynomial.terms.empty()) return result;
  for (const Term& term : polynomial.terms) {
    Range range{term.coefficient, term.coefficient};
    polynomial.hash = mix_hash(polynomial.hash + 1, term.coefficient);
    for (const AtomPtr& factor : term.factors) {
      range = range * factor->range;
      polynomial.hash = mix_hash(polynomial.hash, factor->hash);
      polynomial.variable_mask |= factor->variable_mask;
      polynomial.complexity +=
          is_leaf(*factor) ? 1 : 1 + factor->a.complexity() + factor->b.complexity();
    }
    polynomial.range = polynomial.range + range;
  }
  check_complexity(polynomial.complexity);
  count_work(polynomial.complexity / 16);  // What is made is soon walked.
  result.polynomial_ = std::make_shared<const Polynomial>(std::move(polynomial));
  return result;
}

Expr Expr::with_constant(int64_t constant) const {
  Expr result = *this;
  result.constant_ = constant;
  return result;
}

std::span<const Term> Expr::terms() const {
  if (!polynomial_) return {};
  return polynomial_->terms;
}

const Atom* Expr::as_atom() const {
  const auto all = terms();
  const bool single =
      constant_ == 0 && all.size() == 1 && all[0].coefficient == 1 && all[0].factors.size() == 1;
  return single ? all[0].factors[0].get() : nullptr;
}

Range Expr::range() const {
  const Range offset{constant_, constant_};
  return polynomial_ ? polynomial_->range + offset : offset;
}

uint64_t Expr::variable_mask() const { return polynomial_ ? polynomial_->variable_mask : 0; }

int64_t Expr::complexity() const { return polynomial_ ? polynomial_->complexity : 0; }

bool Expr::has_variables() const { return variable_mask() != 0; }

bool Expr::uses(int variable) const {
  if ((variable_mask() & variable_bit(variable)) == 0) return false;
  if (variable < last_variable_bit) return true;
  bool found = false;
  for_each_atom(*this, [&](const Atom& atom) {
    found = found || (atom.kind == Atom::Kind::variable && atom.id == variable);
  });
  return found;
}

uint64_t Expr::hash() const { return mix_hash(polynomial_ ? polynomial_->hash : 1, constant_); }

bool Expr::operator==(const Expr& other) const {
  if (constant_ != other.constant_) return false;
  if (polynomial_ == other.polynomial_) return true;
  return hash() == other.hash() &&
         std::ranges::equal(terms(), other.terms(), [](const Term& a, const Term& b) {
           return a.coefficient == b.coefficient && same_factors(a, b);
         });
}

int64_t Expr::evaluate(std::span<const int64_t> symbols, std::span<const int64_t> variables) const {
  return evaluate_with(*this, [&](const Atom& leaf) {
    const auto values = leaf.kind == Atom::Kind::symbol ? symbols : variables;
    ensure(static_cast<size_t>(leaf.id) < values.size(), "every unknown has a value");
    return values[leaf.id];
  });
}

int64_t Expr::hint(std::span<const int64_t> variables) const {
  return evaluate_with(*this, [&](const Atom& leaf) {
    if (leaf.kind == Atom::Kind::symbol) return leaf.a.constant();
    return static_cast<size_t>(leaf.id) < variables.size() ? variables[leaf.id] : 0;
  });
}

Expr operator+(const Expr& a, const Expr& b) {
  const int64_t constant = checked_add(a.constant(), b.constant());
  if (b.is_constant()) return a.with_constant(constant);
  if (a.is_constant()) return b.with_constant(constant);
  std::vector<Term> terms;
  terms.reserve(a.terms().size() + b.terms().size());
  for (const Expr* x : {&a, &b}) terms.insert(terms.end(), x->terms().begin(), x->terms().end());
  return Expr::sum(std::move(terms), constant);
}

Expr operator-(const Expr& a) { return a * -1; }

Expr operator-(const Expr& a, const Expr& b) { return a + -b; }

Expr operator*(const Expr& a, const Expr& b) {
  if (a == 1) return b;
  if (b == 1) return a;
  if (a.is_constant() && b.is_constant()) return checked_mul(a.constant(), b.constant());
  check_complexity(a.complexity() * std::ssize(b.terms()) + b.complexity() * std::ssize(a.terms()));
  std::vector<Term> terms;
  const auto add_scaled = [&](const Expr& x, int64_t scale) {
    if (scale == 0) return;
    for (const Term& term : x.terms()) {
      terms.push_back({checked_mul(term.coefficient, scale), term.factors});
    }
  };
  add_scaled(a, b.constant());
  add_scaled(b, a.constant());
  for (const Term& x : a.terms()) {
    for (const Term& y : b.terms()) {
      Term term{checked_mul(x.coefficient, y.coefficient), {}};
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors), atom_before);
      terms.push_back(std::move(term));
    }
  }
  return Expr::sum(std::move(terms), checked_mul(a.constant(), b.constant()));
}

Expr replace(const Expr& a, const Replacement& replacement) {
  return replace_leaves(a, replacement, std::nullopt);
}

Expr substitute(const Expr& a, std::span<const Expr> values) {
  const auto value_of = [&](const Atom& leaf) -> std::optional<Expr> {
    if (static_cast<size_t>(leaf.id) < values.size()) return values[leaf.id];
    return std::nullopt;
  };
  return replace_leaves(a, value_of, ~uint64_t{0});
}

Expr substitute(const Expr& a, int variable, const Expr& value) {
  const auto value_of = [&](const Atom& leaf) -> std::optional<Expr> {
    if (leaf.id == variable) return value;
    return std::nullopt;
  };
  return replace_leaves(a, value_of, variable_bit(variable));
}

void for_each_atom(const Expr& a, const std::function<void(const Atom&)>& visit) {
  for (const Term& term : a.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (!is_leaf(*atom)) {
        for_each_atom(atom->a, visit);
        for_each_atom(atom->b, visit);
      }
      visit(*atom);
    }
  }
}

Expr coefficient_of(const Expr& a, const AtomPtr& atom) {
  Expr result;
  for (Term term : a.terms()) {
    const auto found = std::ranges::find_if(
        term.factors, [&](const AtomPtr& factor) { return same_atom(factor, atom); });
    if (found == term.factors.end()) continue;
    term.factors.erase(found);
    result = result + to_expr(std::move(term));
  }
  return result;
}

std::optional<Expr> stride_of(const Expr& a, int variable) {
  Expr stride;
  if (!a.uses(variable)) return stride;
  for (const Term& term : a.terms()) {
    Term rest{term.coefficient, {}};
    for (const AtomPtr& atom : term.factors) {
      if (atom->kind == Atom::Kind::variable && atom->id == variable) continue;
      if (atom->a.uses(variable) || atom->b.uses(variable)) return std::nullopt;
      rest.factors.push_back(atom);
    }
    const size_t degree = term.factors.size() - rest.factors.size();
    if (degree > 1) return std::nullopt;
    if (degree == 1) stride = stride + to_expr(std::move(rest));
  }
  return stride;
}

std::string to_string(const Expr& a) {
  std::string text;
  for (const Term& term : a.terms()) {
    if (!text.empty() && term.coefficient > 0) text += '+';
    if (term.coefficient == -1) {
      text += '-';
    } else if (term.coefficient != 1) {
      text += fmt::format("{}*", term.coefficient);
    }
    for (size_t i = 0; i < term.factors.size(); ++i) {
      text += (i == 0 ? "" : "*") + atom_text(*term.factors[i]);
    }
  }
  if (text.empty()) return std::to_string(a.constant());
  return a.constant() == 0 ? text : fmt::format("{}{:+}", text, a.constant());
}

}  // namespace quench
