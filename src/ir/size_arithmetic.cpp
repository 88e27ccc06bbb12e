#include "ir/size_arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace quench::ir {
namespace {

constexpr int single_digits = std::numeric_limits<float>::digits;

int digits_of(DType dtype) {
  return dtype == DType::f64 ? std::numeric_limits<double>::digits : single_digits;
}

int64_t power_of_two(int exponent) { return int64_t{1} << static_cast<unsigned>(exponent); }

Expr magnitude(const Expr& a) { return max(a, -a); }

Expr truncating_div(const Expr& a, const Expr& b) {
  return floor_div(max(a, 0), b) - floor_div(max(-a, 0), b);
}

double greatest_magnitude(const Expr& a);

double greatest_magnitude(const Atom& atom) {
  const double by_range = std::max(std::abs(static_cast<double>(atom.range.min)),
                                   std::abs(static_cast<double>(atom.range.max)));
  if (atom.kind == Atom::Kind::symbol || atom.kind == Atom::Kind::variable) return by_range;
  return std::min(by_range, std::max(greatest_magnitude(atom.a), greatest_magnitude(atom.b)));
}

/// Ranges alone would have any three sizes overflow 64 bits. But a product of distinct sizes counts
/// the elements of a tensor, which memory bounds.
double greatest_magnitude(const Expr& a) {
  constexpr double most_elements = 0x1p44;
  double total = std::abs(static_cast<double>(a.constant()));
  for (const Term& term : a.terms()) {
    double distinct = 1;
    double repeated = 1;
    double limit = most_elements;
    for (size_t i = 0; i < term.factors.size(); ++i) {
      const double factor = greatest_magnitude(*term.factors[i]);
      const bool repeats = i > 0 && term.factors[i]->hash == term.factors[i - 1]->hash;
      (repeats ? repeated : distinct) *= factor;
      limit = std::max(limit, factor);
    }
    total += std::abs(static_cast<double>(term.coefficient)) * std::min(distinct, limit) * repeated;
  }
  return total;
}

bool fits_64_bits(const Expr& a) {
  const auto [least, most] = a.range();
  return a.is_constant() ||
         (least > std::numeric_limits<int64_t>::min() &&
          most < std::numeric_limits<int64_t>::max()) ||
         greatest_magnitude(a) < 0x1p63;
}

/// The numerators of two exact numbers, over one denominator.
struct Aligned {
  Expr a, b, denominator;
};

Aligned aligned(const Number& x, const Number& y) {
  const int64_t common = std::lcm(x.denominator.constant(), y.denominator.constant());
  return {x.numerator * (common / x.denominator.constant()),
          y.numerator * (common / y.denominator.constant()), common};
}

Number negated(Number x) {
  x.numerator = -x.numerator;
  if (x.error) std::swap(x.error->may_be_below, x.error->may_be_above);
  return x;
}

}  // namespace

/// A float becomes the simplest fraction that rounds to it: 0.7f is 7 / 10, and an error.
SizeArithmetic::Result SizeArithmetic::constant(Scalar value, DType dtype) {
  constexpr int64_t largest_denominator = 4096;
  if (!is_float(dtype)) return Number{to_integer(value)};
  const double real = to_double(value);
  if (!(std::abs(real) < 1e15)) return std::nullopt;
  for (int64_t denominator = 1; denominator <= largest_denominator; ++denominator) {
    const auto q = static_cast<double>(denominator);
    const double p = std::round(real * q);
    if ((dtype == DType::f32 ? static_cast<float>(p / q) : p / q) != real) continue;
    Number number = {static_cast<int64_t>(p), denominator};
    if (const double excess = std::fma(real, q, -p); excess != 0) {
      number.error = RoundingError{.bound = magnitude(number.numerator), .of_constant = excess / p};
    }
    return number;
  }
  return std::nullopt;
}

void SizeArithmetic::need(const Expr& condition) {
  if (!provably_nonnegative(condition)) conditions_.push_back(condition);
}

/// The result of an operation whose true value is `x`.
SizeArithmetic::Result SizeArithmetic::in_type(Number x, DType dtype) {
  if (dtype == DType::boolean) return Number{min(x.numerator, 1)};
  if (dtype == DType::i64) return fits_64_bits(x.numerator) ? Result(x) : std::nullopt;
  if (const std::optional<Expr> whole = exact_div(x.numerator, x.denominator)) x = {*whole};
  const int64_t limit = power_of_two(is_float(dtype) ? digits_of(dtype) : bit_width(dtype) - 1);
  need(x.numerator + limit);
  need(limit - (is_float(dtype) ? 0 : 1) - x.numerator);
  return x;
}

/// A fraction that is not whole is at least 1 / denominator from every whole number.
SizeArithmetic::Result SizeArithmetic::rounded(const Number& x, bool upwards) {
  if (x.error) {
    if (upwards ? x.error->may_be_above : x.error->may_be_below) return std::nullopt;
    need(power_of_two(single_digits) - 1 - x.error->bound);
  }
  return Number{upwards ? ceil_div(x.numerator, x.denominator)
                        : floor_div(x.numerator, x.denominator)};
}

SizeArithmetic::Result SizeArithmetic::cast(const Number& x, DType to) {
  if (!x.error) {
    if (to == DType::boolean) return Number{less_than(0, x.numerator) + less_than(x.numerator, 0)};
    if (is_float(to)) return in_type(x, to);
    const Number whole = {x.denominator == 1 ? x.numerator
                                             : truncating_div(x.numerator, x.denominator)};
    return to == DType::i64 ? whole : in_type(whole, to);
  }
  if (is_float(to)) {
    Number result = x;
    result.error->bound = x.error->bound + magnitude(x.numerator) + 1;
    result.error->of_constant.reset();
    return result;
  }
  if (to == DType::boolean || !rounded(x, false)) return std::nullopt;
  if (!provably_nonnegative(x.numerator) && !rounded(x, true)) return std::nullopt;
  return in_type({truncating_div(x.numerator, x.denominator)}, to);
}

SizeArithmetic::Result SizeArithmetic::unary(ScalarOp op, DType dtype, const Number& x) {
  switch (op) {
    case ScalarOp::cast:
      return cast(x, dtype);
    case ScalarOp::neg:
      return x.error ? negated(x) : in_type(negated(x), dtype);
    case ScalarOp::abs:
      return x.error ? std::nullopt : in_type({magnitude(x.numerator), x.denominator}, dtype);
    case ScalarOp::floor:
    case ScalarOp::ceil:
      return rounded(x, op == ScalarOp::ceil);
    case ScalarOp::bit_not:
      return Number{(dtype == DType::boolean ? 1 : -1) - x.numerator};
    default:
      return std::nullopt;
  }
}

SizeArithmetic::Result SizeArithmetic::quotient(const Expr& a, const Expr& b, DType dtype) {
  if (!provably_nonnegative(b)) return std::nullopt;
  if (!is_float(dtype)) return Number{truncating_div(a, b)};
  need(b - 1);
  if (const std::optional<Expr> whole = exact_div(a, b)) return in_type({*whole}, dtype);
  Number result = {a, b};
  if (const auto times = provably_less(0, a) ? exact_div(b, a) : std::nullopt) result = {1, *times};
  const Expr& denominator = result.denominator;
  if (denominator.is_constant() &&
      std::has_single_bit(static_cast<uint64_t>(denominator.constant()))) {
    return in_type(result, dtype);
  }
  result.error = RoundingError{magnitude(result.numerator)};
  return result;
}

/// `x` has an error. It can be followed through n * 0.7 and n / 3 + 1, but little further.
SizeArithmetic::Result SizeArithmetic::with_error(ScalarOp op, DType dtype, const Number& x,
                                                  const Number& y) {
  if (!x.error || y.error) return std::nullopt;
  RoundingError error = *x.error;
  const std::optional<double> relative = std::exchange(error.of_constant, std::nullopt);
  if (op == ScalarOp::add && y.denominator == 1) {
    const Expr sum = x.numerator + y.numerator * x.denominator;
    error.bound = error.bound + magnitude(sum) + 1;
    return Number{sum, x.denominator, error};
  }
  if (op != ScalarOp::mul || !relative) return std::nullopt;
  const Expr product = x.numerator * y.numerator;
  // Off by less than this, a product that should be whole is rounded back to that.
  const bool strays = std::abs(*relative) >= std::ldexp(1.0, -digits_of(dtype) - 1);
  const bool has_either_sign = !provably_nonnegative(product);
  error.bound = magnitude(product) * 2 + 1;
  error.may_be_below = strays && (*relative < 0 || has_either_sign);
  error.may_be_above = strays && (*relative > 0 || has_either_sign);
  return Number{product, x.denominator * y.denominator, error};
}

SizeArithmetic::Result SizeArithmetic::binary(ScalarOp op, DType dtype, const Number& x,
                                              const Number& y) {
  if (x.error || y.error) {
    if (op == ScalarOp::sub) return binary(ScalarOp::add, dtype, x, negated(y));
    return x.error ? with_error(op, dtype, x, y) : with_error(op, dtype, y, x);
  }
  if (op == ScalarOp::mul) {
    return in_type({x.numerator * y.numerator, x.denominator * y.denominator}, dtype);
  }
  const auto [a, b, common] = aligned(x, y);
  const bool logical = dtype == DType::boolean;
  switch (op) {
    case ScalarOp::add:
      return in_type({a + b, common}, dtype);
    case ScalarOp::sub:
      return in_type({a - b, common}, dtype);
    case ScalarOp::min:
      return Number{min(a, b), common};
    case ScalarOp::max:
      return Number{max(a, b), common};
    case ScalarOp::div:
      return quotient(a, b, dtype);
    case ScalarOp::rem:
      if (!provably_nonnegative(b)) return std::nullopt;
      if (is_float(dtype)) need(b - 1);
      return Number{mod(max(a, 0), b) - mod(max(-a, 0), b), common};
    case ScalarOp::equal:
      return Number{1 - less_than(a, b) - less_than(b, a)};
    case ScalarOp::less:
      return Number{less_than(a, b)};
    case ScalarOp::less_equal:
      return Number{1 - less_than(b, a)};
    case ScalarOp::bit_and:
      return logical ? Result(Number{min(a, b)}) : std::nullopt;
    case ScalarOp::bit_or:
      return logical ? Result(Number{max(a, b)}) : std::nullopt;
    case ScalarOp::bit_xor:
      return logical ? Result(Number{max(a, b) - min(a, b)}) : std::nullopt;
    default:
      return std::nullopt;
  }
}

SizeArithmetic::Result SizeArithmetic::select(const Expr& condition, const Number& x,
                                              const Number& y) {
  if (x.error || y.error) return std::nullopt;
  const auto [a, b, common] = aligned(x, y);
  return Number{condition * a + (1 - condition) * b, common};
}

}  // namespace quench::ir
