#pragma once

#include <quench/quench.h>

#include <vector>

#include "onnx/model.h"
#include "passes/requested_precision.h"

namespace quench {

/// The part of BuildOptions that a plan keeps.
struct Settings {
  Precision precision = Precision::tf32;
  std::vector<Profile> profiles;
  int effort = 3;
  size_t workspace_limit = size_t{1} << 30U;
  Precision float_precision = Precision::fp16;
  NodePrecisions node_precisions;
  Scales scales;
  std::optional<double> tolerance;
  InputMeans input_means;
  bool tolerance_met_on_generated_inputs = false;
  StateNames state;
  /// If there are any, they are compiled in place of `profiles`. See engine/build/decoder.h.
  std::vector<Profile> decoder_profiles;
  bool compact = false;
};

/// Throws Error if a node or a port that the options name is not in the model.
Settings settings_of(const BuildOptions& options, const onnx::Model& model);
Precisions precisions_of(const Settings& settings);

/// Throws Error if a setting is out of range. The importer checks the profiles against the model.
void check_settings(const Settings& settings);
void check_tolerance(std::optional<double> tolerance);

/// One for each choice that rests on generated inputs, where real ones were needed.
std::vector<std::string> generated_input_warnings(const Settings& settings);

}  // namespace quench
