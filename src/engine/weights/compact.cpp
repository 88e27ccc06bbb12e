#include "engine/weights/compact.h"

#include <algorithm>
#include <set>

#include "import/operators.h"
#include "passes/ranges.h"

namespace quench {
namespace {

constexpr int64_t least_compacted = 1024;
/// The precision policy stores a table of this size in half too.
constexpr int64_t least_compacted_table = 1 << 16;
/// FP16 would round a filter whose greatest weight is below this too coarsely.
constexpr double least_filter = 0x1p-12;
constexpr double largest_bfloat = 0x1.fep127;

/// The axis along which the node's input has its filters, if it is a weight that may be rounded.
std::optional<size_t> filter_axis(const onnx::Node& node, size_t input, const Dims& dims) {
  const std::string& op = node.op_type;
  if (dims.size() < 2 || !node.domain.empty()) return std::nullopt;
  if (op == "Conv" && input == 1) return 0;
  if (op == "ConvTranspose" && input == 1) return 1;
  if ((op == "LSTM" || op == "GRU" || op == "RNN") && (input == 1 || input == 2)) return 1;
  if ((op == "MatMul" || op == "Gemm") && input < 2) return dims.size() - 2 + input;
  const bool is_embedding = op == "Gather" && input == 0 && dims.size() == 2;
  if (is_embedding && element_count(dims) >= least_compacted_table) return 0;
  return std::nullopt;
}

/// Finds how the weights are read, also through Identity and the transpose of a matrix.
class WeightReaders {
 public:
  WeightReaders(const onnx::Graph& graph, const NodePrecisions& precisions)
      : precisions_(precisions) {
    for (const onnx::Initializer& weight : graph.initializers) {
      if (weight.tensor.dtype == DType::f32 && weight.tensor.size() >= least_compacted) {
        weights_[weight.name] = &weight;
      } else {
        weights_.erase(weight.name);  // Of two with one name, the later counts.
      }
    }
    visit(graph, false);
  }

  std::map<const onnx::Initializer*, std::set<size_t>> filter_axes;
  std::set<const onnx::Initializer*> needed_whole;

 private:
  void visit(const onnx::Graph& graph, bool is_kept_wide) {
    // Nodes need not be in order, so every other name of a weight is found first.
    for (const onnx::Node& node : graph.nodes) {
      if (const auto* weight = renamed_by(node)) weights_.emplace(node.outputs[0], weight);
    }
    for (const onnx::Node& node : graph.nodes) visit(node, is_kept_wide);
    for (const onnx::ValueInfo& output : graph.outputs) {
      if (weights_.contains(output.name)) needed_whole.insert(weights_.at(output.name));
    }
  }

  void visit(const onnx::Node& node, bool is_kept_wide) {
    if (renamed_by(node) != nullptr && weights_.contains(node.outputs[0])) return;
    if (const auto own = precisions_.find(importer::first_output(node)); own != precisions_.end()) {
      is_kept_wide |= is_wide(own->second.arithmetic.value_or(Precision::fp16));
    }
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      const auto found = weights_.find(node.inputs[input]);
      if (found == weights_.end()) continue;
      const auto axis = filter_axis(node, input, found->second->tensor.dims);
      if (axis && !is_kept_wide) {
        filter_axes[found->second].insert(*axis);
      } else {
        needed_whole.insert(found->second);
      }
    }
    for (const onnx::Attribute& attribute : node.attributes) {
      for (const onnx::Graph& subgraph : attribute.graphs) visit(subgraph, is_kept_wide);
    }
  }

  const onnx::Initializer* renamed_by(const onnx::Node& node) const {
    if (node.inputs.size() != 1 || node.outputs.size() != 1 || !node.domain.empty()) return nullptr;
    const auto found = weights_.find(node.inputs[0]);
    if (found == weights_.end()) return nullptr;
    const bool is_matrix = found->second->tensor.dims.size() == 2;
    const bool renames = node.op_type == "Identity" || (node.op_type == "Transpose" && is_matrix);
    return renames ? found->second : nullptr;
  }

  const NodePrecisions& precisions_;
  std::map<std::string, const onnx::Initializer*> weights_;
};

}  // namespace

Compaction::Compaction(const onnx::Model& model, const Settings& settings) {
  if (!settings.compact) return;
  if (precisions_of(settings).floats == Precision::bf16) half = DType::bf16;
  WeightReaders readers(model.graph, settings.node_precisions);
  for (auto& [weight, axes] : readers.filter_axes) {
    if (readers.needed_whole.contains(weight)) continue;
    std::vector<ir::RangeTest>& tests = candidates[weight->name];
    tests = {{.high = half == DType::f16 ? largest_half : largest_bfloat}};
    if (half == DType::bf16) continue;
    const Dims& dims = weight->tensor.dims;
    if (dims.size() == 2) axes = {0, 1};  // It may be transposed on the way.
    for (const size_t axis : axes) {
      const Dims outer(dims.begin(), dims.begin() + static_cast<int64_t>(axis));
      tests.push_back({.low = least_filter, .groups = dims[axis], .outer = element_count(outer)});
    }
  }
}

}  // namespace quench
