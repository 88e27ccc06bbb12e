#include "engine/accuracy/comparison.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/parallel.h"
#include "cpu/cpu_device.h"
#include "engine/accuracy/samples.h"
#include "import/node_order.h"
#include "import/operators.h"
#include "passes/requested_precision.h"

namespace quench {
namespace {

struct Squares {
  double differences = 0;
  double norm = 0;
};

template <typename Real>
Squares squares_of(const Real* a, const Real* b, int64_t count) {
  Squares sums;
  for (int64_t i = 0; i < count; ++i) {
    if (std::isfinite(a[i]) && std::isfinite(b[i])) {
      sums.differences += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
      sums.norm += double{b[i]} * b[i];
    } else if (a[i] != b[i] && !(std::isnan(a[i]) && std::isnan(b[i]))) {
      return {INFINITY, 0};
    }
  }
  return sums;
}

/// On all cores, since calibration compares the outputs once for each tensor that it scales.
template <typename Real>
double error_in(const Tensor& actual, const Tensor& expected, DType dtype) {
  constexpr int64_t block = 1 << 16;
  std::vector<Squares> parts((actual.size() + block - 1) / block);
  parallel_for(std::ssize(parts), [&](int64_t i, int /*worker*/) {
    const int64_t count = std::min(block, actual.size() - i * block);
    const auto part_of = [&](const Tensor& whole) {
      const Bytes bytes =
          whole.bytes.slice(byte_size(whole.dtype, i * block), byte_size(whole.dtype, count));
      return convert({whole.dtype, {count}, bytes}, dtype).bytes;
    };
    parts[i] = squares_of(reinterpret_cast<const Real*>(part_of(actual).data()),
                          reinterpret_cast<const Real*>(part_of(expected).data()), count);
  });
  Squares total;
  for (const auto& [differences, norm] : parts)
    total = {total.differences + differences, total.norm + norm};
  return std::sqrt(total.norm > 0 ? total.differences / total.norm : total.differences);
}

std::vector<Array> run_sample(const Engine& engine, const Sample& sample) {
  std::vector<Array> outputs;
  with_sample(sample, [&](const Feeds& feeds) { outputs = run_with_fixed_draws(engine, feeds); });
  return outputs;
}

bool are_equal(const Array& a, const Array& b) {
  return a.shape == b.shape && to_tensor(a).bytes.text() == to_tensor(b).bytes.text();
}

Engine reference_within(const onnx::Model& model, const Profile& profile, const Engine& judged,
                        const LoadOptions& options) {
  Settings settings = {.precision = Precision::fp32, .profiles = {profile}, .effort = 0};
  settings.state = Internals::compiled(judged).settings().state;
  // Asked of each node, it also holds where the file itself has half precision.
  for (const onnx::Node& node : model.graph.nodes) {
    settings.node_precisions[importer::first_output(node)] = {Precision::fp32};
  }
  PipelineHooks hooks = {.optimises = false};
  if (judged.cuda_ordinal() >= 0) hooks.plugin_device = Internals::compiled(judged).shared_device();
  return Internals::make_engine({model, settings}, cpu::open_device(), options, hooks);
}

void raise(std::optional<Precision>& precision, std::optional<Precision> least) {
  if (least && (!precision || fidelity(*least) > fidelity(*precision))) precision = least;
}

}  // namespace

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.dims != expected.dims) return INFINITY;
  return bit_width(expected.dtype) > 32 ? error_in<double>(actual, expected, DType::f64)
                                        : error_in<float>(actual, expected, DType::f32);
}

std::vector<const onnx::Node*> working_nodes(const onnx::Graph& graph) {
  std::set<std::string_view> varying;
  for (const onnx::ValueInfo& input : graph.inputs) varying.insert(input.name);
  const auto varies = [&](const std::string& name) { return varying.contains(name); };
  const auto has_subgraph = [](const onnx::Attribute& each) { return !each.graphs.empty(); };
  std::vector<const onnx::Node*> nodes;
  for (const onnx::Node* node : importer::needed_nodes(graph)) {
    const bool works = std::ranges::any_of(node->inputs, varies) ||
                       std::ranges::any_of(node->attributes, has_subgraph);
    if (!works || node->op_type == "Shape" || node->op_type == "Size") continue;
    nodes.push_back(node);
    varying.insert(node->outputs.begin(), node->outputs.end());
    varying.erase("");
  }
  return nodes;
}

Comparison::Comparison(Engine engine, std::vector<Sample> samples, const LoadOptions& options)
    : engine_(std::move(engine)),
      samples_(std::move(samples)),
      options_(quiet(options)),
      selections_(working_nodes(model().graph)) {
  const Engine reference = reference_for(selections_.observed(model()));
  for (const Sample& sample : samples_) expected_.push_back(run_sample(reference, sample));
}

Engine Comparison::reference_for(const onnx::Model& model) const {
  return reference_within(model, profile_for(samples_), engine_, options_);
}

std::vector<std::vector<OutputError>> Comparison::errors(const Engine& engine) const {
  const size_t count = model().graph.outputs.size();
  std::optional<Engine> observer;
  std::vector<std::vector<OutputError>> all;
  for (size_t i = 0; i < samples_.size(); ++i) {
    if (options_.progress)
      options_.progress("comparing", static_cast<int>(i), static_cast<int>(samples_.size()));
    const std::vector<Array> outputs = run_sample(engine, samples_[i]);
    std::vector<OutputError>& own = all.emplace_back();
    bool differs = false;
    for (size_t k = 0; k < count; ++k) {
      const double error = relative_error(to_tensor(outputs[k]), to_tensor(expected_[i][k]));
      own.push_back({error, error});
      differs |= error > 0;
    }
    if (selections_.empty() || !differs) continue;
    // A trial gives its indices itself.
    if (outputs.size() == count && !observer) observer = observer_of(engine);
    const std::vector<Array> observed = observer ? run_sample(*observer, samples_[i]) : outputs;
    allow_for_ties(i, outputs, std::span(observed).subspan(count), own);
  }
  return all;
}

double Comparison::worst_error(const Engine& engine) const {
  double worst = 0;
  for (const std::vector<OutputError>& own : errors(engine)) {
    for (const OutputError& error : own) worst = std::max(worst, error.allowing_ties);
  }
  return worst;
}

Engine Comparison::observer_of(const Engine& engine) const {
  const CompiledModel& compiled = Internals::compiled(engine);
  Plan plan = compiled.plan();
  plan.model = selections_.observed(std::move(plan.model));
  return Internals::make_engine(std::move(plan), compiled.shared_device(), options_);
}

const Engine& Comparison::follower() const {
  if (follower_) return *follower_;
  Profile profile = profile_for(samples_);
  const auto indices = std::span(expected_[0]).subspan(model().graph.outputs.size());
  for (const auto& [name, typical] : selections_.feeds_of(indices)) {
    ShapeRange& range = profile[name] = {typical.shape, typical.shape, typical.shape};
    range.min[0] = 0;
    range.max[0] = std::max<int64_t>(range.opt[0], INT32_MAX);
  }
  return follower_.emplace(
      reference_within(selections_.following(model()), profile, engine_, options_));
}

void Comparison::allow_for_ties(size_t sample, std::span<const Array> outputs,
                                std::span<const Array> indices,
                                std::span<OutputError> errors) const {
  const size_t count = errors.size();
  if (std::ranges::equal(indices, std::span(expected_[sample]).subspan(count), are_equal)) return;
  Feeds feeds = samples_[sample].feeds;
  feeds.merge(selections_.feeds_of(indices));
  std::vector<Array> followed;
  try {
    followed = run_with_fixed_draws(follower(), feeds);
  } catch (const Error& error) {
    // As with indices that are out of range, which no near-tie explains.
    Log(options_.log)(Severity::warning, "the reference cannot follow the engine's selections: {}",
                      error.what());
    return;
  }
  const double of_choices = selections_.error(indices, std::span(followed).subspan(count));
  for (size_t k = 0; k < count; ++k) {
    const double of_values = relative_error(to_tensor(outputs[k]), to_tensor(followed[k]));
    // An output that depends on no selection keeps its own error.
    errors[k].allowing_ties = std::min(errors[k].elementwise, std::max(of_values, of_choices));
  }
}

Settings Comparison::raised(const NodePrecisions& nodes) const {
  Settings result = settings();
  for (const auto& [tensor, least] : nodes) {
    NodePrecision& own = result.node_precisions[tensor];
    raise(own.arithmetic, least.arithmetic);
    if (own.result || least.result) raise(own.result, own.arithmetic);
    raise(own.result, least.result);
  }
  return result;
}

Engine Comparison::trial(const onnx::Model& model, Settings settings) const {
  settings.profiles = {profile_for(samples_)};
  settings.decoder_profiles.clear();
  settings.effort = 0;
  return Internals::make_engine({model, std::move(settings)},
                                Internals::compiled(engine_).shared_device(), options_);
}

}  // namespace quench
