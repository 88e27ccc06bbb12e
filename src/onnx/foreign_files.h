#pragma once

#include <optional>
#include <string_view>

namespace quench::onnx {

/// What a download may leave in place of any file: nothing, a Git LFS pointer or a web page. The
/// marks are too long for weights to have by chance. Gives a clause as below.
std::optional<std::string_view> describe_failed_download(std::string_view content);

/// What follows the JSON metadata that Ultralytics writes before an engine; or else all of it.
std::string_view without_ultralytics_header(std::string_view content);

/// If the content is something that is often mistaken for an ONNX model: what it is and what to do,
/// as a clause that starts with "it is".
std::optional<std::string_view> describe_foreign_file(std::string_view content);

}  // namespace quench::onnx
