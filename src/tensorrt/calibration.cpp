#include "tensorrt/calibration.h"

#include <quench/accuracy.h>

#include <algorithm>

#include "base/error.h"

namespace quench::tensorrt {
namespace {

bool has_range(const NetworkTensor& tensor) { return tensor.dynamic_range.has_value(); }

/// Those of `opt`. Scripts that set no calibration profile often give smaller batches.
Shapes batch_shapes(const std::vector<std::string>& inputs, const BuilderConfig& config) {
  const std::optional<OptimizationProfile>& own = config.calibration_profile;
  if (!own && config.profiles.empty()) return {};
  Shapes shapes;
  for (const auto& [name, range] : (own ? *own : config.profiles.front()).shapes()) {
    if (std::ranges::count(inputs, name) == 0) continue;
    Dims& shape = shapes[name] = range.opt;
    if (own || shape.empty()) continue;
    shape[0] = std::clamp(config.calibrator->batch_size(), range.min[0], range.opt[0]);
  }
  return shapes;
}

/// Gives the calibration cache.
std::string run_calibrator(const Network& network, const BuilderConfig& config, const Model& model,
                           const BuildOptions& options) {
  std::vector<std::string> inputs;
  for (const TensorId id : network.inputs()) inputs.push_back(network.name_in_model(id));
  Calibrator observer(model, options);
  const Shapes shapes = batch_shapes(inputs, config);
  int batches = 0;
  for (;; ++batches) {
    const std::vector<const void*> batch = config.calibrator->next_batch(inputs);
    if (batch.empty()) break;
    observer.add(batch, observer.engine().complete_shapes(shapes));
  }
  if (batches == 0) fail("the calibrator gave neither a batch nor a cache. See its get_batch");
  const Log log(options.log);
  log(Severity::info, "Calibrated on {} batches.", batches);
  const bool clips = config.calibrator->algorithm() != CalibrationAlgorithm::min_max;
  const Calibration method = clips ? Calibration::entropy : Calibration::min_max;
  return calibration_cache_text(observer.scales(method), method);
}

}  // namespace

bool has_scales(const Network& network, const BuilderConfig& config) {
  return config.calibrator != nullptr || config.find_scales ||
         std::ranges::any_of(network.tensors(), has_range);
}

Scales int8_scales(const Network& network, const BuilderConfig& config, const Model& model,
                   const BuildOptions& options) {
  Scales scales;
  if (config.calibrator != nullptr) {
    std::string cache = config.calibrator->read_cache();
    if (cache.empty()) {
      cache = run_calibrator(network, config, model, options);
      config.calibrator->write_cache(cache);
    }
    scales = parse_calibration_cache(cache);
  } else if (config.find_scales) {
    scales = config.find_scales(model, options);
  } else if (!has_scales(network, config)) {
    fail(
        "INT8 needs scales. Set config.int8_calibrator or the tensors' dynamic_range, or use a "
        "model with QuantizeLinear nodes");
  }
  for (TensorId id = 0; id < network.tensors().size(); ++id) {
    const NetworkTensor& tensor = network.tensors()[id];
    if (!has_range(tensor)) continue;
    scales[network.name_in_model(id)] = static_cast<float>(tensor.largest_magnitude() / 127);
  }
  return scales;
}

}  // namespace quench::tensorrt
