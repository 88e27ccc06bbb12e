#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "shape/expr.h"

namespace quench {

using Shape = std::vector<Expr>;
/// One coordinate for each axis.
using Index = std::vector<Expr>;
/// Holds where every expression is at least 0; so an empty one always holds.
using Guard = std::vector<Expr>;

Shape to_shape(const Dims& dims);
std::optional<Dims> static_dims(const Shape& shape);
Dims evaluate(const Shape& shape, std::span<const int64_t> symbols);
Expr product(std::span<const Expr> sizes);
std::string to_string(const Shape& shape);  ///< "[s0,3,224]"

/// Variables `first`, `first` + 1, ... ranging over the shape.
Index variables_over(const Shape& shape, int first = 0);
std::vector<Expr> substitute(const std::vector<Expr>& list, std::span<const Expr> values);

/// Between an index and its position in row-major order.
Expr flatten(const Index& index, const Shape& shape);
Index unflatten(const Expr& position, const Shape& shape);

/// Adds `condition >= 0`, unless that is already known.
void add_condition(Guard& guard, const Expr& condition);
/// Adds 0 <= coordinate < size.
void add_bounds(Guard& guard, const Expr& coordinate, const Expr& size);

/// A finer view of a shape: each axis is cut into digits, most significant first.
struct Digits {
  Shape sizes;            ///< Of all the digits, in row-major order. None is 1.
  std::vector<int> axis;  ///< The axis that each digit belongs to.
  Index index;            ///< The coarse index, in terms of variables_over(sizes).
};

/// Cuts axes where `addresses` (over variables_over(shape), and no other variables) divide them,
/// so that as many addresses as can be are linear in the digits.
Digits split_into_digits(const Shape& shape, const std::vector<Expr>& addresses);

/// The elements of a shape, visited in another order.
struct Traversal {
  Shape sizes;
  Index index;    ///< Into the shape, over variables_over(sizes).
  Index inverse;  ///< Into `sizes`, over variables_over(shape).
};

/// The order in which `address` moves through memory most nearly forwards. Axes are cut into
/// digits only where those must change places.
Traversal memory_order(const Shape& shape, const Expr& address);

}  // namespace quench
