#pragma once

#include <string>

#include "cuda/codegen/kernel.h"

namespace quench::cuda {

/// How the rows and columns of a body are dealt out to threads.
struct LoopLayout {
  /// A thread has `row_steps` groups of `row_lanes` adjacent rows, `row_period` groups apart.
  int row_lanes = 1;
  int row_steps = 1;
  Expr row_period = 1;
  int row_threads = 1;

  /// It has `column_steps` groups of `column_lanes` adjacent columns, `column_threads` groups
  /// apart. If those cover the row, values stay in registers; else each pass over it is a loop.
  int column_lanes = 1;
  int column_steps = 1;
  int column_threads = 1;

  /// Whether neighbouring threads have neighbouring rows, rather than columns.
  bool rows_adjacent = true;

  int rows_per_thread() const { return row_lanes * row_steps; }
  /// How many warps have a part of each row.
  int warps_per_row() const;
  std::string name() const;
};

int shared_bytes_for(const Body& body, const LoopLayout& layout);

/// `body` is the request's, perhaps with its rows and columns cut differently.
Kernel loop_kernel(const TacticRequest& request, const Body& body, const LoopLayout& layout);

}  // namespace quench::cuda
