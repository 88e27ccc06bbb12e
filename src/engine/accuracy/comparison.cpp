#include "engine/accuracy/comparison.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "cpu/cpu_device.h"
#include "engine/accuracy/samples.h"
#include "import/node_order.h"
#include "import/operators.h"
#include "passes/precisions.h"

namespace quench {
namespace {

template <typename Real>
double error_in(const Tensor& actual, const Tensor& expected, DType dtype) {
  const Tensor left = convert(actual, dtype);
  const Tensor right = convert(expected, dtype);
  const auto* a = reinterpret_cast<const Real*>(left.bytes.data());
  const auto* b = reinterpret_cast<const Real*>(right.bytes.data());
  double differences = 0;
  double norm = 0;
  for (int64_t i = 0, count = left.size(); i < count; ++i) {
    if (std::isfinite(a[i]) && std::isfinite(b[i])) {
      differences += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
      norm += double{b[i]} * b[i];
    } else if (a[i] != b[i] && !(std::isnan(a[i]) && std::isnan(b[i]))) {
      return INFINITY;
    }
  }
  return std::sqrt(norm > 0 ? differences / norm : differences);
}

std::vector<Array> run_sample(const Engine& engine, const Sample& sample) {
  std::vector<Array> outputs;
  with_sample(sample, [&](const Feeds& feeds) { outputs = run_with_fixed_draws(engine, feeds); });
  return outputs;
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

Engine make_reference(const onnx::Model& model, std::span<const Sample> samples,
                      const LoadOptions& options) {
  Settings settings = {
      .precision = Precision::fp32, .profiles = {profile_for(samples)}, .effort = 0};
  // Asked of each node, it also holds where the file itself has half precision.
  for (const onnx::Node& node : model.graph.nodes) {
    settings.node_precisions[importer::first_output(node)] = {Precision::fp32};
  }
  return Internals::make_engine({model, settings}, cpu::open_device(), quiet(options),
                                {.optimises = false});
}

Comparison::Comparison(Engine engine, std::vector<Sample> samples, const LoadOptions& options)
    : engine_(std::move(engine)), samples_(std::move(samples)), options_(quiet(options)) {
  const Engine reference = make_reference(model(), samples_, options);
  for (const Sample& sample : samples_) expected_.push_back(run_sample(reference, sample));
}

std::vector<std::vector<double>> Comparison::errors(const Engine& engine) const {
  std::vector<std::vector<double>> all;
  for (size_t i = 0; i < samples_.size(); ++i) {
    if (options_.progress)
      options_.progress("comparing", static_cast<int>(i), static_cast<int>(samples_.size()));
    std::vector<double>& own = all.emplace_back();
    for (const Array& output : run_sample(engine, samples_[i])) {
      own.push_back(relative_error(to_tensor(output), to_tensor(expected_[i][own.size()])));
    }
  }
  return all;
}

double Comparison::worst_error(const Engine& engine) const {
  double worst = 0;
  for (const std::vector<double>& own : errors(engine)) {
    for (const double error : own) worst = std::max(worst, error);
  }
  return worst;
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
  settings.effort = 0;
  return Internals::make_engine({model, std::move(settings)},
                                Internals::compiled(engine_).shared_device(), options_);
}

}  // namespace quench
