#include "engine/build/quantization.h"

#include <algorithm>
#include <set>

#include "import/operators.h"
#include "ir/builder.h"
#include "ir/query.h"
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
      !inputs[0]->reads_inputs || inputs[0]->rank() < 2 || !inputs[1]->is_fixed() ||
      !node.domain.empty()) {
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

void quantize_on_import(const onnx::Model& model, const Settings& settings, bool gated,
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
  options.adapt_inputs = [=, &model, &settings](const onnx::Node& node, std::span<Value> inputs) {
    for (size_t i = 0; i < inputs.size() && may_quantize(node); ++i) {
      const auto scale = settings.scales.find(node.inputs[i]);
      if (inputs[i] == nullptr || scale == settings.scales.end()) continue;
      const bool is_residual = node.op_type == "Add" && read_by_convolutions.contains(scale->first);
      if (!is_residual && (i != 0 || !gains_from_bytes(node, inputs))) continue;
      const Value x = ir::cast(inputs[i], DType::f32);
      Value rounded = quantize_and_restore(x, scale->second);
      if (gated) {
        const Value gates = x->graph->inputs.at(model.graph.inputs.size() - 1).value;
        const auto position = std::distance(settings.scales.begin(), scale);
        rounded = ir::select(ir::reindex(gates, {}, {position}), rounded, x);
      }
      inputs[i] = ir::cast(rounded, inputs[i]->dtype);
    }
  };
}

std::map<std::string, double> quantizable_tensors(const onnx::Model& model, ImportOptions options) {
  // The importer may go over a node several times.
  std::map<const onnx::Node*, double> work;
  options.adapt_inputs = [&](const onnx::Node& node, std::span<Value> inputs) {
    if (!gains_from_bytes(node, inputs)) return;
    const Shape& shape = inputs[0]->shape;
    const Expr& depth = shape.at(is_ungrouped_conv(node) ? 1 : shape.size() - 1);
    const double rows =
        ir::typical_size(inputs[0]) / std::max(static_cast<double>(depth.hint()), 1.0);
    work[&node] = rows * ir::typical_size(inputs[1]);
  };
  import_model(model, options);
  std::map<std::string, double> tensors;
  for (const auto& [node, own] : work) tensors[node->inputs[0]] += own;
  return tensors;
}

}  // namespace quench
