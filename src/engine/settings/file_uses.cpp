#include "engine/settings/file_uses.h"

#include <string>

namespace quench {

namespace fs = std::filesystem;

void add_model(FileUses& files, const Model& model) {
  for (const fs::path& file : model.files()) {
    files.reads(file, file == model.files().front() ? "the model" : "the model's external data");
  }
}

void add_samples(FileUses& files, std::span<const Sample> samples) {
  for (const Sample& sample : samples) {
    for (const fs::path& file : sample.files) files.reads(file, "the sample");
  }
}

void add_dump(FileUses& files, const fs::path& folder) {
  if (folder.empty()) return;
  std::error_code absent;
  for (const fs::path& variant : fs::directory_iterator(folder, absent)) {
    const std::string name = variant.filename();
    if (name != "default" && name != "generic" && !name.starts_with("profile-")) continue;
    for (const fs::path& file : fs::recursive_directory_iterator(
             variant, fs::directory_options::skip_permission_denied, absent)) {
      if (file.extension() == ".txt" || file.extension() == ".cu") files.writes(file, "the dump");
    }
  }
}

}  // namespace quench
