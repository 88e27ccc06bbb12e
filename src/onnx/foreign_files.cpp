#include "onnx/foreign_files.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace quench::onnx {

using namespace std::string_view_literals;

namespace {

constexpr std::string_view web_page =
    "it is a web page (HTML or XML). Download the raw file, not the page that shows it";

/// Without a byte order mark and white space.
std::string_view start_of_text(std::string_view content) {
  std::string_view head = content.substr(0, 512);
  if (head.starts_with("\xef\xbb\xbf")) head.remove_prefix(3);
  return head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size()));
}

}  // namespace

std::optional<std::string_view> describe_failed_download(std::string_view content) {
  if (content.empty()) return "it is empty. Download or make it again";
  const std::string_view text = start_of_text(content);
  if (text.starts_with("version https://git-lfs")) {
    return "it is a Git LFS pointer. Run `git lfs pull` to get the file";
  }
  for (const std::string_view mark : {"<!DOCTYPE ", "<!doctype ", "<html>", "<html ", "<?xml "}) {
    if (text.starts_with(mark)) return web_page;
  }
  return std::nullopt;
}

std::string_view without_ultralytics_header(std::string_view content) {
  uint32_t length = 0;
  if (content.size() < sizeof(length)) return content;
  std::memcpy(&length, content.data(), sizeof(length));
  const std::string_view rest = content.substr(sizeof(length));
  const bool has_header =
      length < rest.size() && rest.starts_with('{') && rest.substr(0, length).ends_with('}');
  return has_header ? rest.substr(length) : content;
}

std::optional<std::string_view> describe_foreign_file(std::string_view content) {
  content = without_ultralytics_header(content);
  const std::string_view head = content.substr(0, 512);
  const auto has_at = [&](size_t offset, std::string_view mark) {
    return head.size() >= offset && head.substr(offset).starts_with(mark);
  };
  const std::string_view text = start_of_text(content);

  if (const auto mistake = describe_failed_download(content)) return mistake;
  if (text.starts_with('<')) return web_page;
  if (head.starts_with("QUENCHPL")) return "it is a plan. Load it instead of building it";
  if (text.starts_with('{')) return "it is JSON text. Pass the .onnx file";
  const bool is_zip = has_at(0, "PK\x03\x04");
  if ((is_zip && head.find("data.pkl") != std::string_view::npos) || has_at(0, "\x80\x02") ||
      has_at(0, "\x80\x03") || has_at(0, "\x80\x04\x95") || has_at(0, "\x80\x05\x95")) {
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
