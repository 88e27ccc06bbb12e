#include "onnx/model.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/parallel.h"

namespace quench::onnx {
namespace {

using TensorVisitor = std::function<void(Tensor&)>;

void for_each_tensor(Graph& graph, const TensorVisitor& visit);

void for_each_tensor(std::vector<Attribute>& attributes, const TensorVisitor& visit) {
  for (Attribute& attribute : attributes) {
    for (Tensor& tensor : attribute.tensors) visit(tensor);
    for (Graph& graph : attribute.graphs) for_each_tensor(graph, visit);
  }
}

void for_each_tensor(Graph& graph, const TensorVisitor& visit) {
  for (Initializer& initializer : graph.initializers) visit(initializer.tensor);
  for (Node& node : graph.nodes) for_each_tensor(node.attributes, visit);
}

void for_each_name(Graph& graph, const std::function<void(std::string&)>& visit) {
  for (ValueInfo& input : graph.inputs) visit(input.name);
  for (ValueInfo& input : graph.optional_inputs) visit(input.name);
  for (ValueInfo& output : graph.outputs) visit(output.name);
  for (Initializer& initializer : graph.initializers) visit(initializer.name);
  for (Node& node : graph.nodes) {
    for (std::string& input : node.inputs) visit(input);
    for (std::string& output : node.outputs) visit(output);
    for (Attribute& attribute : node.attributes) {
      for (Graph& subgraph : attribute.graphs) for_each_name(subgraph, visit);
    }
  }
}

/// The types of ONNX that DType leaves out.
const std::map<int, std::string_view>& other_types() {
  static const std::map<int, std::string_view> names = {
      {0, "undefined"}, {8, "string"}, {14, "complex64"}, {15, "complex128"},
      {25, "u2"},       {26, "i2"},    {27, "f6e2m3"},    {28, "f6e3m2"}};
  return names;
}

}  // namespace

bool is_known(DType dtype) {
  return dtype <= DType::f8e8m0 && !other_types().contains(static_cast<int>(dtype));
}

std::string type_name(DType dtype) {
  if (is_known(dtype)) return std::string(dtype_name(dtype));
  const int number = static_cast<int>(dtype);
  const auto found = other_types().find(number);
  return found != other_types().end() ? std::string(found->second) : fmt::format("type {}", number);
}

void for_each_tensor(Model& model, const TensorVisitor& visit) {
  for_each_tensor(model.graph, visit);
  for (Function& function : model.functions) {
    for_each_tensor(function.defaults, visit);
    for_each_tensor(function.body, visit);
  }
}

void own_weights(Model& model) {
  std::vector<Bytes*> weights;
  for_each_tensor(model, [&](Tensor& tensor) { weights.push_back(&tensor.bytes); });
  parallel_for(std::ssize(weights), [&](int64_t i, int /*worker*/) {
    *weights[i] = Bytes::copy_of(weights[i]->text());
  });
}

void rename_tensors(Graph& graph, std::map<std::string, std::string> names) {
  std::set<std::string> wanted;
  for (const auto& [old_name, new_name] : names) wanted.insert(new_name);
  std::set<std::string> taken = wanted;
  for_each_name(graph, [&](const std::string& name) { taken.insert(name); });
  for (const std::string& name : wanted) {
    if (names.contains(name)) continue;
    std::string spare = name;
    while (!taken.insert(spare).second) spare += '\'';
    names[name] = spare;
  }
  for_each_name(graph, [&](std::string& name) {
    if (const auto found = names.find(name); found != names.end()) name = found->second;
  });
}

bool require_input(Graph& graph, std::string_view name) {
  const auto declared = std::ranges::find(graph.optional_inputs, name, &ValueInfo::name);
  const auto fallback = std::ranges::find(graph.initializers, name, &Initializer::name);
  if (declared == graph.optional_inputs.end() || fallback == graph.initializers.end()) return false;
  ValueInfo& input = graph.inputs.emplace_back(*declared);
  input.dtype = fallback->tensor.dtype;
  if (!input.shape) input.shape.emplace(fallback->tensor.dims.size());
  graph.optional_inputs.erase(declared);
  graph.initializers.erase(fallback);
  return true;
}

}  // namespace quench::onnx
