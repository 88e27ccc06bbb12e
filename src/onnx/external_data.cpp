#include "onnx/external_data.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"
#include "onnx/foreign_files.h"

namespace quench::onnx {
namespace {

namespace fs = std::filesystem;

/// Empty if there is no such file.
fs::path real_path(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace

ExternalFiles::ExternalFiles(fs::path folder, const fs::path& model_file)
    : folder_(folder.empty() ? "." : std::move(folder)),
      allowed_{real_path(folder_), real_path(model_file).parent_path()} {
  // A Hugging Face cache links REPOSITORY/snapshots/REVISION/FILE to REPOSITORY/blobs/HASH.
  for (fs::path above = allowed_.front(); above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() == "snapshots") allowed_.push_back(above.parent_path() / "blobs");
  }
}

fs::path ExternalFiles::resolve(const std::string& location) const {
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
      location.find('\0') != std::string::npos) {
    fail("its external data \"{}\" is not inside the model's folder", location);
  }
  fs::path file = real_path(folder_ / relative);
  if (file.empty()) {
    fail("its external data \"{}\" is missing. Put that file in \"{}\", beside the model", location,
         folder_.string());
  }
  if (std::ranges::none_of(allowed_, [&](const fs::path& root) { return is_inside(file, root); })) {
    fail("its external data \"{}\" is a link that leaves the model's folder. Copy the file there",
         location);
  }
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) fail("its external data \"{}\" is not a file", location);
  return file;
}

Bytes ExternalFiles::open(const std::string& location) {
  if (const auto found = by_location_.find(location); found != by_location_.end())
    return found->second;
  const fs::path file = resolve(location);
  Bytes& content = by_file_[file];
  if (content.empty()) content = map_file(file);
  if (const auto mistake = describe_failed_download(content.text()); mistake && !content.empty()) {
    fail("its external data \"{}\" holds no weights: {}", location, *mistake);
  }
  return by_location_[location] = content;
}

std::vector<fs::path> ExternalFiles::opened() const {
  std::vector<fs::path> files;
  for (const auto& [file, content] : by_file_) files.push_back(file);
  return files;
}

}  // namespace quench::onnx
