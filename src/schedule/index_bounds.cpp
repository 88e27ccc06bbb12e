#include "schedule/index_bounds.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "base/error.h"

namespace quench {
namespace {

constexpr int64_t too_large = largest_narrow_index + 1;

/// Of the sum of the terms' magnitudes, which no partial sum exceeds.
double interval_bound(const Expr& expr) {
  double bound = std::abs(static_cast<double>(expr.constant()));
  for (const Term& term : expr.terms()) {
    double magnitude = std::abs(static_cast<double>(term.coefficient));
    for (const AtomPtr& factor : term.factors) {
      magnitude *=
          std::max(-static_cast<double>(factor->range.min), static_cast<double>(factor->range.max));
    }
    bound += magnitude;
  }
  return bound;
}

Expr symbolic_bound(const Expr& expr);

Expr symbolic_bound(const AtomPtr& atom) {
  const bool is_nonnegative = atom->range.min >= 0;
  if (atom->variable_mask == 0) {
    return is_nonnegative ? Expr::of(atom) : max(Expr::of(atom), -Expr::of(atom));
  }
  switch (atom->kind) {
    case Atom::Kind::variable:
      return symbolic_bound(atom->a) - 1;
    case Atom::Kind::mod:
      return symbolic_bound(atom->b) - 1;
    case Atom::Kind::floor_div:
      if (atom->b.has_variables()) return symbolic_bound(atom->a);
      return floor_div(symbolic_bound(atom->a), atom->b) + (is_nonnegative ? 0 : 1);
    default:
      const Expr a = symbolic_bound(atom->a);
      const Expr b = symbolic_bound(atom->b);
      return atom->kind == Atom::Kind::min && is_nonnegative ? min(a, b) : max(a, b);
  }
}

Expr symbolic_bound(const Expr& expr) {
  Expr bound = std::abs(expr.constant());
  for (const Term& term : expr.terms()) {
    Expr magnitude = std::abs(term.coefficient);
    for (const AtomPtr& factor : term.factors) magnitude = magnitude * symbolic_bound(factor);
    bound = bound + magnitude;
  }
  return bound;
}

class BoundFinder {
 public:
  void add_intermediates(const Expr& expr) {
    for_each_atom(expr, [&](const Atom& atom) {
      if (atom.kind == Atom::Kind::symbol || atom.kind == Atom::Kind::variable) return;
      add(atom.a);
      add(atom.b);
    });
  }

  void add(const Access& access) {
    add_intermediates(access.offset);
    for (const Expr& condition : access.guard) {
      add_intermediates(condition);
      add(condition);
    }
  }

  /// An `index` instruction is left out: a back end computes it in 64 bits unless it provably fits.
  void add(const std::vector<Instruction>& code) {
    for (const Instruction& instruction : code) {
      add(instruction.access);
      if (instruction.kind == Instruction::Kind::bind) add_intermediates(instruction.expr);
    }
  }

  void add(const Task& task) {
    if (const auto* scan = std::get_if<ScanTask>(&task)) add(scan->operand.code);
    if (const auto* sort = std::get_if<SortTask>(&task)) add(sort->operand.code);
    if (const auto* nms = std::get_if<NmsTask>(&task)) {
      add(nms->scores.code);
      add(nms->boxes.code);
    }
    if (const auto* attention = std::get_if<AttentionTask>(&task)) {
      for (const Function* function :
           {&attention->q, &attention->k, &attention->v, &attention->scale, &attention->bias}) {
        add(function->code);
      }
    }
  }

  std::vector<Expr> take() { return std::move(bounds_); }

 private:
  void add(const Expr& expr) {
    if (interval_bound(expr) <= std::numeric_limits<int32_t>::max()) return;
    if (!seen_.insert(expr).second) return;
    try {
      const Expr bound = symbolic_bound(expr);
      bounds_.push_back(bound.hint() <= largest_narrow_index ? bound : too_large);
    } catch (const Error&) {
      bounds_.emplace_back(too_large);  // The bound itself overflows.
    }
  }

  std::vector<Expr> bounds_;
  std::unordered_set<Expr, ExprHash> seen_;
};

}  // namespace

std::vector<Expr> intermediate_bounds(const Region& region, const std::vector<Expr>& sizes) {
  BoundFinder finder;
  for (const Expr& size : sizes) finder.add_intermediates(size);
  finder.add(region.task);
  finder.add(region.body.code);
  for (const Store& store : region.body.stores) finder.add(store.access);
  return finder.take();
}

}  // namespace quench
