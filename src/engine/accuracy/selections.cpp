#include "engine/accuracy/selections.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "engine/accuracy/samples.h"
#include "engine/accuracy/selection_error.h"

namespace quench {
namespace {

bool is_top_k(const onnx::Node& node) { return node.op_type == "TopK"; }
bool is_suppression(const onnx::Node& node) { return node.op_type == "NonMaxSuppression"; }

/// Among the node's outputs.
size_t place_of_indices(const onnx::Node& node) { return is_top_k(node) ? 1 : 0; }

bool is_selection(const onnx::Node& node) {
  const bool selects = is_top_k(node) || is_suppression(node) || node.op_type == "ArgMax" ||
                       node.op_type == "ArgMin";
  const size_t place = place_of_indices(node);
  return selects && node.domain.empty() && place < node.outputs.size() &&
         !node.outputs[place].empty();
}

const std::string& indices_of(const onnx::Node& node) {
  return node.outputs[place_of_indices(node)];
}

/// Those that decide the choice. An empty name is one that was left out.
std::span<const std::string> operands_of(const onnx::Node& node) {
  return std::span(node.inputs).first(is_suppression(node) ? node.inputs.size() : 1);
}

int64_t integer_attribute(const onnx::Node& node, std::string_view name, int64_t otherwise) {
  const auto found = std::ranges::find(node.attributes, name, &onnx::Attribute::name);
  return found == node.attributes.end() || found->integers.empty() ? otherwise : found->integers[0];
}

int64_t axis_of(const onnx::Node& node) {
  return integer_attribute(node, "axis", is_top_k(node) ? -1 : 0);
}

/// No exporter's names have a NUL.
std::string private_name(std::string_view what, size_t number) {
  return fmt::format("{}{} {}", '\0', what, number);
}

void add_node(onnx::Graph& graph, const char* op_type, std::vector<std::string> inputs,
              const std::string& output, const char* attribute = nullptr, int64_t value = 0) {
  onnx::Node node = {.op_type = op_type, .inputs = std::move(inputs), .outputs = {output}};
  if (attribute != nullptr) {
    node.attributes.push_back(
        {.name = attribute, .type = onnx::Attribute::Type::integer, .integers = {value}});
  }
  graph.nodes.push_back(std::move(node));
}

/// Under a name of its own, as the tensor may be an output already.
void add_output(onnx::Graph& graph, const std::string& tensor) {
  const std::string name = private_name("output", graph.outputs.size());
  add_node(graph, "Identity", {tensor}, name);
  graph.outputs.push_back({name});
}

void follow(onnx::Graph& graph, const onnx::Node& selection, size_t number) {
  // The node stays, but only to give the shape.
  onnx::Node& own = *std::ranges::find(graph.nodes, selection.outputs, &onnx::Node::outputs);
  const std::string own_indices = private_name("own indices", number);
  own.outputs[0] = private_name("own values", number);
  own.outputs[place_of_indices(selection)] = own_indices;

  const std::string given = private_name("indices", number);
  std::vector<onnx::Dimension> axes(1);
  if (is_suppression(selection)) {
    axes.push_back({3});
    add_node(graph, "Identity", {given}, indices_of(selection));
  } else {
    const std::string shape = private_name("shape", number);
    add_node(graph, "Shape", {own_indices}, shape);
    add_node(graph, "Reshape", {given, shape}, indices_of(selection), "allowzero", 1);
  }
  graph.inputs.push_back({given, onnx::ValueInfo::Kind::tensor, DType::i64, axes});
  if (is_top_k(selection) && !selection.outputs[0].empty()) {
    add_node(graph, "GatherElements", {selection.inputs[0], indices_of(selection)},
             selection.outputs[0], "axis", axis_of(selection));
  }
}

double error_of(const onnx::Node& node, const Tensor& indices,
                const std::vector<std::optional<Tensor>>& operands) {
  if (!is_suppression(node)) {
    const bool largest = node.op_type != "ArgMin" && integer_attribute(node, "largest", 1) != 0;
    return top_k_error(operands[0].value(), axis_of(node), largest, indices);
  }
  const auto setting = [&](size_t position, double otherwise) {
    if (position >= operands.size()) return otherwise;
    const std::optional<Tensor>& given = operands[position];
    return given ? to_double(given->get(0)) : otherwise;
  };
  return suppression_error({.boxes = operands[0].value(),
                            .scores = operands[1].value(),
                            .centred = integer_attribute(node, "center_point_box", 0) != 0,
                            .most_per_class = setting(2, 0),
                            .iou_threshold = setting(3, 0),
                            .score_threshold = setting(4, -INFINITY)},
                           indices);
}

}  // namespace

Selections::Selections(std::span<const onnx::Node* const> nodes) {
  for (const onnx::Node* node : nodes) {
    if (is_selection(*node)) nodes_.push_back(*node);
  }
}

onnx::Model Selections::observed(onnx::Model model) const {
  for (const onnx::Node& node : nodes_) add_output(model.graph, indices_of(node));
  return model;
}

onnx::Model Selections::following(onnx::Model model) const {
  for (size_t i = 0; i < nodes_.size(); ++i) {
    follow(model.graph, nodes_[i], i);
    for (const std::string& operand : operands_of(nodes_[i])) {
      if (!operand.empty()) add_output(model.graph, operand);
    }
  }
  return model;
}

Feeds Selections::feeds_of(std::span<const Array> indices) const {
  Feeds feeds;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    Array& given = feeds[private_name("indices", i)] = indices[i];
    if (!is_suppression(nodes_[i])) given.shape = {element_count(given.shape)};
  }
  return feeds;
}

double Selections::error(std::span<const Array> indices, std::span<const Array> operands) const {
  double worst = 0;
  size_t next = 0;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    std::vector<std::optional<Tensor>> own;
    for (const std::string& name : operands_of(nodes_[i])) {
      own.push_back(name.empty() ? std::nullopt : std::optional(to_tensor(operands[next++])));
    }
    worst = std::max(worst, error_of(nodes_[i], to_tensor(indices[i]), own));
  }
  return worst;
}

}  // namespace quench
