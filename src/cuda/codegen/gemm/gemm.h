#pragma once

#include <vector>

#include "cuda/codegen/kernel.h"

namespace quench::cuda {

/// An axis of a GEMM's rows. Row i of it reads A at i * stride - pad + j * dilation, for each j in
/// the window. A matrix has windows of 1.
struct RowAxis {
  Expr size;
  Expr pitch;  ///< Of A, in elements.
  Expr input_size;
  int64_t window = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  Expr pad = 0;

  /// How much of A this many neighbouring rows cover.
  int64_t span(int64_t rows) const { return (rows - 1) * stride + (window - 1) * dilation + 1; }
  bool reads_padding() const;
};

/// An axis along which B changes: a batch axis of a MatMul, or the groups of a Conv.
struct BatchAxis {
  Expr size;
  Expr a_pitch;
  Expr b_pitch;
};

struct GemmOperand {
  int buffer = 0;
  Expr offset;
  Expr channel_pitch = 1;
  Buffer::Kind kind = Buffer::Kind::temporary;
  /// The most bytes, up to 16, that are contiguous along K and always aligned.
  int piece_bytes = 16;
  /// Whether it is the rows (for B, the columns) that are adjacent in memory.
  bool rows_adjacent = false;

  bool is_constant() const { return kind == Buffer::Kind::constant; }
};

/// A MatMul, or a Conv as an implicit GEMM: for each batch, A[rows, K] times B[columns, K]. K runs
/// over the positions of the window, and within each over the channels.
struct Gemm {
  Math math = Math::f32;
  /// Outermost first, without axes of 1, and merged where memory allows.
  std::vector<BatchAxis> batch_axes;
  std::vector<RowAxis> row_axes;  ///< Likewise, but never empty.
  Expr columns;
  Expr column_pitch;  ///< Of B.
  Expr channels;
  /// Whether the batches lie side by side in the result, rather than one below another.
  bool grouped = false;
  GemmOperand a;
  GemmOperand b;

  int element_bytes() const { return static_cast<int>(byte_size(operand_type(math, 0))); }
  Shape batch_shape() const;
  Shape row_shape() const;
  Shape window_shape() const;
  Expr batches() const { return product(batch_shape()); }
  Expr rows() const { return product(row_shape()); }
  int64_t window_size() const { return product(window_shape()).constant(); }
  Expr k_size() const { return channels * window_size(); }
};

/// Of a region with a MatMulTask or a ConvTask.
Gemm gemm_of(const Schedule& schedule, const Region& region);

}  // namespace quench::cuda
