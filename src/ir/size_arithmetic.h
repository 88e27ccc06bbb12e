#pragma once

#include <optional>
#include <vector>

#include "ir/scalar_op.h"
#include "shape/expr.h"

namespace quench::ir {

/// How far a float may be from the fraction that stands for it.
struct RoundingError {
  Expr bound;  ///< In units of 2^-24 / denominator.
  // Where the fraction is a whole number the float equals it, unless one of these is set.
  bool may_be_below = false;
  bool may_be_above = false;
  std::optional<double> of_constant;  ///< The relative error, if the float is a constant.
};

/// An element of a tensor, as a function of the sizes. The denominator is positive. It is 1 for an
/// integer, and a power of two for a float without an error.
struct Number {
  Expr numerator;
  Expr denominator = 1;
  std::optional<RoundingError> error;
};

/// Scalar operations on numbers. Each gives what the operation itself would in that type, provided
/// that all the conditions hold, or else gives nothing.
class SizeArithmetic {
 public:
  using Result = std::optional<Number>;

  static Result constant(Scalar value, DType dtype);
  Result unary(ScalarOp op, DType dtype, const Number& x);
  Result binary(ScalarOp op, DType dtype, const Number& x, const Number& y);
  /// `condition` is 0 or 1.
  static Result select(const Expr& condition, const Number& x, const Number& y);

  /// Expressions that may not be negative. They rule out wrapping, and rounding that matters.
  const std::vector<Expr>& conditions() const { return conditions_; }

 private:
  void need(const Expr& condition);
  Result in_type(Number x, DType dtype);
  Result cast(const Number& x, DType to);
  Result rounded(const Number& x, bool upwards);
  Result quotient(const Expr& a, const Expr& b, DType dtype);
  static Result with_error(ScalarOp op, DType dtype, const Number& x, const Number& y);

  std::vector<Expr> conditions_;
};

}  // namespace quench::ir
