#pragma once

#include <quench/quench.h>

#include <vector>

namespace quench {

/// The part of BuildOptions that a plan keeps.
struct Settings {
  Precision precision = Precision::tf32;
  std::vector<Profile> profiles;
  int effort = 3;
  size_t workspace_limit = 0;
};

/// Throws Error if a setting is out of range. The importer checks the profiles against the model.
void check_settings(const Settings& settings);

}  // namespace quench
