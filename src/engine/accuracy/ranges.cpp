#include "engine/accuracy/ranges.h"

#include <fmt/core.h>

#include <set>

#include "engine/accuracy/samples.h"

namespace quench {
namespace {

std::vector<std::string> float_tensors(const Comparison& comparison) {
  const onnx::Graph& graph = comparison.model().graph;
  std::set<std::string> floats;
  ImportOptions options = import_within(profile_for(comparison.samples()));
  options.observe = [&](const std::string& name, DType dtype, const Shape& /*shape*/) {
    if (is_float(dtype)) floats.insert(name);
  };
  import_model(comparison.model(), options);

  std::vector<std::string> names;
  for (const onnx::ValueInfo& input : graph.inputs) {
    if (onnx::is_known(input.dtype) && is_float(input.dtype)) names.push_back(input.name);
  }
  for (const onnx::Node* node : working_nodes(graph)) {
    std::ranges::copy_if(node->outputs, std::back_inserter(names),
                         [&](const std::string& name) { return floats.contains(name); });
  }
  return names;
}

/// The model, with each tensor's least and greatest finite element for its outputs. Reducing them
/// inside the model spares storing them all.
onnx::Model with_ranges_as_outputs(onnx::Model model, const std::vector<std::string>& tensors) {
  onnx::Graph& graph = model.graph;
  // No exporter's names have a NUL.
  auto next_name = [count = 0]() mutable { return fmt::format("{}range {}", '\0', count++); };
  const auto constant = [&](double value) {
    return graph.initializers
        .emplace_back(onnx::Initializer{next_name(), Tensor::filled(DType::f32, {}, value)})
        .name;
  };
  const auto node = [&](const char* op_type, std::vector<std::string> inputs) {
    graph.nodes.push_back(
        {.op_type = op_type, .inputs = std::move(inputs), .outputs = {next_name()}});
    return graph.nodes.back().outputs[0];
  };
  const std::string above_all = constant(INFINITY);
  const std::string below_all = constant(-INFINITY);
  graph.outputs.clear();
  for (const std::string& tensor : tensors) {
    const std::string x = node("CastLike", {tensor, above_all});
    const std::string is_finite = node("Less", {node("Abs", {x}), above_all});
    graph.outputs.push_back({node("ReduceMin", {node("Where", {is_finite, x, above_all})})});
    graph.outputs.push_back({node("ReduceMax", {node("Where", {is_finite, x, below_all})})});
  }
  return model;
}

}  // namespace

ValueRanges measure_ranges(const Comparison& comparison) {
  const std::vector<std::string> tensors = float_tensors(comparison);
  if (tensors.empty()) return {};
  const Engine engine =
      comparison.reference_for(with_ranges_as_outputs(comparison.model(), tensors));
  ValueRanges ranges;
  for (const Sample& sample : comparison.samples()) {
    const std::vector<Array> ends = run_with_fixed_draws(engine, sample.feeds);
    for (size_t i = 0; i < tensors.size(); ++i) {
      ValueRange& range = ranges[tensors[i]];
      range.low = std::min(range.low, to_double(to_tensor(ends[2 * i]).get(0)));
      range.high = std::max(range.high, to_double(to_tensor(ends[2 * i + 1]).get(0)));
    }
  }
  return ranges;
}

}  // namespace quench
