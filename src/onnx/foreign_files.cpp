#include "onnx/foreign_files.h"

#include <algorithm>

namespace quench::onnx {

using namespace std::string_view_literals;

bool is_lfs_pointer(std::string_view content) {
  return content.starts_with("version https://git-lfs");
}

std::optional<std::string_view> describe_foreign_file(std::string_view content) {
  const std::string_view head = content.substr(0, 512);
  const auto has_at = [&](size_t offset, std::string_view mark) {
    return head.size() >= offset && head.substr(offset).starts_with(mark);
  };
  const std::string_view text =
      head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size()));

  if (content.empty()) return "it is empty. Download or export it again";
  if (is_lfs_pointer(content))
    return "it is a Git LFS pointer. Run `git lfs pull` to get the model";
  if (text.starts_with('<')) {
    return "it is a web page (HTML or XML). Download the raw file, not the page that shows it";
  }
  if (text.starts_with('{')) return "it is JSON text. Pass the .onnx file";
  const bool is_zip = has_at(0, "PK\x03\x04");
  if ((is_zip && head.find("data.pkl") != std::string_view::npos) || has_at(0, "\x80\x02") ||
      has_at(0, "\x80\x04\x95")) {
    return "it is a PyTorch checkpoint or another pickle. Export the model with torch.onnx.export";
  }
  if (is_zip || has_at(0, "\x1f\x8b") || has_at(257, "ustar")) {
    return "it is an archive. Unpack it, or, if it is a checkpoint, export the model to ONNX";
  }
  if (has_at(4, "\0\0\0\0{"sv)) {
    return "it is a safetensors file, with weights but no graph. Export the model to ONNX";
  }
  if (has_at(0, "ptrt") || has_at(0, "ftrt")) {
    return "it is an engine of NVIDIA's TensorRT. Pass the ONNX file that it was built from";
  }
  if (has_at(4, "TFL3")) return "it is a TensorFlow Lite model. Convert it to ONNX";
  if (has_at(4, "ORTM")) return "it is in ONNX Runtime's own format. Pass the .onnx file";
  if (has_at(0, "GGUF")) return "it is a GGUF file. Export the model to ONNX";
  return std::nullopt;
}

}  // namespace quench::onnx
