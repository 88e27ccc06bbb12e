#pragma once

#include <functional>
#include <string>

#include "onnx/budget.h"
#include "onnx/model.h"
#include "onnx/wire.h"

namespace quench::onnx {

/// Where the elements of a model's tensors are.
struct TensorSource {
  Bytes file;  ///< That the messages point into.
  std::function<Bytes(const std::string& location)> open_external;
  Budget budget;
};

Initializer read_tensor(Message in, TensorSource& source);
Initializer read_sparse_tensor(Message in, TensorSource& source);

void read_entry(Message& in, std::map<std::string, std::string>& entries, Budget& budget);

/// Throws Error if it is over the limit.
void check_rank(size_t rank);

/// Throws Error if the number is too large to be a type's.
DType to_dtype(int64_t number);

/// Throws Error unless the text is a whole number that is not negative.
size_t parse_count(const std::string& text);

}  // namespace quench::onnx
