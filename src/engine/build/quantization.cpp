#include "engine/build/quantization.h"

#include <algorithm>
#include <ranges>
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

/// The first outputs of the nodes that multiply attention's queries by its keys.
std::set<std::string> score_products(const onnx::Graph& graph) {
  const std::set<std::string_view> steps = {"Add", "Cast", "Div", "Mul", "Where"};
  std::set<std::string> scores;
  std::set<std::string> products;
  for (const onnx::Node& node : graph.nodes | std::views::reverse) {
    const std::string output = importer::first_output(node);
    const bool gives_scores = scores.contains(output);
    if (node.op_type == "Softmax" || (gives_scores && steps.contains(node.op_type))) {
      scores.insert(node.inputs.begin(), node.inputs.end());
    }
    // With more outputs it keeps a cache, which must not be rounded.
    const bool attends = node.op_type == "Attention" && node.outputs.size() == 1;
    if (node.domain.empty() && (attends || (gives_scores && node.op_type == "MatMul"))) {
      products.insert(output);
    }
  }
  return products;
}

/// For one of those nodes. With smaller heads the softmax takes longer than the products.
bool has_large_heads(std::span<const Value> inputs) {
  constexpr int64_t large_head = 96;
  const auto is_heads = [](Value x) { return x != nullptr && x->reads_inputs && x->rank() == 4; };
  return inputs.size() >= 2 && is_heads(inputs[0]) && is_heads(inputs[1]) &&
         inputs[0]->shape[3].range().min >= large_head;
}

}  // namespace

void quantize_on_import(const onnx::Model& model, const Settings& settings, bool gated,
                        ImportOptions& options) {
  if (!is_quantized(settings.precision) || settings.scales.empty()) return;
  const bool is_fp8 = settings.precision == Precision::fp8;
  const auto may_quantize = [&settings](const onnx::Node& node) {
    const auto pin = settings.node_precisions.find(importer::first_output(node));
    return pin == settings.node_precisions.end() ||
           is_quantized(pin->second.arithmetic.value_or(settings.precision));
  };
  // A residual sum reads the same bytes as the convolution beside it, so that only those are
  // stored. A transformer's residuals are left alone: they have outliers that bytes cannot hold.
  // So are all in FP8, whose four digits are too few for a sum that runs through the whole model.
  std::set<std::string> read_by_convolutions;
  for (const onnx::Node& node : model.graph.nodes) {
    if (!is_fp8 && is_ungrouped_conv(node) && may_quantize(node))
      read_by_convolutions.insert(node.inputs[0]);
  }
  const std::set<std::string> attentions =
      is_fp8 ? score_products(model.graph) : std::set<std::string>();
  options.adapt_inputs = [=, &model, &settings](const onnx::Node& node, std::span<Value> inputs) {
    const bool attends = attentions.contains(importer::first_output(node)) &&
                         has_large_heads(inputs) && settings.scales.contains(node.inputs[0]) &&
                         settings.scales.contains(node.inputs[1]);
    const size_t factors = attends ? 2 : gains_from_bytes(node, inputs) ? 1 : 0;
    for (size_t i = 0; i < inputs.size() && may_quantize(node); ++i) {
      const auto scale = settings.scales.find(node.inputs[i]);
      if (inputs[i] == nullptr || scale == settings.scales.end()) continue;
      const bool is_residual = node.op_type == "Add" && read_by_convolutions.contains(scale->first);
      if (!is_residual && i >= factors) continue;
      const Value x = ir::cast(inputs[i], DType::f32);
      Value rounded =
          (is_fp8 ? quantize_to_fp8_and_restore : quantize_and_restore)(x, scale->second);
      if (gated) {
        const auto from_end = std::distance(scale, settings.scales.end());
        const Value gate = x->graph->inputs.at(model.graph.inputs.size() - from_end).value;
        rounded = ir::select(gate, rounded, x);
      }
      inputs[i] = ir::cast(rounded, inputs[i]->dtype);
    }
  };
}

std::map<std::string, double> quantizable_tensors(const onnx::Model& model, Precision precision,
                                                  ImportOptions options) {
  constexpr int64_t many_queries = 512;
  const std::set<std::string> attentions = score_products(model.graph);
  // The importer may go over a node several times.
  std::map<std::pair<const onnx::Node*, int>, double> work;
  options.adapt_inputs = [&](const onnx::Node& node, std::span<Value> inputs) {
    if (precision == Precision::fp8 && attentions.contains(importer::first_output(node)) &&
        has_large_heads(inputs) && inputs[0]->shape[2].hint() >= many_queries) {
      const auto queries = static_cast<double>(inputs[0]->shape[2].hint());
      work[{&node, 0}] = work[{&node, 1}] = queries * ir::typical_size(inputs[1]) / 2;
    }
    if (!gains_from_bytes(node, inputs)) return;
    const Shape& shape = inputs[0]->shape;
    const Expr& depth = shape.at(is_ungrouped_conv(node) ? 1 : shape.size() - 1);
    const double rows =
        ir::typical_size(inputs[0]) / std::max(static_cast<double>(depth.hint()), 1.0);
    work[{&node, 0}] = rows * ir::typical_size(inputs[1]);
  };
  import_model(model, options);
  std::map<std::string, double> tensors;
  for (const auto& [input, own] : work) tensors[input.first->inputs[input.second]] += own;
  return tensors;
}

}  // namespace quench
