#include "tensorrt/weight_names.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <tuple>

#include "base/error.h"
#include "engine/front_ends.h"
#include "tensorrt/config.h"
#include "tensorrt/layers/kinds.h"
#include "tensorrt/network.h"

namespace quench::tensorrt {
namespace {

constexpr const char* refit_table_key = "tensorrt.refit";

/// A name, a layer, a role and an initializer.
using StoredWeight = std::tuple<std::string, std::string, WeightsRole, std::string>;

struct RoleOfSetting {
  WeightsRole role;
  std::string_view in_name;
  std::string_view in_model;  ///< As LayerWriter::weights is told.
  Weights LayerSettings::*setting;
};

constexpr std::array roles_of_settings = {
    RoleOfSetting{WeightsRole::kernel, "KERNEL", "kernel", &LayerSettings::kernel},
    RoleOfSetting{WeightsRole::bias, "BIAS", "bias", &LayerSettings::bias},
    RoleOfSetting{WeightsRole::shift, "SHIFT", "shift", &LayerSettings::bias},
    RoleOfSetting{WeightsRole::scale, "SCALE", "scale", &LayerSettings::kernel},
    RoleOfSetting{WeightsRole::constant, "CONSTANT", "constant", &LayerSettings::kernel}};

/// A convolution's weights belong to it. Any others are a constant layer.
void add_parsed_weights(const Network& network, std::vector<StoredWeight>& found) {
  const onnx::Graph& graph = source_of(*network.parsed()).graph;
  std::map<std::string, std::vector<std::pair<std::string, WeightsRole>>> uses;
  for (size_t id = 0; id < graph.nodes.size(); ++id) {
    const onnx::Node& node = graph.nodes[id];
    if (node.op_type != "Conv" && node.op_type != "ConvTranspose") continue;
    for (size_t input = 1; input < node.inputs.size(); ++input) {
      uses[node.inputs[input]].emplace_back(network.layers()[id].name,
                                            input == 1 ? WeightsRole::kernel : WeightsRole::bias);
    }
  }
  for (const auto& [name, tensor] : graph.initializers) {
    if (!uses.contains(name)) found.emplace_back(name, name, WeightsRole::constant, name);
    for (const auto& [layer, role] : uses[name]) found.emplace_back(name, layer, role, name);
  }
}

std::vector<StoredWeight> weights_in(const Network& network, const Model& model) {
  std::set<std::string> initializers;
  for (const auto& [name, tensor] : source_of(model).graph.initializers) initializers.insert(name);
  std::vector<StoredWeight> found;
  if (network.parsed()) add_parsed_weights(network, found);
  for (const Layer& layer : network.layers()) {
    const std::optional<TensorId> output = layer.first_output();
    if (layer.is_parsed() || !output) continue;
    const std::string& key = network.tensors()[*output].key;
    for (const auto& [role, in_name, in_model, setting] : roles_of_settings) {
      // A constant layer's weights are its output.
      std::string initializer = inner_name(key, in_model);
      if (role == WeightsRole::constant && layer.type == LayerType::constant) {
        initializer = initializers.contains(key) ? key : network.name_in_model(*output);
      }
      if (!initializers.contains(initializer)) continue;
      const Weights& given = (*layer.settings).*setting;
      const auto& names = network.weight_labels.names;
      const auto label = names.find({given.values, given.count});
      found.emplace_back(
          label != names.end() ? label->second : fmt::format("{} {}", layer.name, in_name),
          layer.name, role, initializer);
    }
  }
  return found;
}

bool has_name(const WeightLabels& labels, const std::string& name) {
  return std::ranges::any_of(labels.names, [&](const auto& entry) { return entry.second == name; });
}

}  // namespace

void set_weights_name(Network& network, const void* values, int64_t count,
                      const std::string& name) {
  if (values == nullptr || count <= 0) fail("empty weights cannot be named \"{}\"", name);
  auto& names = network.weight_labels.names;
  const auto own = names.find({values, count});
  if ((own == names.end() || own->second != name) && has_name(network.weight_labels, name)) {
    fail("other weights are named \"{}\" already. Choose another name", name);
  }
  names[{values, count}] = name;
}

void mark_refittable(Network& network, const std::string& name, bool is_refittable) {
  const bool is_parsed =
      network.parsed() && std::ranges::count(source_of(*network.parsed()).graph.initializers, name,
                                             &onnx::Initializer::name) > 0;
  if (!is_parsed && !has_name(network.weight_labels, name)) {
    fail("the network has no weights named \"{}\". Name them with set_weights_name", name);
  }
  if (is_refittable) {
    network.weight_labels.marked.insert(name);
  } else {
    network.weight_labels.marked.erase(name);
  }
}

void write_refit_table(const Network& network, const BuilderConfig& config, Model& model) {
  std::vector<StoredWeight> weights = weights_in(network, model);
  const bool is_individual = config.has(BuilderFlag::refit_individual);
  std::erase_if(weights, [&](const StoredWeight& weight) {
    return is_individual && !network.weight_labels.marked.contains(std::get<0>(weight));
  });
  const bool strips = config.has(BuilderFlag::strip_plan);
  const nlohmann::json table = {
      {"refittable", strips || is_individual || config.has(BuilderFlag::refit) ||
                         config.has(BuilderFlag::refit_identical)},
      {"strip", strips},
      {"weights", weights}};
  model.set_metadata(refit_table_key,
                     table.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace));
}

RefitTable read_refit_table(const Engine& engine) try {
  RefitTable table;
  std::vector<StoredWeight> stored;
  const Model model = engine.model();
  if (const auto text = model.metadata().find(refit_table_key); text != model.metadata().end()) {
    const nlohmann::json json = nlohmann::json::parse(text->second);
    table = {json.at("refittable").get<bool>(), json.at("strip").get<bool>()};
    json.at("weights").get_to(stored);
  } else {
    for (const WeightInfo& weight : engine.weights()) {
      stored.emplace_back(weight.name, weight.name, WeightsRole::constant, weight.name);
    }
  }
  std::map<std::string_view, const WeightInfo*> initializers;
  for (const WeightInfo& weight : engine.weights()) initializers[weight.name] = &weight;
  for (const auto& [name, layer, role, initializer] : stored) {
    const auto found = initializers.find(initializer);
    if (found == initializers.end() || !can_be_bound(found->second->dtype)) continue;
    table.weights.push_back({name, layer, std::min(role, WeightsRole::any), *found->second});
  }
  return table;
} catch (const nlohmann::json::exception& error) {
  fail("the model's metadata \"{}\" is damaged: {}", refit_table_key, error.what());
}

}  // namespace quench::tensorrt
