#include "import/operators.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "base/work.h"
#include "import/formulas.h"
#include "import/node_order.h"

namespace quench::importer {
namespace {

using OperatorTable = std::unordered_multimap<std::string_view, Operator>;

OperatorTable all_operators() {
  OperatorTable table;
  for (const auto family : {activation_operators,
                            attention_operators,
                            bit_packing_operators,
                            block_format_operators,
                            contrib_attention_operators,
                            contrib_diffusion_operators,
                            contrib_expert_operators,
                            contrib_fused_operators,
                            contrib_linear_attention_operators,
                            contrib_quantization_operators,
                            contrib_weight_operators,
                            control_flow_operators,
                            convolution_operators,
                            detection_operators,
                            einsum_operators,
                            elementwise_operators,
                            generator_operators,
                            indexing_operators,
                            loss_operators,
                            matrix_operators,
                            modelopt_operators,
                            ngram_operators,
                            normalization_operators,
                            plugin_operators,
                            pooling_operators,
                            quantization_operators,
                            random_operators,
                            recurrent_operators,
                            reduction_operators,
                            reshaping_operators,
                            resize_operators,
                            sampling_operators,
                            selection_operators,
                            sequence_operators,
                            signal_operators,
                            slicing_operators}) {
    for (const Operator& row : family()) table.emplace(row.name, row);
  }
  return table;
}

void check_opset(const onnx::Node& node, int64_t opset) {
  // Before the oldest, attributes such as "broadcast" meant what no function here expects.
  if (opset > newest_opset || (opset < oldest_opset && !node.attributes.empty())) {
    fail(
        "the model uses operator set {}, but only {} to {} are supported. Export it again, or "
        "convert it with onnx.version_converter",
        opset, oldest_opset, newest_opset);
  }
}

}  // namespace

Items Operator::apply(const onnx::Node& node, Items inputs, Attributes attributes, int64_t opset,
                      Scope& scope) const {
  check_opset(node, opset);
  const DType first_type = inputs.empty() ? DType{} : inputs.front().dtype;
  for (Item& input : inputs) {
    if (types == Types::widened && is_half(input.dtype)) input = widen(input.tensor);
  }
  Items outputs = function({node, std::move(inputs), std::move(attributes), opset, scope});
  if (types == Types::widened && is_half(first_type))
    outputs[0] = cast(outputs[0].tensor, first_type);
  if (types == Types::moved) outputs[0].dtype = first_type;
  return outputs;
}

const Operator* find_operator(std::string_view op_type, std::string_view domain) {
  static const OperatorTable table = all_operators();
  const auto [first, last] = table.equal_range(op_type);
  const auto found = std::find_if(first, last, [&](const auto& row) {
    return row.second.domain == domain || row.second.domain == any_domain;
  });
  return found != last ? &found->second : nullptr;
}

const Operator* find_operator(const onnx::Node& node) {
  const Operator* own = find_operator(node.op_type, node.domain);
  return own != nullptr ? own : find_custom_operator(node);
}

const onnx::Function* find_function(const onnx::Model& model, const onnx::Node& node) {
  count_work(std::ssize(model.functions) / 16);
  for (const onnx::Function& function : model.functions) {
    if (function.name == node.op_type && function.domain == node.domain &&
        function.overload == node.overload) {
      return &function;
    }
  }
  return nullptr;
}

std::string first_output(const onnx::Node& node) {
  const auto found = std::ranges::find_if_not(node.outputs, &std::string::empty);
  return found == node.outputs.end() ? "" : *found;
}

std::string label_of(const onnx::Node& node) {
  if (!node.name.empty()) return fmt::format("\"{}\"", node.name);
  return fmt::format("(the node that gives \"{}\")", first_output(node));
}

std::string describe_unsupported_operators(const onnx::Model& model) {
  std::map<std::string, std::vector<std::string>> users;
  std::vector<const onnx::Graph*> graphs{&model.graph};
  std::set<const onnx::Function*> called;
  for (size_t next = 0; next < graphs.size(); ++next) {
    for (const onnx::Node* node : needed_nodes(*graphs[next])) {
      for (const onnx::Attribute& attribute : node->attributes) {
        for (const onnx::Graph& subgraph : attribute.graphs) graphs.push_back(&subgraph);
      }
      if (const onnx::Function* function = find_function(model, *node)) {
        if (called.insert(function).second) graphs.push_back(&function->body);
      } else if (find_operator(*node) == nullptr) {
        const std::string prefix = node->domain.empty() ? "" : node->domain + ".";
        users[prefix + node->op_type].push_back(label_of(*node));
      }
    }
  }
  constexpr size_t most_shown = 8;
  std::string message = "the model uses operators that are not supported:";
  for (const auto& [name, labels] : users) {
    const auto shown = std::span(labels).first(std::min(labels.size(), most_shown));
    message += fmt::format("\n  {}: {}", name, fmt::join(shown, ", "));
    if (labels.size() > most_shown)
      message += fmt::format(" and {} more", labels.size() - most_shown);
  }
  return message +
         "\nExport the model with other operators in their place, or define them as ONNX "
         "functions. If one is a TensorRT plugin, load its library first";
}

}  // namespace quench::importer
