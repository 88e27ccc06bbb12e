#pragma once

#include <map>

#include "base/bytes.h"
#include "base/limits.h"

namespace quench::onnx {

/// The memory that reading one model may still take. Two bytes of a file can stand for a node, and
/// twenty for a vast tensor. Each function throws Error once it is spent.
class Budget {
 public:
  void spend(size_t bytes);
  size_t left() const { return left_; }

  /// For a tensor that lies in `file`. Tensors may share bytes, but an engine copies each.
  void claim(const Bytes& file, size_t bytes);

 private:
  size_t left_ = limits::reading_bytes;
  std::map<const void*, size_t> unclaimed_;  ///< By file.
};

}  // namespace quench::onnx
