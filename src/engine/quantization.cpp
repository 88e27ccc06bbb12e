#include "engine/quantization.h"

#include <algorithm>

#include "import/operators.h"
#include "ir/builder.h"
#include "passes/codes.h"

namespace quench {
namespace {

bool is_ungrouped_conv(const onnx::Node& node) {
  const auto group = std::ranges::find(node.attributes, "group", &onnx::Attribute::name);
  return (node.op_type == "Conv" || node.op_type == "ConvTranspose") && !node.inputs.empty() &&
         (group == node.attributes.end() || group->integers == std::vector<int64_t>{1});
}

/// A product of an activation and weights. An image's few channels gain nothing from bytes.
bool gains_from_bytes(const onnx::Node& node, std::span<const Value> inputs) {
  constexpr int64_t few_channels = 4;
  if (inputs.size() < 2 || inputs[0] == nullptr || inputs[1] == nullptr ||
      !inputs[0]->reads_inputs || !inputs[1]->is_fixed() || !node.domain.empty()) {
    return false;
  }
  const Shape& weights = inputs[1]->shape;
  if (is_ungrouped_conv(node) && weights.size() > 2) {
    return weights[node.op_type == "Conv" ? 1 : 0].constant() > few_channels;
  }
  return (node.op_type == "MatMul" || node.op_type == "Gemm") && weights.size() == 2 &&
         weights[0] != 1 && weights[1] != 1;
}

}  // namespace

void quantize_on_import(const onnx::Model& model, const Settings& settings,
                        ImportOptions& options) {
  if (settings.precision != Precision::int8 || settings.scales.empty()) return;
  const auto may_quantize = [&settings](const onnx::Node& node) {
    const auto pin = settings.node_precisions.find(importer::first_output(node));
    return pin == settings.node_precisions.end() ||
           pin->second.arithmetic.value_or(Precision::int8) == Precision::int8;
  };
  // A residual sum reads the same bytes as the convolution beside it, so that only those are
  // stored. A transformer's residuals are left alone: they have outliers that bytes cannot hold.
  std::set<std::string> read_by_convolutions;
  for (const onnx::Node& node : model.graph.nodes) {
    if (is_ungrouped_conv(node) && may_quantize(node)) read_by_convolutions.insert(node.inputs[0]);
  }
  options.adapt_inputs = [=, &settings](const onnx::Node& node, std::span<Value> inputs) {
    for (size_t i = 0; i < inputs.size() && may_quantize(node); ++i) {
      const auto scale = settings.scales.find(node.inputs[i]);
      if (inputs[i] == nullptr || scale == settings.scales.end()) continue;
      const bool is_residual = node.op_type == "Add" && read_by_convolutions.contains(scale->first);
      if (!is_residual && (i != 0 || !gains_from_bytes(node, inputs))) continue;
      const Value rounded = quantize_and_restore(ir::cast(inputs[i], DType::f32), scale->second);
      inputs[i] = ir::cast(rounded, inputs[i]->dtype);
    }
  };
}

std::set<std::string> quantizable_tensors(const onnx::Model& model, ImportOptions options) {
  std::set<std::string> names;
  options.adapt_inputs = [&](const onnx::Node& node, std::span<Value> inputs) {
    if (gains_from_bytes(node, inputs)) names.insert(node.inputs[0]);
  };
  import_model(model, options);
  return names;
}

}  // namespace quench
