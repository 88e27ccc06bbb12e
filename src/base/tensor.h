#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "base/bytes.h"
#include "base/dtype.h"

namespace quench {

/// Throws Error if a size is negative or the product overflows.
int64_t element_count(const Dims& dims);

/// One element: floats as double, integers and bool as int64 (u64 by its bits).
using Scalar = std::variant<double, int64_t>;
double to_double(Scalar value);
int64_t to_integer(Scalar value);  ///< Floats truncate and saturate; NaN gives 0.

/// A dense row-major array in host memory. Copies share the elements, which may be misaligned
/// when they lie in a mapped model file.
struct Tensor {
  DType dtype = DType::f32;
  Dims dims;
  Bytes bytes;

  static Tensor allocate(DType dtype, Dims dims);
  static Tensor filled(DType dtype, Dims dims, Scalar value);
  static Tensor of_floats(Dims dims, const std::vector<float>& values);
  static Tensor of_integers(Dims dims, const std::vector<int64_t>& values);  ///< As i64.

  int64_t size() const { return element_count(dims); }
  Scalar get(int64_t position) const;
  /// Converts to the tensor's type: floats round, integers wrap, bool is `value != 0`.
  void set(int64_t position, Scalar value) const;
};

/// The same tensor if it has that type already. Fast, and threaded, between the float types.
Tensor convert(const Tensor& tensor, DType dtype);

/// The greatest finite magnitude in a float tensor. Fast, and threaded.
double largest_magnitude(const Tensor& tensor);

}  // namespace quench
