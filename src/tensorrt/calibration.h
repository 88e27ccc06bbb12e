#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <string>
#include <vector>

#include "tensorrt/config.h"
#include "tensorrt/network.h"

namespace quench::tensorrt {

enum class CalibrationAlgorithm : std::uint8_t { legacy, entropy, entropy_2, min_max };

/// TensorRT's IInt8Calibrator: gives an INT8 build its batches, or a cache of their scales.
class Int8Calibrator {
 public:
  virtual ~Int8Calibrator() = default;

  virtual CalibrationAlgorithm algorithm() = 0;
  virtual int64_t batch_size() = 0;
  /// A device address for each input, or none once the batches end. It is read at once.
  virtual std::vector<const void*> next_batch(const std::vector<std::string>& inputs) = 0;
  /// Unless this is empty, no batch is asked for.
  virtual std::string read_cache() = 0;
  virtual void write_cache(const std::string& cache) = 0;
};

/// From the config's calibrator, and from the tensors' dynamic ranges, which override it. `model`
/// is the network's, and `options` must have their profiles and precisions.
Scales int8_scales(const Network& network, const BuilderConfig& config, const Model& model,
                   const BuildOptions& options);
/// Whether that has anything to go by.
bool has_scales(const Network& network, const BuilderConfig& config);

}  // namespace quench::tensorrt
