#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/bytes.h"

namespace quench::onnx {

/// The files beside a model that hold its weights. A model comes from a stranger, so it may name
/// only files in its own folder.
class ExternalFiles {
 public:
  /// Links may also lead into the folder where `model_file`, if it is itself a link, really is.
  explicit ExternalFiles(std::filesystem::path folder,
                         const std::filesystem::path& model_file = {});

  /// The whole file, mapped once.
  Bytes open(const std::string& location);
  /// As absolute paths.
  std::vector<std::filesystem::path> opened() const;

 private:
  std::filesystem::path resolve(const std::string& location) const;

  std::filesystem::path folder_;
  std::vector<std::filesystem::path> allowed_;
  std::map<std::filesystem::path, Bytes> by_file_;
  std::map<std::string, Bytes> by_location_;  ///< Many may lead to one file.
};

}  // namespace quench::onnx
