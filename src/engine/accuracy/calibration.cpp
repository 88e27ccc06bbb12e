#include "engine/accuracy/calibration.h"

#include <quench/accuracy.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/parallel.h"
#include "engine/accuracy/histogram.h"
#include "engine/accuracy/samples.h"
#include "engine/accuracy/screening.h"
#include "engine/build/internals.h"
#include "engine/build/quantization.h"
#include "engine/settings/devices.h"
#include "engine/settings/names.h"
#include "engine/settings/patterns.h"

namespace quench {
namespace {

/// Each costs a run for every tensor.
constexpr size_t screening_samples = 2;
/// FP8 keeps as many digits of small values as of large ones. So clipping gains nothing, and room
/// for larger values than the samples have costs next to nothing.
constexpr double fp8_headroom = 2;

Workloads tensors_to_scale(const onnx::Model& model, const BuildOptions& options) {
  const std::vector<Profile> profiles = resolve_profiles(model.graph, options.profiles);
  return quantizable_tensors(model, options.precision,
                             import_within(profiles.empty() ? Profile() : profiles.front()));
}

std::string_view format_of(const BuildOptions& options) {
  return options.precision == Precision::fp8 ? "FP8" : "INT8";
}

/// Scales that were made for another model would otherwise go unnoticed.
void check_coverage(const Workloads& wanted, const BuildOptions& options) {
  const Scales& scales = options.scales;
  std::vector<std::string> missing;
  for (const auto& [name, work] : wanted) {
    if (!scales.contains(name)) missing.push_back(name);
  }
  if (missing.empty()) return;
  if (missing.size() == wanted.size()) {
    fail(
        "none of the {} {} scales is for a tensor that this model quantizes, such as \"{}\". If "
        "they come from a calibration cache, delete it and calibrate again",
        scales.size(), format_of(options), missing[0]);
  }
  // Calibration leaves a few out on purpose.
  const Log log(options.log);
  log(2 * missing.size() > wanted.size() ? Severity::warning : Severity::info,
      "{} of {} tensors have no {} scale, such as \"{}\". Their readers stay in floats",
      missing.size(), wanted.size(), format_of(options), missing[0]);
}

Plan untuned(const onnx::Model& model, const std::vector<Profile>& profiles,
             size_t workspace_limit) {
  return {model,
          {.profiles = resolve_profiles(model.graph, profiles),
           .effort = 0,
           .workspace_limit = workspace_limit}};
}

std::vector<std::string> names_of(const Workloads& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, work] : tensors) names.push_back(name);
  return names;
}

/// One for each of an observer's outputs.
void add_to(std::span<Histogram> histograms, std::span<const Array> tensors) {
  parallel_for(std::ssize(histograms), [&](int64_t i, int /*worker*/) {
    const auto count = static_cast<size_t>(element_count(tensors[i].shape));
    histograms[i].add({static_cast<const float*>(tensors[i].data), count});
  });
}

/// Scales that were found on other data would otherwise silently overrule the samples. They pass if
/// they lose little, or not much more than a calibration on these samples might.
void check_fit(const onnx::Model& model, Workloads tensors, std::span<const Sample> samples,
               const BuildOptions& options) {
  constexpr double harmless = 0.05;
  constexpr double far_worse = 2;
  std::erase_if(tensors,
                [&](const auto& tensor) { return !options.scales.contains(tensor.first); });
  if (tensors.empty() || samples.empty()) return;
  const std::vector<std::string> names = names_of(tensors);
  const Engine observer =
      make_observer(untuned(model, options.profiles, options.workspace_limit), names, options);
  std::vector<Histogram> histograms(names.size());
  for (const Sample& sample : samples) {
    with_sample(sample, [&](const Feeds& feeds) {
      add_to(histograms, run_with_fixed_draws(observer, feeds));
    });
  }
  for (size_t i = 0; i < names.size(); ++i) {
    const Histogram& histogram = histograms[i];
    const double threshold = 127.0 * options.scales.at(names[i]);
    const double error = histogram.error_at(threshold, options.precision);
    const auto explains_it = [&](Calibration method) {
      return error <=
             far_worse * histogram.error_at(histogram.threshold(method), options.precision);
    };
    if (error <= harmless || explains_it(Calibration::min_max) || explains_it(Calibration::entropy))
      continue;
    fail(
        "the {} scales do not suit the samples: \"{}\" reaches {:.3g} in them, but its scale "
        "covers {:.3g}, for an error of {:.2f}. If the scales come from a calibration cache, "
        "delete "
        "it to calibrate on the samples, or else leave out the samples",
        format_of(options), names[i], histogram.threshold(Calibration::min_max), threshold, error);
  }
}

}  // namespace

Engine make_observer(const Plan& plan, std::span<const std::string> tensors,
                     const LoadOptions& options) {
  Plan observer = untuned(plan.model, plan.settings.profiles, plan.settings.workspace_limit);
  std::vector<onnx::ValueInfo>& outputs = observer.model.graph.outputs;
  if (!tensors.empty()) outputs.clear();
  for (const std::string& name : tensors) {
    outputs.push_back({name, onnx::ValueInfo::Kind::tensor, DType::f32});
  }
  return Internals::make_engine(std::move(observer), open_named_device(options), quiet(options));
}

struct Calibrator::State {
  State(const Model& model, const BuildOptions& options)
      : plan(untuned(Internals::source(model), options.profiles, options.workspace_limit)),
        options(options),
        screens(options.effort > 0),
        tensors(without_trifles(tensors_to_scale(plan.model, options))),
        engine(make_observer(plan, names_of(tensors), options)),
        histograms(tensors.size()) {
    plan.settings.precision =
        options.precision == Precision::fp8 ? Precision::fp8 : Precision::int8;
  }

  Plan plan;
  LoadOptions options;
  bool screens;
  Workloads tensors;
  Engine engine;
  std::vector<Histogram> histograms;  ///< For each tensor.
  std::vector<Feeds> kept;            ///< For screening.
  bool has_only_generated_inputs = true;
};

Calibrator::Calibrator(const Model& model, const BuildOptions& options)
    : state_(std::make_shared<State>(model, options)) {}

const Engine& Calibrator::engine() const { return state_->engine; }

void Calibrator::add(const Feeds& feeds) {
  const std::vector<Array> tensors = run_with_fixed_draws(state_->engine, feeds);
  if (state_->screens && state_->kept.size() < screening_samples) {
    for (auto& [name, array] : state_->kept.emplace_back(feeds)) {
      const auto copy = std::make_shared<Bytes>(Bytes::copy_of(to_tensor(array).bytes.text()));
      array.data = copy->data();
      array.owner = copy;
    }
  }
  add_to(state_->histograms, tensors);
  state_->has_only_generated_inputs &= are_generated(feeds);
}

void Calibrator::add(Span<const void* const> inputs, const std::vector<Dims>& shapes) {
  const std::vector<TensorInfo>& ports = engine().inputs();
  if (inputs.size() != ports.size() || shapes.size() != ports.size()) {
    fail("a calibration batch has {} inputs, but the model takes {}", inputs.size(), ports.size());
  }
  Device& device = Internals::compiled(engine()).device();
  Feeds feeds;
  for (size_t i = 0; i < ports.size(); ++i) {
    const Tensor copy = Tensor::allocate(ports[i].dtype, shapes[i]);
    if (!copy.bytes.empty()) {
      if (inputs[i] == nullptr)
        fail("a calibration batch has no address for \"{}\"", ports[i].name);
      device.copy(copy.bytes.mutable_data(), inputs[i], copy.bytes.size(), nullptr);
    }
    feeds[ports[i].name] = to_array(copy);
  }
  device.synchronize(nullptr);
  add(feeds);
}

Scales Calibrator::scales(Calibration method) const {
  std::vector<float> found(state_->histograms.size());
  const bool is_fp8 = state_->plan.settings.precision == Precision::fp8;
  parallel_for(std::ssize(found), [&](int64_t i, int /*worker*/) {
    const double threshold =
        state_->histograms[i].threshold(is_fp8 ? Calibration::min_max : method);
    found[i] = static_cast<float>(threshold * (is_fp8 ? fp8_headroom : 1) / 127);
  });
  Scales scales;
  scales.from_generated_inputs = state_->has_only_generated_inputs;
  for (size_t i = 0; i < found.size(); ++i) {
    if (std::isnormal(found[i])) scales[engine().outputs()[i].name] = found[i];
  }
  if (!state_->kept.empty()) {
    drop_harmful_scales(state_->plan, state_->tensors, state_->kept,
                        Internals::compiled(engine()).shared_device(), state_->options, scales);
  }
  return scales;
}

Scales scales_for(const Model& model, std::span<const Sample> samples,
                  const BuildOptions& options) {
  // A model whose weights alone are quantized can still be calibrated.
  const auto quantizes = [](const onnx::Node& node) {
    return node.op_type == "QuantizeLinear" || node.op_type == "TRT_FP8QuantizeLinear";
  };
  const onnx::Model& source = Internals::source(model);
  if (std::ranges::any_of(source.graph.nodes, quantizes)) return {};
  const Log log(options.log);
  // Real samples are better than scales from generated ones.
  if (!options.scales.empty() && (samples.empty() || !options.scales.from_generated_inputs)) {
    const Workloads tensors = tensors_to_scale(source, options);
    check_coverage(tensors, options);
    check_fit(source, tensors, samples, options);
    return options.scales;
  }
  if (samples.empty()) {
    if (is_quantized(model) || tensors_to_scale(source, options).empty()) return {};
    fail(
        "{} needs typical inputs to calibrate on. Give samples (--samples DIR), or a model with "
        "QuantizeLinear nodes",
        to_string(options.precision));
  }
  log(Severity::info, "calibrating on {} samples", samples.size());
  Calibrator calibrator(model, options);
  for (size_t i = 0; i < samples.size(); ++i) {
    if (options.progress)
      options.progress("calibrating", static_cast<int>(i), static_cast<int>(samples.size()));
    with_sample(samples[i], [&](const Feeds& feeds) { calibrator.add(feeds); });
  }
  return calibrator.scales(options.calibration);
}

bool is_quantized(const Model& model) {
  return std::ranges::any_of(Internals::source(model).graph.nodes, [](const onnx::Node& node) {
    return node.op_type.ends_with("QuantizeLinear") || node.op_type == "DequantizeLinear" ||
           node.op_type.starts_with("QLinear") || node.op_type.ends_with("Integer");
  });
}

Calibration parse_calibration(std::string_view name) {
  std::string letters = lower_case(name);
  std::erase_if(letters, [](char c) { return c == '-' || c == '_' || c == ' '; });
  if (letters == "leasterror") return Calibration::least_error;
  if (letters == "entropy") return Calibration::entropy;
  if (letters == "minmax") return Calibration::min_max;
  fail("\"{}\" is not a calibration method. Use least-error, entropy or min-max", name);
}

}  // namespace quench
