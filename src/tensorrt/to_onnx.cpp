#include "tensorrt/to_onnx.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "base/error.h"
#include "base/limits.h"
#include "engine/front_ends.h"
#include "onnx/custom_operators.h"
#include "tensorrt/layers/kinds.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

constexpr const char* functions_domain = "quench.layers";

/// A construct, or with none the main graph.
using Place = std::optional<ConstructId>;

bool is_entrance(const Layer& layer) {
  using enum LayerType;
  return layer.construct &&
         (layer.type == recurrence || layer.type == iterator || layer.type == conditional_input);
}

/// The layers that depend on the construct's entrances, short of its exits. With any part of
/// another construct, that is all of it.
std::set<LayerId> body_of(const Network& network, ConstructId id) {
  std::set<LayerId> body;
  std::vector<LayerId> pending = network.constructs()[id].boundary;
  while (!pending.empty()) {
    const LayerId next = pending.back();
    pending.pop_back();
    const Layer& layer = network.layers()[next];
    if ((layer.construct == id && !is_entrance(layer)) || !body.insert(next).second) continue;
    if (layer.construct && layer.construct != id) {
      const std::vector<LayerId>& boundary = network.constructs()[*layer.construct].boundary;
      pending.insert(pending.end(), boundary.begin(), boundary.end());
    }
    for (const std::optional<TensorId>& output : layer.outputs) {
      if (!output) continue;
      const std::vector<LayerId>& readers = network.tensors()[*output].readers;
      pending.insert(pending.end(), readers.begin(), readers.end());
    }
  }
  return body;
}

onnx::Attribute subgraph_attribute(std::string name, onnx::Graph graph) {
  graph.name = name;
  return {.name = std::move(name), .type = onnx::Attribute::Type::graph, .graphs = {graph}};
}

/// Softmax and Resize meant other things in early operator sets, and a function has its own.
void shield_from_old_opset(onnx::Graph& graph, size_t first,
                           std::vector<onnx::Function>& functions) {
  for (onnx::Node& node : std::span(graph.nodes).subspan(first)) {
    for (onnx::Attribute& attribute : node.attributes) {
      for (onnx::Graph& inner : attribute.graphs) shield_from_old_opset(inner, 0, functions);
    }
    if (node.op_type != "Softmax" && node.op_type != "Resize") continue;
    onnx::Function function = {.name = fmt::format("{}{}", node.op_type, functions.size()),
                               .domain = functions_domain,
                               .opsets = {{"", layers_opset}},
                               .body = {.outputs = {{node.outputs[0]}}, .nodes = {node}}};
    std::erase(node.inputs, "");
    for (const std::string& input : node.inputs) function.body.inputs.push_back({input});
    node = {node.name, function.name, function.domain, "", node.inputs, node.outputs};
    functions.push_back(std::move(function));
  }
}

/// Puts each added layer's nodes in the graph of the innermost construct whose body it is in.
class Assembly {
 public:
  Assembly(const Network& network, Deduction& deduction)
      : network_(network), deduction_(deduction), places_(network.layers().size()) {
    std::vector<ConstructId> outermost_first;
    for (ConstructId id = 0; id < network.constructs().size(); ++id) {
      bodies_.push_back(body_of(network, id));
      outermost_first.push_back(id);
    }
    std::ranges::sort(outermost_first, std::greater(),
                      [&](ConstructId id) { return bodies_[id].size(); });
    for (const ConstructId id : outermost_first) {
      for (const LayerId layer : bodies_[id]) places_[layer] = id;
    }
  }

  /// Of that place, those that the tensors need.
  std::vector<onnx::Node> nodes_for(const std::vector<TensorId>& wanted, Place place) {
    if (++depth_ > limits::subgraph_depth) {
      fail("loops and conditionals nest more than {} deep", limits::subgraph_depth);
    }
    std::vector<onnx::Node> nodes;
    std::set<ConstructId> written;
    for (const LayerId id : needed_layers(wanted, place)) {
      const Layer& layer = network_.layers()[id];
      if (layer.is_parsed() || places_[id] != place) continue;
      if (layer.construct && layer.construct != place && written.insert(*layer.construct).second) {
        const bool is_loop = network_.constructs()[*layer.construct].is_loop;
        append(nodes, is_loop ? loop_nodes(*layer.construct) : if_nodes(*layer.construct));
      }
      append(nodes, lowered(id));
    }
    --depth_;
    return nodes;
  }

  /// Those that the outputs need, and the assertions.
  std::vector<onnx::Node> main_nodes() {
    std::vector<TensorId> wanted = network_.outputs();
    std::vector<onnx::Node> assertions;
    for (LayerId id = 0; id < network_.layers().size(); ++id) {
      const Layer& layer = network_.layers()[id];
      if (layer.type != LayerType::assertion) continue;
      if (places_[id]) fail("layer \"{}\" must be outside loops and conditionals", layer.name);
      wanted.push_back(*layer.input(0));
      assertions.push_back({.name = layer.name,
                            .op_type = onnx::assertion_operator,
                            .inputs = {key(wanted.back())},
                            .outputs = {inner_name(fmt::format("(Assertion* {})", id), "holds")},
                            .attributes = {attribute("message", layer.settings->message)}});
    }
    std::vector<onnx::Node> nodes = nodes_for(wanted, {});
    append(nodes, assertions);
    return nodes;
  }

  /// Of all those nodes, whatever their place.
  std::vector<onnx::Initializer> initializers;

 private:
  static void append(std::vector<onnx::Node>& nodes, const std::vector<onnx::Node>& more) {
    nodes.insert(nodes.end(), more.begin(), more.end());
  }

  const std::string& key(TensorId id) const { return network_.tensors()[id].key; }

  std::set<LayerId> needed_layers(std::vector<TensorId> pending, Place place) const {
    std::set<LayerId> needed;
    const auto need = [&](LayerId id) {
      if ((place && !bodies_[*place].contains(id)) || !needed.insert(id).second) return false;
      const Layer& layer = network_.layers()[id];
      if (place && layer.construct == place) return false;
      for (const TensorId source : layer.sources()) pending.push_back(source);
      return true;
    };
    while (!pending.empty()) {
      const std::optional<LayerId> producer = network_.tensors()[pending.back()].producer;
      pending.pop_back();
      if (!producer || !need(*producer)) continue;
      const std::optional<ConstructId> construct = network_.layers()[*producer].construct;
      if (!construct) continue;
      for (const LayerId id : network_.constructs()[*construct].boundary) need(id);
    }
    return needed;
  }

  /// A layer may be in both branches, but its weights are given once.
  const std::vector<onnx::Node>& lowered(LayerId id) {
    const auto [entry, is_new] = lowered_.try_emplace(id);
    if (is_new) {
      onnx::Graph piece = lower_layer(network_, deduction_, id, Purpose::build);
      std::ranges::move(piece.initializers, std::back_inserter(initializers));
      entry->second = std::move(piece.nodes);
    }
    return entry->second;
  }

  std::vector<const Layer*> boundary_of(ConstructId id, LayerType type) const {
    std::vector<const Layer*> layers;
    for (const LayerId each : network_.constructs()[id].boundary) {
      if (network_.layers()[each].type == type) layers.push_back(&network_.layers()[each]);
    }
    return layers;
  }

  /// A subgraph's outputs are its own tensors.
  static void add_output(onnx::Graph& graph, const std::string& tensor, const std::string& stem) {
    const std::string name = inner_name(stem, fmt::format("result {}", graph.outputs.size()));
    graph.nodes.push_back({.op_type = "Identity", .inputs = {tensor}, .outputs = {name}});
    graph.outputs.push_back({name});
  }

  std::vector<onnx::Node> if_nodes(ConstructId id) {
    const std::string& name = network_.constructs()[id].name;
    const std::vector<const Layer*> conditions = boundary_of(id, LayerType::condition);
    if (conditions.size() != 1) fail("conditional \"{}\" needs one set_condition", name);
    const std::vector<const Layer*> exits = boundary_of(id, LayerType::conditional_output);
    onnx::Node node = {.name = name, .op_type = "If", .inputs = {key(*conditions[0]->input(0))}};
    for (const Layer* exit : exits) node.outputs.push_back(key(*exit->first_output()));
    for (const size_t side : {0, 1}) {
      std::vector<TensorId> results;
      for (const Layer* exit : exits) results.push_back(*exit->input(side));
      onnx::Graph branch = {.nodes = nodes_for(results, id)};
      for (const TensorId result : results) add_output(branch, key(result), construct_stem(id));
      node.attributes.push_back(
          subgraph_attribute(side == 0 ? "then_branch" : "else_branch", std::move(branch)));
    }
    return {node};
  }

  /// TensorRT tests a loop's condition before each trip, whereas ONNX is given it by the trip
  /// before. So it is computed twice, from input 0 or 1 of the recurrences. Gives its name.
  std::string add_condition(std::vector<onnx::Node>& nodes, ConstructId id, TensorId condition,
                            size_t input, const std::string& trip) {
    onnx::Graph copy = {.outputs = {{key(condition)}}, .nodes = nodes_for({condition}, id)};
    std::map<std::string, std::string> names;
    const auto renamed = [&](const std::string& name) -> const std::string& {
      return names[name] = inner_name(name, input == 0 ? "first" : "next");
    };
    const auto bind = [&](const std::string& name, const std::string& value) {
      nodes.push_back({.op_type = "Identity", .inputs = {value}, .outputs = {renamed(name)}});
    };
    bind(trip_name(id), trip);
    for (const Layer* each : boundary_of(id, LayerType::recurrence)) {
      bind(key(*each->first_output()), key(*each->input(input)));
    }
    for (const onnx::Node& node : copy.nodes) std::ranges::for_each(node.outputs, renamed);
    onnx::rename_tensors(copy, names);
    append(nodes, copy.nodes);
    return copy.outputs[0].name;
  }

  std::vector<onnx::Node> loop_nodes(ConstructId id) {
    const std::string& name = network_.constructs()[id].name;
    const std::string stem = construct_stem(id);
    const std::optional<TensorId> count = trip_limit_of(network_, id, TripLimit::count);
    const std::optional<TensorId> condition = trip_limit_of(network_, id, TripLimit::condition);
    if (!count && !condition) fail("loop \"{}\" would never end. Call add_trip_limit", name);

    onnx::Node loop = {.name = name, .op_type = "Loop", .inputs = {count ? key(*count) : "", ""}};
    std::string goes_on = inner_name(stem, "goes on");
    onnx::Graph body = {.inputs = {{trip_name(id)}, {goes_on}}};
    std::vector<TensorId> results;
    for (const Layer* each : boundary_of(id, LayerType::recurrence)) {
      if (!each->input(1))
        fail("layer \"{}\" has no next value. Call set_input(1, ...)", each->name);
      const std::string& state = key(*each->first_output());
      loop.inputs.push_back(key(*each->input(0)));
      loop.outputs.push_back(after_loop(state));
      body.inputs.push_back({state});
      results.push_back(*each->input(1));
    }
    for (const Layer* each : boundary_of(id, LayerType::loop_output)) {
      if (gives_last_value(*each)) continue;
      loop.outputs.push_back(after_loop(key(*each->first_output())));
      results.push_back(*each->input(0));
    }
    body.nodes = nodes_for(results, id);

    std::vector<onnx::Node> nodes;
    if (condition) {
      const std::string zero = inner_name(stem, "zero");
      const std::string one = inner_name(stem, "one");
      const std::string next = inner_name(stem, "next trip");
      nodes.push_back({"", "Constant", "", "", {}, {zero}, {attribute("value_int", 0)}});
      nodes.push_back({"", "Constant", "", "", {}, {one}, {attribute("value_int", 1)}});
      body.nodes.push_back({.op_type = "Add", .inputs = {trip_name(id), one}, .outputs = {next}});
      loop.inputs[1] = add_condition(nodes, id, *condition, 0, zero);
      goes_on = add_condition(body.nodes, id, *condition, 1, next);
    }
    add_output(body, goes_on, stem);
    for (const TensorId result : results) add_output(body, key(result), stem);
    loop.attributes = {subgraph_attribute("body", std::move(body))};
    nodes.push_back(std::move(loop));
    return nodes;
  }

  const Network& network_;
  Deduction& deduction_;
  std::vector<std::set<LayerId>> bodies_;  ///< By construct.
  std::vector<Place> places_;              ///< By layer.
  std::map<LayerId, std::vector<onnx::Node>> lowered_;
  int depth_ = 0;
};

std::vector<onnx::ValueInfo> declared_inputs(const Network& network, const onnx::Graph& parsed) {
  std::map<std::string_view, const onnx::ValueInfo*> originals;
  for (const onnx::ValueInfo& input : parsed.inputs) originals[input.name] = &input;
  std::vector<onnx::ValueInfo> inputs;
  for (const TensorId id : network.inputs()) {
    const NetworkTensor& tensor = network.tensors()[id];
    onnx::ValueInfo& input =
        inputs.emplace_back(originals.contains(tensor.key)
                                ? *originals.at(tensor.key)
                                : onnx::ValueInfo{tensor.key, onnx::ValueInfo::Kind::tensor});
    const std::optional<TensorType> type = network.declared_type(id);
    if (type) input.dtype = type->dtype;
    if (!type || !type->shape) continue;
    input.shape.emplace();
    for (const int64_t size : *type->shape) {
      const auto label = tensor.axis_names.find(std::ssize(*input.shape));
      const bool is_named = label != tensor.axis_names.end() && !network.has_implicit_batch();
      input.shape->push_back({size, is_named ? label->second : ""});
    }
  }
  return inputs;
}

/// Weights that several layers borrow are copied once.
void copy_weights(std::vector<onnx::Initializer>& initializers) {
  std::map<std::pair<const std::byte*, size_t>, std::pair<Bytes, Bytes>> copies;
  for (auto& [name, tensor] : initializers) {
    const auto [entry, is_new] = copies.try_emplace({tensor.bytes.data(), tensor.bytes.size()});
    // The original is kept, lest a copy take its address.
    if (is_new) entry->second = {tensor.bytes, Bytes::copy_of(tensor.bytes.text())};
    tensor.bytes = entry->second.second;
  }
}

}  // namespace

std::string unnamed_node_name(const std::string& first_output) { return "node_of_" + first_output; }

onnx::Node edited_node(const Network& network, LayerId id) {
  const Layer& layer = network.layers()[id];
  onnx::Node node = source_of(*network.parsed()).graph.nodes[id];
  const std::optional<TensorId> first = layer.first_output();
  const std::string& subject = first ? network.tensors()[*first].key : node.op_type;
  if (!node.name.empty() || layer.name != unnamed_node_name(subject)) node.name = layer.name;
  for (size_t i = 0; i < layer.inputs.size(); ++i) {
    if (layer.inputs[i]) node.inputs[i] = network.tensors()[*layer.inputs[i]].key;
  }
  return node;
}

onnx::Model to_onnx(const Network& network, Deduction& deduction, WeightsUse use) {
  onnx::Model model = {.ir_version = 11, .producer = "quench", .opsets = {{"", layers_opset}}};
  if (network.parsed()) model = source_of(*network.parsed());
  onnx::Graph& graph = model.graph;
  const size_t parsed_count = graph.nodes.size();
  for (LayerId id = 0; id < parsed_count; ++id) graph.nodes[id] = edited_node(network, id);
  graph.inputs = declared_inputs(network, graph);

  std::vector<onnx::ValueInfo> outputs;
  for (const TensorId id : network.outputs()) {
    const std::string& key = network.tensors()[id].key;
    const auto declared = std::ranges::find(graph.outputs, key, &onnx::ValueInfo::name);
    outputs.push_back(declared != graph.outputs.end() ? *declared : onnx::ValueInfo{key});
  }
  graph.outputs = std::move(outputs);

  Assembly assembly(network, deduction);
  std::ranges::move(assembly.main_nodes(), std::back_inserter(graph.nodes));
  if (use == WeightsUse::copy) copy_weights(assembly.initializers);
  std::ranges::move(assembly.initializers, std::back_inserter(graph.initializers));

  if (graph.nodes.size() > parsed_count &&
      model.opsets.emplace("", layers_opset).first->second < 13) {
    model.opsets.emplace(functions_domain, 1);
    shield_from_old_opset(graph, parsed_count, model.functions);
  }
  return model;
}

}  // namespace quench::tensorrt
