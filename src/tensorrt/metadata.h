#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace quench::tensorrt {

enum class ProfilingVerbosity : std::uint8_t { layer_names_only, none, detailed };

inline constexpr const char* default_network_name = "Unnamed Network 0";

/// What TensorRT keeps in a plan and Quench does not. It travels in the model's metadata.
struct PlanMetadata {
  std::string name = default_network_name;
  ProfilingVerbosity verbosity = ProfilingVerbosity::layer_names_only;
  std::vector<Profile> shape_values;  ///< For each profile, the ranges of shape inputs' values.
  /// If set, the first axis of each input and output is an implicit batch of up to this size.
  std::optional<int64_t> max_batch_size;
  std::map<std::string, size_t> shape_outputs;  ///< Their true ranks. See shape_outputs.h.
};

void write_metadata(const PlanMetadata& metadata, Model& model);
/// What the model lacks keeps its default.
PlanMetadata read_metadata(const Model& model);

}  // namespace quench::tensorrt
