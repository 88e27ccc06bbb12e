#pragma once

#include <quench/quench.h>

#include <vector>

#include "onnx/model.h"

namespace quench {

/// The part of BuildOptions that a plan keeps.
struct Settings {
  Precision precision = Precision::tf32;
  std::vector<Profile> profiles;
  int effort = 3;
  size_t workspace_limit = 0;
};

/// Throws Error if a setting is out of range, or a profile contradicts itself or the model.
void check_settings(const Settings& settings, const onnx::Model& model);

/// The inputs as the file declares them. One of unknown rank has no axes.
std::vector<TensorInfo> declared_inputs(const onnx::Model& model);

}  // namespace quench
