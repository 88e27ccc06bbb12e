#pragma once

#include <optional>

#include "cuda/libraries/epilogue.h"

namespace quench::cuda {

/// One operand of a batched product, as BLAS sees it: lines of adjacent elements.
struct MatrixLayout {
  bool transposed = false;  ///< Whether its lines run along the first axis, not the second.
  int64_t line_stride = 0;
  int64_t batch_stride = 0;
  bool operator==(const MatrixLayout&) const = default;
};

/// result[batch, m, n] = a[batch, m, k] times b[batch, n, k], plus residual[batch, m, n].
struct Matrices {
  int64_t batch = 1, m = 1, n = 1, k = 1;
  MatrixLayout a, b, result, residual;
};

/// Merges a product's batch axes into one, and into m where they share b. Nothing if more than
/// one is left, or an operand has no adjacent axis. Without a residual its plan is the result's.
std::optional<Matrices> as_matrices(const View& a, const View& b, const Epilogue& epilogue);

}  // namespace quench::cuda
