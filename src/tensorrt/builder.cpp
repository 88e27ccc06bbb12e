#include "tensorrt/builder.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/tensor.h"
#include "tensorrt/precision.h"
#include "tensorrt/progress.h"
#include "tensorrt/shape_outputs.h"

namespace quench::tensorrt {
namespace {

std::vector<std::string> names_in(const Profile& profile) {
  std::vector<std::string> names;
  for (const auto& entry : profile) names.push_back(entry.first);
  return names;
}

Profile input_ranges(const Network& network, const OptimizationProfile& given, size_t index,
                     const Log& log) {
  Profile profile;
  std::vector<std::string> inputs;
  for (const TensorId id : network.inputs()) {
    const std::string& name = inputs.emplace_back(network.name_in_model(id));
    const std::optional<Dims> shape = network.shape_of(id);
    if (given.shapes().contains(name)) {
      profile[name] = given.shapes().at(name);
    } else if (!shape || is_dynamic(*shape)) {
      fail(
          "input \"{}\" is dynamic, {}, but optimization profile {} has no shapes for it (it has "
          "{}). Call profile.set_shape(name, min, opt, max) and config.add_optimization_profile",
          name, shape ? tuple_text(*shape) : "of unknown rank", index,
          given.shapes().empty() ? "none" : list_text(names_in(given.shapes())));
    }
  }
  // Only a warning, since exporters drop the inputs that a model does not use.
  Profile named = given.shapes();
  named.insert(given.values().begin(), given.values().end());
  for (const std::string& name : names_in(named)) {
    if (std::ranges::count(inputs, name) > 0) continue;
    log(Severity::warning, "optimization profile {} names \"{}\", but the inputs are {}", index,
        name, list_text(inputs));
  }
  return profile;
}

/// Of the options that have no effect, those whose promise a script may go on to rely on.
void warn_of_unkept_promises(const BuilderConfig& config, const Log& log) {
  const auto warn = [&](BuilderFlag flag, std::string_view name, std::string_view consequence) {
    if (!config.has(flag)) return;
    log(Severity::warning, "BuilderFlag.{} has no effect: {}", name, consequence);
  };
  warn(BuilderFlag::weight_streaming, "WEIGHT_STREAMING",
       "all the weights will stay on the device");
  warn(BuilderFlag::safety_scope, "SAFETY_SCOPE", "the network is not checked for safety");
  if (config.prefers_dla) log(Severity::warning, "there is no DLA, so no layer will run on one");
}

/// An implicit batch is a dynamic first axis, which is tuned at its largest.
BuilderConfig with_batch_profile(const Network& network, BuilderConfig config) {
  if (config.max_batch_size < 1)
    fail("max_batch_size is {}, but must be positive", config.max_batch_size);
  OptimizationProfile profile;
  for (const TensorId id : network.inputs()) {
    const auto with_batch = [&](int64_t size) {
      Dims shape = *network.shape_of(id);
      shape.insert(shape.begin(), size);
      return shape;
    };
    const Dims largest = with_batch(config.max_batch_size);
    profile.set_shape(network.name_in_model(id), {with_batch(1), largest, largest});
  }
  config.profiles = {profile};
  config.calibration_profile.reset();
  return config;
}

/// Of a tensor, with the network's inputs at one corner of a profile, which must outlast this.
class CornerShapes {
 public:
  CornerShapes(const Network& network, const OptimizationProfile& profile, Dims ShapeRange::*corner)
      : network_(network) {
    for (const TensorId id : network.inputs()) {
      const std::string& name = network.name_in_model(id);
      if (profile.values().contains(name)) fix_values(id, profile.values().at(name).*corner);
      const auto range = profile.shapes().find(name);
      if (range == profile.shapes().end()) continue;
      const Dims& shape = range->second.*corner;
      if (network.has_implicit_batch()) {
        batch_ = {shape.front()};
      } else {
        network_.set_shape(id, shape);
      }
    }
  }

  Dims of(TensorId id) const {
    Dims shape = network_.shape_of(id).value_or(Dims());
    shape.insert(shape.begin(), batch_.begin(), batch_.end());
    return shape;
  }

 private:
  /// Gives a shape input's readers a constant in its place.
  void fix_values(TensorId input, const Dims& values) {
    const std::optional<Dims> shape = network_.shape_of(input);
    if (!shape || is_dynamic(*shape) || element_count(*shape) != std::ssize(values)) return;
    const auto add = [&](LayerType type, std::vector<std::optional<TensorId>> inputs,
                         LayerSettings settings) {
      return *network_.layer(network_.add_layer(type, std::move(inputs), std::move(settings)))
                  .first_output();
    };
    const Weights wide = {DType::i64, values.data(), std::ssize(values)};
    const TensorId constant =
        add(LayerType::cast, {add(LayerType::constant, {}, {.kernel = wide, .shape = shape})},
            {.to_type = network_.dtype_of(input)});
    for (const LayerId reader : std::vector(network_.tensor(input).readers)) {
      for (size_t i = 0; i < network_.layer(reader).inputs.size(); ++i) {
        if (network_.layer(reader).input(i) == input) network_.set_input(reader, i, constant);
      }
    }
  }

  Network network_;
  Dims batch_;
};

/// Those that its plugin is told of: all but its shape inputs.
std::vector<TensorId> plugin_tensors(const Layer& layer) {
  std::vector<TensorId> tensors = layer.sources();
  tensors.resize(tensors.size() - layer.settings->count.value_or(0));
  for (const std::optional<TensorId>& output : layer.outputs) tensors.push_back(*output);
  return tensors;
}

/// Plugins are configured once, for all the profiles.
Network with_plugin_ranges(Network network, const BuilderConfig& config) {
  std::map<LayerId, std::vector<ShapeRange>> plugins;
  for (LayerId id = 0; id < network.layers().size(); ++id) {
    const Layer& layer = network.layers()[id];
    if (!layer.is_parsed() && layer.settings->plugin) plugins[id] = {};
  }
  if (plugins.empty()) return network;
  for (const OptimizationProfile& profile : config.profiles) {
    const CornerShapes least(network, profile, &ShapeRange::min);
    const CornerShapes usual(network, profile, &ShapeRange::opt);
    const CornerShapes most(network, profile, &ShapeRange::max);
    for (auto& [id, ranges] : plugins) {
      const std::vector<TensorId> tensors = plugin_tensors(network.layers()[id]);
      for (size_t i = 0; i < tensors.size(); ++i) {
        const ShapeRange own = {least.of(tensors[i]), usual.of(tensors[i]), most.of(tensors[i])};
        if (ranges.size() == i) ranges.push_back(own);
        widen(ranges[i], own);
      }
    }
  }
  for (const auto& [id, ranges] : plugins) network.set(id, &LayerSettings::plugin_ranges, ranges);
  return network;
}

Model model_to_build(const Network& network, const BuilderConfig& config) {
  PlanMetadata metadata = {network.name, config.verbosity};
  Network prepared = with_plugin_ranges(network, config);
  encode_shape_outputs(prepared, metadata);
  Model model = prepared.to_model();
  for (const OptimizationProfile& profile : config.profiles) {
    metadata.shape_values.push_back(profile.values());
  }
  if (network.has_implicit_batch()) metadata.max_batch_size = config.max_batch_size;
  write_metadata(metadata, model);
  write_refit_table(network, config, model);
  return model;
}

BuildOptions build_options(const Network& network, const BuilderConfig& config, const Model& model,
                           const LoadOptions& setting) {
  const Log log(setting.log);
  BuildOptions options = {setting};
  options.effort = config.optimization_level;
  options.workspace_limit = std::min(config.workspace_limit, size_t{1} << 62U);
  for (const OptimizationProfile& profile : config.profiles) {
    options.profiles.push_back(input_ranges(network, profile, options.profiles.size(), log));
  }
  if (config.profiles.empty()) options.profiles = {input_ranges(network, {}, 0, log)};
  warn_of_unkept_promises(config, log);
  choose_precisions(network, config, model, options);
  // Last, so that what calibration tunes does not enter the caller's cache.
  if (config.has(BuilderFlag::disable_timing_cache)) {
    options.cache_folder = "";
  } else {
    options.timing_cache = config.timing_cache;
  }
  return options;
}

}  // namespace

void check_network(const Network& network) {
  const std::vector<Survey::Problem> problems = network.to_model().survey().problems;
  if (!problems.empty()) throw Error(problems.front().message);
}

CudaEngine build_engine(const Network& network, const BuilderConfig& given,
                        const LoadOptions& setting) {
  const BuilderConfig config =
      network.has_implicit_batch() ? with_batch_profile(network, given) : given;
  const auto start = std::chrono::steady_clock::now();
  const Model model = model_to_build(network, config);
  const BuildOptions options = build_options(network, config, model, setting);

  const auto cached = [&] { return config.timing_cache ? config.timing_cache->size() : 0; };
  const size_t known = cached();
  Engine compiled = config.progress_monitor != nullptr
                        ? build_monitored(model, options, *config.progress_monitor)
                        : Engine::build(model, options);
  if (config.has(BuilderFlag::error_on_timing_cache_miss) && cached() > known) {
    fail("the timing cache lacked {} entries. Clear ERROR_ON_TIMING_CACHE_MISS", cached() - known);
  }

  const Log log(setting.log);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  log(Severity::info, "Engine generation completed in {:.3g} seconds.", elapsed.count());
  return {std::move(compiled), log};
}

}  // namespace quench::tensorrt
