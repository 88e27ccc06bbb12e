#pragma once

#include <optional>
#include <vector>

#include "schedule/schedule.h"

/// A region of fixed sizes, in the terms that libraries take.
namespace quench::cuda {

/// A tensor in a buffer. As in Strided, a stride is 0 on a broadcast axis and on one of size 1.
struct View {
  int buffer = 0;
  DType dtype = DType::f32;
  int64_t offset = 0;
  Dims dims;
  Dims strides;

  static View dense(int buffer, DType dtype, Dims dims);
  /// Whether the elements along the axis are next to each other.
  bool is_adjacent(size_t axis) const { return dims[axis] == 1 || strides[axis] == 1; }
};

/// result = relu(product + bias + residual), with any of the three steps left out. All the views
/// have the product's shape and adjacent columns.
struct Epilogue {
  View result;
  std::optional<View> bias;  ///< The same for each row.
  std::optional<View> residual;
  bool relu = false;
};

/// The body as an Epilogue, if that is all it does. `dims` is the shape of the task's result.
std::optional<Epilogue> match_epilogue(const std::vector<Buffer>& buffers, const Body& body,
                                       const Dims& dims);

}  // namespace quench::cuda
