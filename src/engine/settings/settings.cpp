#include "engine/settings/settings.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "engine/settings/names.h"
#include "engine/settings/patterns.h"
#include "import/operators.h"

namespace quench {
namespace {

NodePrecisions by_first_output(const NodePrecisions& given, const onnx::Graph& graph) {
  if (given.empty()) return {};
  std::multimap<std::string_view, const onnx::Node*> nodes;
  for (const onnx::Node& node : graph.nodes) {
    for (const std::string& output : node.outputs) nodes.emplace(output, &node);
  }
  // Where a name is both a tensor's and another node's, it means the tensor.
  const std::multimap<std::string_view, const onnx::Node*> producers = nodes;
  for (const onnx::Node& node : graph.nodes) {
    if (!producers.contains(node.name)) nodes.emplace(node.name, &node);
  }
  NodePrecisions found;
  for (const auto& [name, precision] : given) {
    const auto [first, end] = nodes.equal_range(name);
    if (first == end || name.empty()) {
      fail(
          "a precision is given for \"{}\", but no node has that name or output. `quench inspect` "
          "lists the nodes",
          name);
    }
    for (auto match = first; match != end; ++match)
      found[importer::first_output(*match->second)] = precision;
  }
  return found;
}

}  // namespace

Settings settings_of(const BuildOptions& options, const onnx::Model& model) {
  Settings settings = {options.precision,
                       resolve_profiles(model.graph, options.profiles),
                       options.effort,
                       options.workspace_limit,
                       options.float_precision,
                       by_first_output(options.node_precisions, model.graph),
                       is_quantized(options.precision) ? options.scales : Scales(),
                       options.tolerance};
  settings.state = resolve_state(model.graph, options.state);
  return settings;
}

Precisions precisions_of(const Settings& settings) {
  Precisions precisions(settings.precision);
  if (precisions.quantizes) precisions.floats = settings.float_precision;
  precisions.quantizes_weights = !settings.scales.empty();
  precisions.input_means = settings.input_means;
  precisions.nodes = settings.node_precisions;
  return precisions;
}

void check_tolerance(std::optional<double> tolerance) {
  if (tolerance && !(*tolerance > 0 && std::isfinite(*tolerance))) {
    fail("the tolerance is {}, but must be a positive relative error, such as 0.01", *tolerance);
  }
}

void check_settings(const Settings& settings) {
  check_tolerance(settings.tolerance);
  if (settings.compact && is_wide(precisions_of(settings).floats)) {
    fail("a compact plan stores half weights, so its precision must be fp16 or bf16, not {}",
         to_string(precisions_of(settings).floats));
  }
  if (is_quantized(settings.float_precision)) {
    fail("the float precision cannot be {}", to_string(settings.float_precision));
  }
  for (const auto& [name, scale] : settings.scales) {
    if (!std::isnormal(scale) || scale < 0)
      fail("the scale of \"{}\" is {}, but must be positive", name, scale);
  }
  if (settings.effort < 0 || settings.effort > 5) {
    fail("the effort is {}, but must be from 0 to 5", settings.effort);
  }
  for (const Profile& profile : settings.profiles) {
    for (const auto& [name, range] : profile) {
      if (range.min.size() != range.opt.size() || range.max.size() != range.opt.size()) {
        fail("the shapes given for input \"{}\" differ in rank: min {}, opt {}, max {}", name,
             shape_text(range.min), shape_text(range.opt), shape_text(range.max));
      }
    }
  }
}

std::vector<std::string> generated_input_warnings(const Settings& settings) {
  std::vector<std::string> warnings;
  if (settings.scales.from_generated_inputs && !settings.scales.empty()) {
    warnings.push_back(fmt::format(
        "this engine was calibrated for {} on generated inputs. That serves for timing, but its "
        "results on real inputs may be far off. Build it again with samples",
        settings.precision == Precision::fp8 ? "FP8" : "INT8"));
  }
  if (settings.tolerance_met_on_generated_inputs) {
    warnings.emplace_back(
        "this engine's tolerance was met on generated inputs, and may not hold on real ones. Build "
        "it again with samples");
  }
  return warnings;
}

}  // namespace quench
