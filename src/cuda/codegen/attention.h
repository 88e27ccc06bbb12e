#pragma once

#include <vector>

#include "cuda/codegen/kernel_writer.h"

namespace quench::cuda {

/// A request's AttentionTask with its batch axes joined, so that every function has three axes.
struct Attention {
  static constexpr int row_axis = 1;
  static constexpr int column_axis = 2;

  explicit Attention(const TacticRequest& request);

  /// A writer whose Problem has the sizes.
  KernelWriter writer() const;
  /// Whether it is the rows of q, k or v that lie side by side in memory.
  bool is_transposed(const Function& operand) const;

  const TacticRequest& request;
  Function q, k, v, scale, bias;
  Math math;
  Expr batches;
  Expr queries;
  Expr keys;
  int key_columns;
  int value_columns;
};

/// See kernels/attention_by_tiles.cuh. None if a tile does not fit in shared memory.
std::vector<KernelTactic> attention_by_tiles(const Attention& attention);
/// See kernels/attention_by_rows.cuh.
std::vector<KernelTactic> attention_by_rows(const Attention& attention);

}  // namespace quench::cuda
