#pragma once

#include <string>

#include "cuda/codegen/kernel.h"

namespace quench::cuda {

/// How the rows and columns of a body are mapped to threads.
struct LoopLayout {
  /// A thread has `row_steps` vectors of `row_vector_width` rows, `row_period` vectors apart.
  int row_vector_width = 1;
  int row_steps = 1;
  Expr row_period = 1;
  int row_threads = 1;

  /// It has `column_steps` vectors of `column_vector_width` columns, `column_threads` vectors
  /// apart. If those cover the row, values stay in registers; else each pass over it is a loop.
  int column_vector_width = 1;
  int column_steps = 1;
  int column_threads = 1;

  /// Whether neighbouring threads have neighbouring rows, rather than columns.
  bool rows_adjacent = true;

  int rows_per_thread() const { return row_vector_width * row_steps; }
  /// How many warps have a part of each row.
  int warps_per_row() const;
  std::string name() const;
};

inline bool is_reduce(const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::reduce;
}

int shared_bytes_for(const Body& body, const LoopLayout& layout);

/// `body` is the request's, perhaps with its rows and columns cut differently.
Kernel loop_kernel(const TacticRequest& request, const Body& body, const LoopLayout& layout);

}  // namespace quench::cuda
