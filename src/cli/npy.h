#pragma once

#include <filesystem>

#include "base/tensor.h"

/// NumPy's .npy files.
namespace quench::cli {

/// Any version, byte order and element order. The result is row-major and little-endian.
Tensor parse_npy(const Bytes& file);
Tensor read_npy(const std::filesystem::path& path);
/// Whether its elements are strings or Python objects.
bool holds_text(const std::filesystem::path& path);

/// NumPy has no bfloat16, so that is written as float32.
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace quench::cli
