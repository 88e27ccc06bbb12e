#pragma once

#include <functional>
#include <string>

#include "onnx/model.h"
#include "onnx/wire.h"

namespace quench::onnx {

/// Where the elements of a model's tensors are.
struct TensorSource {
  Bytes file;  ///< That the messages point into.
  std::function<Bytes(const std::string& location)> open_external;
};

Initializer read_tensor(Message in, const TensorSource& source);
Initializer read_sparse_tensor(Message in, const TensorSource& source);

/// Throws Error if the number is too large to be a type's.
DType to_dtype(int64_t number);

/// Throws Error unless the text is a whole number that is not negative.
size_t parse_count(const std::string& text);

}  // namespace quench::onnx
