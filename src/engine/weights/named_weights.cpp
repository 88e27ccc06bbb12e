#include "engine/weights/named_weights.h"

#include <algorithm>

#include "base/error.h"
#include "engine/settings/names.h"
#include "engine/weights/compact.h"
#include "import/operators.h"
#include "ir/builder.h"

namespace quench {
namespace {

std::map<std::string, size_t> positions_of_weights(const onnx::Graph& graph) {
  std::map<std::string, size_t> positions;
  for (size_t i = 0; i < graph.initializers.size(); ++i) positions[graph.initializers[i].name] = i;
  std::erase_if(positions, [&](const auto& entry) {
    return !onnx::is_known(graph.initializers[entry.second].tensor.dtype);
  });
  return positions;
}

/// A few integers are sizes or indices, and equal ones must be one node.
bool is_data(const Tensor& tensor) {
  constexpr size_t few_bytes = 4096;
  return is_float(tensor.dtype) || (is_integer(tensor.dtype) && tensor.bytes.size() > few_bytes);
}

void forget_names(onnx::Graph& graph) {
  graph.name.clear();
  for (onnx::Node& node : graph.nodes) {
    node.name.clear();
    for (onnx::Attribute& attribute : node.attributes) {
      std::ranges::for_each(attribute.graphs, forget_names);
    }
  }
}

/// What a model computes, apart from its ports and the elements of its tensors.
struct Outline {
  Bytes text;
  std::vector<Bytes> inner_tensors;

  explicit Outline(const onnx::Model& model) {
    onnx::Model bare = {.opsets = model.opsets,
                        .graph = {.nodes = model.graph.nodes},
                        .functions = model.functions};
    forget_names(bare.graph);
    onnx::for_each_tensor(
        bare, [&](Tensor& tensor) { inner_tensors.push_back(std::exchange(tensor.bytes, {})); });
    text = onnx::write_model(bare);
  }
};

std::string first_difference(const onnx::Graph& own, const onnx::Graph& other) {
  const auto [mine, theirs] =
      std::ranges::mismatch(own.nodes, other.nodes, [](const auto& a, const auto& b) {
        return a.op_type == b.op_type && a.inputs == b.inputs && a.outputs == b.outputs;
      });
  if (mine != own.nodes.end() && theirs != other.nodes.end()) {
    return fmt::format("its {} \"{}\" differs from the engine's {} \"{}\"", theirs->op_type,
                       importer::first_output(*theirs), mine->op_type,
                       importer::first_output(*mine));
  }
  if (own.nodes.size() == other.nodes.size()) return "its attributes, functions or opsets differ";
  return fmt::format("it has {} nodes, and the engine's has {}", other.nodes.size(),
                     own.nodes.size());
}

}  // namespace

void trace_weights_on_import(const onnx::Model& model, const Settings& settings,
                             ir::Recipes& recipes, ImportOptions& options) {
  options.weight = [&recipes, positions = positions_of_weights(model.graph),
                    compaction = Compaction(model, settings)](Graph& graph, const std::string& name,
                                                              const Tensor& tensor) {
    const auto position = static_cast<int>(positions.at(name));
    if (!is_data(tensor)) {
      recipes.pinned.insert(position);
      return ir::constant(graph, tensor);
    }
    const Value weight =
        ir::derived_constant(graph, tensor, recipes.weight(position, tensor.dtype, tensor.dims));
    if (!compaction.rounds(name, weight)) return weight;
    return ir::cast(ir::cast(weight, compaction.half), DType::f32);
  };
}

NamedWeights::NamedWeights(const onnx::Graph& graph) {
  const std::map<std::string, size_t> positions = positions_of_weights(graph);
  for (const auto& [name, tensor] : graph.initializers) {
    const size_t position = names_.size();
    names_.push_back(name);
    if (!positions.contains(name) || positions.at(name) != position) continue;
    places_[name] = {position, list_.size()};
    list_.push_back({name, tensor.dtype, tensor.dims});
  }
}

std::pair<size_t, const WeightInfo&> NamedWeights::find(const std::string& name) const {
  const auto place = places_.find(name);
  if (place == places_.end()) {
    fail("the model has no weight \"{}\". The engine's `weights` lists the {} that it has", name,
         list_.size());
  }
  return {place->second.position, list_[place->second.in_list]};
}

WeightContents NamedWeights::check(const NamedArrays& arrays) const {
  WeightContents contents;
  for (const auto& [name, array] : arrays) {
    const auto [position, weight] = find(name);
    if (array.dtype != weight.dtype) {
      fail("weight \"{}\" is given as {}, but the model has it as {}. Convert it", name,
           to_string(array.dtype), to_string(weight.dtype));
    }
    if (array.shape != weight.shape) {
      fail("weight \"{}\" is given with the shape {}, but the model has it as {}", name,
           shape_text(array.shape), shape_text(weight.shape));
    }
    const size_t bytes = byte_size(weight.dtype, element_count(weight.shape));
    if (array.data == nullptr && bytes > 0) fail("the pointer for weight \"{}\" is null", name);
    contents[position] = Bytes(nullptr, array.data, bytes);
  }
  return contents;
}

NamedArrays weights_of(const onnx::Model& model) {
  NamedArrays arrays;
  for (const auto& [name, position] : positions_of_weights(model.graph)) {
    const Tensor& tensor = model.graph.initializers[position].tensor;
    arrays[name] = {tensor.dtype, tensor.dims, tensor.bytes.data()};
  }
  return arrays;
}

std::optional<onnx::Model> with_inner_tensors_of(const onnx::Model& own, const onnx::Model& other) {
  const Outline mine(own);
  const Outline theirs(other);
  if (mine.text.text() != theirs.text.text()) {
    fail("this model's graph is not the engine's: {}. Build it, or refit the weights by name",
         first_difference(own.graph, other.graph));
  }
  if (std::ranges::equal(mine.inner_tensors, theirs.inner_tensors, {}, &Bytes::text,
                         &Bytes::text)) {
    return std::nullopt;
  }
  onnx::Model model = own;
  std::vector<onnx::Initializer> weights = std::exchange(model.graph.initializers, {});
  auto next = theirs.inner_tensors.begin();
  onnx::for_each_tensor(model, [&](Tensor& tensor) { tensor.bytes = *next++; });
  onnx::own_weights(model);
  model.graph.initializers = std::move(weights);
  return model;
}

}  // namespace quench
