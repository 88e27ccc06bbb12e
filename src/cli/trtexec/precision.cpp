#include "cli/trtexec/precision.h"

#include <quench/accuracy.h>

#include <algorithm>

#include "base/error.h"
#include "cli/files.h"

namespace quench::trtexec {
namespace {

using LayerTypes = std::map<std::string, std::optional<Precision>>;

Precision float32(const Options& options) {
  return options.no_tf32 ? Precision::fp32 : Precision::tf32;
}

/// The longest pattern that matches, and so a bare `*` last.
std::optional<Precision> type_for(const LayerTypes& layers, const std::string& name,
                                  const Options& options) {
  const LayerTypes::value_type* best = nullptr;
  for (const auto& entry : layers) {
    const bool is_closer = best == nullptr || entry.first == name ||
                           (best->first != name && entry.first.size() > best->first.size());
    if (matches(entry.first, name) && is_closer) best = &entry;
  }
  if (best == nullptr) return std::nullopt;
  return best->second == Precision::fp32 ? float32(options) : best->second;
}

NodePrecisions layer_precisions(const Options& options, const Model& model, const Log& log) {
  if (options.layer_precisions.empty() && options.layer_output_types.empty()) return {};
  const std::vector<ModelNode> nodes = model.nodes();
  for (const LayerTypes* layers : {&options.layer_precisions, &options.layer_output_types}) {
    for (const auto& entry : *layers) {
      const auto is_named = [&](const ModelNode& node) { return matches(entry.first, node.name); };
      if (std::ranges::none_of(nodes, is_named))
        log(Severity::warning, "no layer is named \"{}\"", entry.first);
    }
  }
  NodePrecisions chosen;
  for (const ModelNode& node : nodes) {
    const NodePrecision own = {type_for(options.layer_precisions, node.name, options),
                               type_for(options.layer_output_types, node.name, options)};
    const auto output = std::ranges::find_if_not(node.outputs, &std::string::empty);
    if (own != NodePrecision() && output != node.outputs.end()) chosen[*output] = own;
  }
  return chosen;
}

Scales find_scales(const Options& options, const Model& model, const BuildOptions& build,
                   const Log& log) {
  if (!options.calibration_cache.empty())
    return cli::read_calibration_cache(options.calibration_cache);
  log(Severity::warning, "with no --calib, INT8 is calibrated on generated inputs");
  BuildOptions quick = build;
  quick.effort = 0;
  Calibrator calibrator(model, quick);
  calibrator.add(generate_feeds(calibrator.engine()));
  return calibrator.scales(Calibration::min_max);
}

}  // namespace

void choose_precisions(const Options& options, const Model& model, BuildOptions& build,
                       const Log& log) {
  const bool fp16 = options.fp16 || options.best;
  bool int8 = options.int8 || options.best;
  build.precision = float32(options);
  if (options.strongly_typed) {
    if (fp16 || options.bf16 || int8)
      log(Severity::warning, "--stronglyTyped keeps the model's own types");
    if (!options.layer_precisions.empty() || !options.layer_output_types.empty()) {
      fail(
          "--stronglyTyped takes each layer's type from the model. Leave out --layerPrecisions and "
          "--layerOutputTypes");
    }
    int8 = is_quantized(model);
  } else if (fp16 || options.bf16) {
    build.precision = fp16 ? Precision::fp16 : Precision::bf16;
  }
  build.node_precisions = layer_precisions(options, model, log);
  if (!int8) {
    if (!options.calibration_cache.empty())
      log(Severity::warning, "--calib has no effect without --int8");
    return;
  }
  build.float_precision = std::exchange(build.precision, Precision::int8);
  if (!is_quantized(model)) build.scales = find_scales(options, model, build, log);
}

}  // namespace quench::trtexec
