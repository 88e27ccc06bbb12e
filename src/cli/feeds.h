#pragma once

#include <quench/quench.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "engine/accuracy/samples.h"

/// Arrays between files and an engine.
namespace quench::cli {

using NamedTensors = std::map<std::string, Tensor>;

/// From flags such as "x=x.npy".
NamedTensors read_inputs(const std::vector<std::string>& flags);

/// Floats are converted to the width that the engine takes, and so are integers that fit it.
Feeds to_feeds(const Engine& engine, const NamedTensors& tensors);

/// Adds seeded values for the inputs that `feeds` lacks. `shapes` has an entry for every input.
void add_generated_feeds(const Engine& engine, const std::vector<Dims>& shapes, Feeds& feeds);

/// A .npy file for each output, all of them inside `folder`.
std::vector<std::filesystem::path> output_paths(const Model& model,
                                                const std::filesystem::path& folder);
/// Writes those files, and gives their paths.
std::vector<std::filesystem::path> write_outputs(const Engine& engine,
                                                 const std::vector<Array>& outputs,
                                                 const std::filesystem::path& folder);

}  // namespace quench::cli
