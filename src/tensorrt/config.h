#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/log.h"
#include "tensorrt/conventions.h"
#include "tensorrt/metadata.h"

namespace quench::tensorrt {

class Int8Calibrator;
class ProgressMonitor;

/// Those that a build heeds or warns of. Others are accepted, and have no effect.
enum class BuilderFlag : std::uint8_t {
  fp16 = 0,
  int8 = 1,
  refit = 4,
  disable_timing_cache = 5,
  tf32 = 6,
  safety_scope = 8,
  obey_precision_constraints = 9,
  fp8 = 15,
  error_on_timing_cache_miss = 16,
  bf16 = 17,
  strip_plan = 19,
  refit_identical = 20,
  weight_streaming = 21,
  refit_individual = 23,
};

/// Names are checked when building, since scripts fill profiles before they parse.
class OptimizationProfile {
 public:
  void set_shape(const std::string& input, ShapeRange range);
  /// For a shape input.
  void set_values(const std::string& input, ShapeRange range);

  const Profile& shapes() const { return shapes_; }
  const Profile& values() const { return values_; }

 private:
  Profile shapes_;
  Profile values_;
};

/// The part of TensorRT's IBuilderConfig that steers a build here.
struct BuilderConfig {
  uint64_t flags = bit(BuilderFlag::tf32);
  int optimization_level = BuildOptions().effort;
  size_t workspace_limit = BuildOptions().workspace_limit;
  ProfilingVerbosity verbosity = ProfilingVerbosity::layer_names_only;
  bool prefers_dla = false;
  int64_t max_batch_size = 1;  ///< The builder's, for a network with an implicit batch.
  std::vector<OptimizationProfile> profiles;
  std::optional<TimingCache> timing_cache;  ///< A build consults it, and adds to it.
  ProgressMonitor* progress_monitor = nullptr;

  Int8Calibrator* calibrator = nullptr;
  std::optional<OptimizationProfile> calibration_profile;
  /// Gives INT8 its scales if there is no calibrator.
  std::function<Scales(const Model& model, const BuildOptions& options)> find_scales;

  bool has(BuilderFlag flag) const { return (flags & bit(flag)) != 0; }
  void set(BuilderFlag flag, bool on = true) {
    flags = on ? flags | bit(flag) : flags & ~bit(flag);
  }
};

/// No bytes give an empty cache. So do foreign ones, such as NVIDIA's, with a warning.
TimingCache create_timing_cache(std::span<const std::byte> bytes, const Log& log);

}  // namespace quench::tensorrt
