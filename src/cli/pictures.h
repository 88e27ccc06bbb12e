#pragma once

#include <quench/quench.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace quench::cli {

/// A pixel from 0 to 1 becomes (pixel * range - mean) / deviation.
struct PictureOptions {
  std::optional<double> range;          ///< 1, or 255 for an input of integers.
  std::vector<double> means;            ///< None, one, or one for each of the model's channels.
  std::vector<double> deviations;       ///< Likewise.
  std::optional<std::string> channels;  ///< "rgb" or "bgr".
  std::vector<int64_t> size;            ///< Height and width, where the model leaves them open.

  bool operator==(const PictureOptions&) const = default;
};

bool is_picture(const std::filesystem::path& file);

/// For a model with one input. Pillow reads them, in a process of its own.
std::vector<Sample> read_pictures(const std::vector<std::filesystem::path>& files,
                                  const Model& model, const PictureOptions& options);

}  // namespace quench::cli
