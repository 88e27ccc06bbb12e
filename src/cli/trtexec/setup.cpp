#include "cli/trtexec/setup.h"

#include <quench/accuracy.h>

#include <algorithm>

#include "base/error.h"
#include "cli/files.h"
#include "cli/trtexec/reports.h"

namespace quench::trtexec {
namespace {

using tensorrt::Network;
using tensorrt::TensorId;

void set_binding_types(Network& network, const std::vector<TensorId>& bindings,
                       const std::vector<DType>& types, std::string_view side) {
  if (types.empty()) return;
  if (types.size() > 1 && types.size() != bindings.size()) {
    fail("--{0}IOFormats has {1} formats for {2} {0}s. Give one for each, or one for all", side,
         types.size(), bindings.size());
  }
  for (size_t i = 0; i < bindings.size(); ++i) {
    network.tensor(bindings[i]).dtype = types[i % types.size()];
  }
}

/// The longest pattern that matches, and so a bare `*` last.
std::optional<DType> type_for(const LayerTypes& types, const std::string& layer) {
  if (types.contains(layer)) return types.at(layer);
  const LayerTypes::value_type* best = nullptr;
  for (const auto& entry : types) {
    const bool is_closer = best == nullptr || entry.first.size() > best->first.size();
    if (is_closer && matches(entry.first, layer)) best = &entry;
  }
  return best != nullptr ? std::optional(best->second) : std::nullopt;
}

void constrain_layers(Network& network, const Options& options, const Log& log) {
  for (const LayerTypes* types : {&options.layer_precisions, &options.layer_output_types}) {
    if (options.strongly_typed && !types->empty()) {
      fail(
          "--stronglyTyped takes each layer's type from the model. Leave out --layerPrecisions and "
          "--layerOutputTypes");
    }
    for (const std::string& pattern : patterns_of(*types)) {
      const auto is_named = [&](const auto& layer) { return matches(pattern, layer.name); };
      if (std::ranges::any_of(network.layers(), is_named)) continue;
      log(Severity::warning, "no layer is named \"{}\"", pattern);
    }
  }
  for (tensorrt::LayerId id = 0; id < network.layers().size(); ++id) {
    tensorrt::Layer& layer = network.layer(id);
    layer.precision = type_for(options.layer_precisions, layer.name);
    if (const std::optional<DType> type = type_for(options.layer_output_types, layer.name)) {
      layer.output_types[0] = *type;
    }
  }
}

/// A corner that is left out is the same as `opt`, which in turn is `max` or `min`.
std::optional<ShapeRange> range_for(const ProfileFlags& flags, const std::string& input) {
  const Dims* min = find_for(flags.min, input);
  const Dims* max = find_for(flags.max, input);
  const Dims* opt = find_for(flags.opt, input);
  if (opt == nullptr) opt = max != nullptr ? max : min;
  if (opt == nullptr) return std::nullopt;
  return ShapeRange{min != nullptr ? *min : *opt, *opt, max != nullptr ? *max : *opt};
}

tensorrt::OptimizationProfile make_profile(const ProfileFlags& flags, const Network& network,
                                           const Log& log) {
  std::vector<std::string> names;
  for (const TensorId id : network.inputs()) names.push_back(network.name_in_model(id));
  std::optional<std::string> stray;
  for (const Shapes* shapes : {&flags.min, &flags.opt, &flags.max}) {
    if (!stray) stray = describe_stray_name(patterns_of(*shapes), names);
  }
  tensorrt::OptimizationProfile profile;
  for (const TensorId id : network.inputs()) {
    const std::string& name = network.name_in_model(id);
    std::optional<Dims> shape = network.shape_of(id);
    if (const std::optional<ShapeRange> range = range_for(flags, name)) {
      profile.set_shape(name, *range);
    } else if (!shape || tensorrt::is_dynamic(*shape)) {
      // A stray name is harmless where the exporter dropped an input. Here it is a slip.
      if (stray) fail("{}", *stray);
      if (!shape) fail("the model gives input \"{}\" no rank. Give it --optShapes", name);
      std::ranges::replace(*shape, -1, 1);
      log(Severity::warning, "input \"{}\" is dynamic, but has no shapes. It is built as {}", name,
          shape_text(*shape));
      profile.set_shape(name, {*shape, *shape, *shape});
    }
  }
  if (stray) log(Severity::warning, "{}", *stray);
  return profile;
}

Shapes calibration_shapes(const Options& options, const Engine& engine) {
  Shapes shapes;
  for (const TensorInfo& input : engine.inputs()) {
    std::optional<ShapeRange> range = range_for(options.calibration_shapes, input.name);
    if (!range && !options.profiles.empty()) {
      range = range_for(options.profiles[options.calibration_profile], input.name);
    }
    if (range) shapes[input.name] = range->opt;
  }
  return shapes;
}

Scales find_scales(const Options& options, const Model& model, BuildOptions build, const Log& log) {
  if (!options.calibration_cache.empty()) {
    return cli::read_calibration_cache(options.calibration_cache);
  }
  log(Severity::warning, "with no --calib, INT8 is calibrated on generated inputs");
  build.effort = 0;
  Calibrator calibrator(model, build);
  calibrator.add(
      generate_feeds(calibrator.engine(), calibration_shapes(options, calibrator.engine())));
  return calibrator.scales(Calibration::min_max);
}

}  // namespace

Network make_network(const Model& model, const Options& options, const Log& log) {
  Network network(options.strongly_typed ? tensorrt::bit(tensorrt::NetworkFlag::strongly_typed)
                                         : 0);
  network.set_model(model);
  set_binding_types(network, network.inputs(), options.input_types, "input");
  set_binding_types(network, network.outputs(), options.output_types, "output");
  constrain_layers(network, options, log);
  return network;
}

tensorrt::BuilderConfig make_config(const Network& network, const Options& options,
                                    const Log& log) {
  tensorrt::BuilderConfig config = options.build;
  for (const ProfileFlags& flags : options.profiles) {
    config.profiles.push_back(make_profile(flags, network, log));
  }
  if (config.profiles.empty()) {
    config.profiles.push_back(make_profile({.opt = options.shapes}, network, log));
  }
  if (options.calibration_profile >= std::ssize(config.profiles)) {
    fail("--calibProfile: there is no profile {}", options.calibration_profile);
  }
  if (!options.timing_cache.empty()) {
    config.timing_cache = cli::read_timing_cache(options.timing_cache, log);
  }
  const bool has_cache = !options.calibration_cache.empty();
  const bool allows_int8 = config.has(tensorrt::BuilderFlag::int8);
  if (has_cache && !allows_int8 && !config.has(tensorrt::BuilderFlag::fp8)) {
    log(Severity::warning, "--calib has no effect without --int8 or --fp8");
  }
  // TensorRT never calibrates for FP8, so nobody expects that flag to spoil a model's results.
  if (!has_cache && !allows_int8) return config;
  config.find_scales = [&](const Model& model, const BuildOptions& build) {
    return find_scales(options, model, build, log);
  };
  return config;
}

}  // namespace quench::trtexec
