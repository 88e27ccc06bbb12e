#pragma once

#include <quench/quench.h>

#include <optional>
#include <string>

namespace quench::tensorrt {

/// TensorRT's IProgressMonitor, which follows a build as nested phases.
class ProgressMonitor {
 public:
  virtual ~ProgressMonitor() = default;

  virtual void phase_start(const std::string& phase, const std::optional<std::string>& parent,
                           int steps) = 0;
  /// False cancels the build.
  virtual bool step_complete(const std::string& phase, int step) = 0;
  virtual void phase_finish(const std::string& phase) = 0;
};

/// Engine::build. Every phase that starts is finished, even if the build fails.
Engine build_monitored(const Model& model, BuildOptions options, ProgressMonitor& monitor);

}  // namespace quench::tensorrt
