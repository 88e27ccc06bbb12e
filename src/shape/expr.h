#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace quench {

/// Inclusive bounds. They saturate at the limits of int64.
struct Range {
  int64_t min = 0;
  int64_t max = 0;
};

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

/// `coefficient` times the product of `factors`, which are sorted and never empty.
struct Term {
  int64_t coefficient = 1;
  std::vector<AtomPtr> factors;
};

/// A symbolic integer: a polynomial over atoms, kept simplified. Immutable and cheap to copy.
///
/// There are two kinds of unknown. A *symbol* is a dynamic size, set once for a run. A *variable*
/// is a loop index in [0, extent). `==` compares spellings; `provably_*` compare values.
class Expr {
 public:
  Expr(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)
  /// `hint` is the typical value, which heuristics and tuning assume. One-value ranges fold.
  static Expr symbol(int id, Range range, int64_t hint);
  /// An extent of 1 folds to 0.
  static Expr variable(int id, const Expr& extent);
  static Expr of(AtomPtr atom);
  /// Sorts and combines the terms.
  static Expr sum(std::vector<Term> terms, int64_t constant);

  bool is_constant() const { return !polynomial_; }
  int64_t constant() const { return constant_; }  ///< The constant term.
  Expr with_constant(int64_t constant) const;
  std::span<const Term> terms() const;
  const Atom* as_atom() const;  ///< Null unless the expression is exactly one atom.

  Range range() const;
  bool has_variables() const;
  bool uses(int variable) const;
  uint64_t variable_mask() const;  ///< Bit min(id, 63) for each variable.
  int64_t complexity() const;      ///< How many atoms it has, at every depth.
  uint64_t hash() const;
  bool operator==(const Expr& other) const;

  /// Division by zero gives 0.
  int64_t evaluate(std::span<const int64_t> symbols, std::span<const int64_t> variables = {}) const;
  /// The value with every symbol at its hint.
  int64_t hint(std::span<const int64_t> variables = {}) const;

 private:
  struct Polynomial;
  int64_t constant_;
  std::shared_ptr<const Polynomial> polynomial_;
};

struct Atom {
  enum class Kind : std::uint8_t { symbol, variable, floor_div, mod, min, max };
  Kind kind = Kind::symbol;
  int id = 0;  ///< Of a symbol or variable.
  Expr a;      ///< The first operand; a variable's extent; a symbol's hint.
  Expr b;
  Range range;
  uint64_t hash = 0;
  uint64_t variable_mask = 0;
};

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
/// The divisor must be positive. Rounds down, so `mod` is never negative.
Expr floor_div(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
Expr mod(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
/// 1 where a < b, else 0.
Expr less_than(const Expr& a, const Expr& b);

/// a / b, if b divides a term by term.
std::optional<Expr> exact_div(const Expr& a, const Expr& b);
/// Rejoins digits: (x / d) * d + x % d becomes x.
Expr join_digits(const Expr& a);

bool provably_nonnegative(const Expr& a);
inline bool provably_less(const Expr& a, const Expr& b) { return provably_nonnegative(b - a - 1); }
bool provably_equal(const Expr& a, const Expr& b);
bool provably_differ(const Expr& a, const Expr& b);

/// Replaces, at once, each symbol or variable for which `replacement` has a value, and simplifies.
using Replacement = std::function<std::optional<Expr>(const Atom&)>;
Expr replace(const Expr& a, const Replacement& replacement);
/// Variable `i` becomes `values[i]`; those beyond stay.
Expr substitute(const Expr& a, std::span<const Expr> values);
Expr substitute(const Expr& a, int variable, const Expr& value);
/// Visits atoms at every depth, operands first. Does not look into extents.
void for_each_atom(const Expr& a, const std::function<void(const Atom&)>& visit);

/// `s` where a = s * variable + rest, and neither `s` nor `rest` uses the variable.
std::optional<Expr> stride_of(const Expr& a, int variable);

/// Symbols print as s0, s1, ... and variables as i0, i1, ...
std::string to_string(const Expr& a);

}  // namespace quench

template <>
struct fmt::formatter<quench::Expr> : fmt::formatter<fmt::string_view> {
  auto format(const quench::Expr& a, format_context& context) const {
    return fmt::format_to(context.out(), "{}", quench::to_string(a));
  }
};
