#pragma once

#include <optional>
#include <string_view>

namespace quench::onnx {

bool is_lfs_pointer(std::string_view content);

/// If the content is something that is often mistaken for an ONNX model: what it is and what to do,
/// as a clause that starts with "it is".
std::optional<std::string_view> describe_foreign_file(std::string_view content);

}  // namespace quench::onnx
