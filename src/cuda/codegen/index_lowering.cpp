#include "cuda/codegen/index_lowering.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "cuda/codegen/spelling.h"

namespace quench::cuda {
namespace {

using Id = ScalarGraph::Id;

bool fits_int(int64_t value) {
  return value > std::numeric_limits<int>::min() && value <= std::numeric_limits<int>::max();
}

/// Whether `test` holds for the expression and for the operands of every atom in it.
template <typename Test>
bool holds_throughout(const Expr& expr, Test test) {
  bool holds = test(expr);
  for_each_atom(expr, [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::symbol || atom.kind == Atom::Kind::variable) return;
    holds = holds && test(atom.a) && test(atom.b);
  });
  return holds;
}

bool literals_fit_int(const Expr& expr) {
  return holds_throughout(expr, [](const Expr& part) {
    return fits_int(part.constant()) &&
           std::ranges::all_of(part.terms(), fits_int, &Term::coefficient);
  });
}

bool values_fit_int(const Expr& expr) {
  return holds_throughout(expr, [](const Expr& part) {
    double bound = std::abs(static_cast<double>(part.constant()));
    for (const Term& term : part.terms()) {
      double magnitude = std::abs(static_cast<double>(term.coefficient));
      for (const AtomPtr& factor : term.factors) {
        magnitude *= std::max(-static_cast<double>(factor->range.min),
                              static_cast<double>(factor->range.max));
      }
      bound += magnitude;
    }
    return bound <= std::numeric_limits<int>::max();
  });
}

std::string index_literal(int64_t value) {
  return fits_int(value) ? std::to_string(value) : literal(value, DType::i64);
}

/// " + 3" or " - 3", as it follows another term.
std::string addend(int64_t value) {
  return value < 0 && fits_int(value) ? " - " + index_literal(-value)
                                      : " + " + index_literal(value);
}

std::string_view index_type(bool wide) { return wide ? "long long" : "index_t"; }

}  // namespace

int64_t term_divisor(const Expr& expr) {
  int64_t divisor = 0;
  for (const Term& term : expr.terms()) divisor = std::gcd(divisor, term.coefficient);
  return divisor;
}

Expr lowest_terms(const Expr& condition) {
  const int64_t divisor = term_divisor(condition);
  return divisor > 1 ? floor_div(condition, divisor) : condition;
}

Expr IndexLowering::variable(Id node, const Expr& extent) {
  auto position = std::ranges::find(variables_, node);
  if (position == variables_.end()) position = variables_.insert(position, node);
  return Expr::variable(static_cast<int>(position - variables_.begin()), extent);
}

Id IndexLowering::index(const Expr& expr) {
  if (literals_fit_int(expr)) return polynomial(expr, false);
  return graph_.phrase("index_t($)", {polynomial(expr, true)});
}

Id IndexLowering::wide_index(const Expr& expr) {
  return graph_.phrase("static_cast<long long>($)", {polynomial(expr, !values_fit_int(expr))});
}

Id IndexLowering::holds(const Guard& guard) {
  std::vector<Id> conditions;
  for (const Expr& nonnegative : guard) conditions.push_back(condition(nonnegative));
  std::ranges::sort(conditions);
  conditions.erase(std::unique(conditions.begin(), conditions.end()), conditions.end());
  return std::accumulate(conditions.begin(), conditions.end(), truth(true),
                         [&](Id all, Id next) { return both(all, next); });
}

Id IndexLowering::both(Id a, Id b) {
  if (a == truth(true) || b == truth(false)) return b;
  if (b == truth(true) || a == truth(false)) return a;
  return graph_.value("bool", "$ & $", {a, b});
}

// The constant stays apart from the other terms, so that neighbours share those.
Id IndexLowering::polynomial(const Expr& expr, bool wide) {
  if (expr.is_constant()) return graph_.leaf(index_literal(expr.constant()));
  if (expr.constant() != 0) {
    return graph_.phrase("($" + addend(expr.constant()) + ")",
                         {polynomial(expr.with_constant(0), wide)});
  }
  if (const Atom* only = expr.as_atom()) return atom(*only, wide);
  std::string pattern;
  std::vector<Id> operands;
  for (const Term& term : expr.terms()) {
    if (term.coefficient == 1) {
      pattern += " + ";
    } else if (term.coefficient == -1) {
      pattern += " - ";
    } else {
      pattern += addend(term.coefficient) + " * ";
    }
    for (const AtomPtr& factor : term.factors) {
      pattern += &factor == &term.factors.front() ? "$" : " * $";
      operands.push_back(atom(*factor, wide));
    }
  }
  pattern.replace(0, 3, pattern.starts_with(" - ") ? "-" : "");
  return graph_.value(index_type(wide), pattern, operands);
}

Id IndexLowering::atom(const Atom& atom, bool wide) {
  if (atom.kind == Atom::Kind::symbol || atom.kind == Atom::Kind::variable) {
    const Id leaf = atom.kind == Atom::Kind::symbol ? graph_.leaf(writer_.symbol_name(atom.id))
                                                    : variables_.at(atom.id);
    return wide ? graph_.phrase("static_cast<long long>($)", {leaf}) : leaf;
  }
  const std::string_view type = index_type(wide);
  const Id a = polynomial(atom.a, wide);
  const Id b = polynomial(atom.b, wide);
  const auto call = [&](std::string_view function) {
    return graph_.value(type, fmt::format("{}<{}>($, $)", function, type), {a, b});
  };
  if (atom.kind == Atom::Kind::min) return call("lesser");
  if (atom.kind == Atom::Kind::max) return call("greater");
  const Id quotient = call(provably_nonnegative(atom.a) ? "quotient" : "floor_quotient");
  if (atom.kind == Atom::Kind::floor_div) return quotient;
  return graph_.value(type, "$ - $ * $", {a, quotient, b});
}

Id IndexLowering::condition(const Expr& nonnegative) {
  if (provably_nonnegative(nonnegative)) return truth(true);
  if (nonnegative.range().max < 0) return truth(false);
  const Expr reduced = lowest_terms(nonnegative);
  if (reduced.is_constant()) return truth(reduced.constant() >= 0);
  const Expr terms = reduced.with_constant(0);
  const bool wide = !literals_fit_int(reduced);
  if (terms.terms()[0].coefficient < 0) {
    return graph_.phrase("($ <= " + index_literal(reduced.constant()) + ")",
                         {polynomial(-terms, wide)});
  }
  return graph_.phrase("($ >= " + index_literal(-reduced.constant()) + ")",
                       {polynomial(terms, wide)});
}

}  // namespace quench::cuda
