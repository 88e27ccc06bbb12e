#pragma once

#include <quench/quench.h>

#include <filesystem>
#include <vector>

namespace quench::cli {

/// Each .npz file of the folder is a sample, and so is each folder in it with a .npy file for each
/// input. Its own .npy files are one sample if they are named after the inputs, and else one each.
/// The path may also be a single file.
std::vector<Sample> read_samples(const std::filesystem::path& path, const Model& model);
/// The files that it, or read_pictures, may read.
std::vector<std::filesystem::path> sample_files(const std::filesystem::path& path);
/// Those of them that are pictures, if no others are there.
std::vector<std::filesystem::path> sample_pictures(const std::filesystem::path& path);

}  // namespace quench::cli
