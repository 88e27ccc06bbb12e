#include "tensorrt/refitter.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "engine/front_ends.h"

namespace quench::tensorrt {
namespace {

std::vector<const NamedWeight*> once_for_each_name(std::vector<const NamedWeight*> uses) {
  std::set<std::string_view> seen;
  std::erase_if(uses, [&](const NamedWeight* use) { return !seen.insert(use->name).second; });
  return uses;
}

std::set<std::string> missing_initializers(const CudaEngine& engine) {
  const std::vector<std::string> names = engine.compiled().missing_weights();
  return {names.begin(), names.end()};
}

void add_tensors(const onnx::Graph& graph, std::vector<const Tensor*>& tensors);

/// Those of its attributes, and all in its subgraphs.
void add_tensors(const onnx::Node& node, std::vector<const Tensor*>& tensors) {
  for (const onnx::Attribute& attribute : node.attributes) {
    for (const Tensor& tensor : attribute.tensors) tensors.push_back(&tensor);
    for (const onnx::Graph& subgraph : attribute.graphs) add_tensors(subgraph, tensors);
  }
}

void add_tensors(const onnx::Graph& graph, std::vector<const Tensor*>& tensors) {
  for (const onnx::Initializer& weight : graph.initializers) tensors.push_back(&weight.tensor);
  for (const onnx::Node& node : graph.nodes) add_tensors(node, tensors);
}

/// Gives Constant nodes and subgraphs the tensors of their namesakes. False if none differed.
bool take_inner_tensors(onnx::Graph& own, const onnx::Graph& other) {
  std::map<std::string_view, const onnx::Node*> by_output;
  for (const onnx::Node& node : other.nodes) {
    if (!node.outputs.empty()) by_output[node.outputs[0]] = &node;
  }
  bool differs = false;
  for (onnx::Node& node : own.nodes) {
    const auto twin = node.outputs.empty() ? by_output.end() : by_output.find(node.outputs[0]);
    if (twin == by_output.end() || twin->second->op_type != node.op_type) continue;
    std::vector<const Tensor*> mine;
    std::vector<const Tensor*> theirs;
    add_tensors(node, mine);
    add_tensors(*twin->second, theirs);
    const auto text = [](const Tensor* tensor) { return tensor->bytes.text(); };
    if (std::ranges::equal(mine, theirs, {}, text, text)) continue;
    node.attributes = twin->second->attributes;
    differs = true;
  }
  return differs;
}

}  // namespace

Refitter::Refitter(CudaEngine engine) : engine_(std::move(engine)) {
  for (const NamedWeight* use : all_uses()) uses_[use->name].push_back(use);
}

std::vector<const NamedWeight*> Refitter::all_uses() const {
  std::vector<const NamedWeight*> uses;
  for (const NamedWeight& use : engine_.refit_table().weights) uses.push_back(&use);
  return uses;
}

std::vector<const NamedWeight*> Refitter::all_names() const {
  return once_for_each_name(all_uses());
}

std::vector<const NamedWeight*> Refitter::missing_uses() const {
  const std::set<std::string> missing = missing_initializers(engine_);
  std::vector<const NamedWeight*> uses = all_uses();
  std::erase_if(uses, [&](const NamedWeight* use) {
    return given_.contains(use->name) || !missing.contains(use->initializer.name);
  });
  return uses;
}

std::vector<const NamedWeight*> Refitter::missing_names() const {
  return once_for_each_name(missing_uses());
}

const std::vector<const NamedWeight*>& Refitter::uses_of(const std::string& name) const {
  const auto found = uses_.find(name);
  if (found == uses_.end()) {
    fail("the engine has no weights named \"{}\". get_all_weights lists its {}", name,
         uses_.size());
  }
  return found->second;
}

Weights Refitter::prototype(const std::string& name) const {
  const WeightInfo& initializer = uses_of(name).front()->initializer;
  return {initializer.dtype, nullptr, element_count(initializer.shape)};
}

const std::string& Refitter::name_of(const std::string& layer, WeightsRole role) const {
  for (const NamedWeight& use : engine_.refit_table().weights) {
    if (use.layer == layer && (use.role == role || role == WeightsRole::any)) return use.name;
  }
  fail("the engine has no layer \"{}\" with weights of that role. get_all lists them", layer);
}

void Refitter::set(const std::string& name, const Given& given) {
  const auto& [dtype, values, count] = given.weights;
  for (const NamedWeight* use : uses_of(name)) {
    const int64_t needed = element_count(use->initializer.shape);
    if (dtype == use->initializer.dtype && count == needed) continue;
    fail("weights \"{}\" are {} values of {}, but are given {} of {}. See get_weights_prototype",
         name, needed, data_type_name(use->initializer.dtype), count, data_type_name(dtype));
  }
  if (values == nullptr && count > 0) fail("the values of weights \"{}\" are null", name);
  given_[name] = given;
}

const Refitter::Given& Refitter::get(const std::string& name) const {
  const auto found = given_.find(name);
  if (found == given_.end()) fail("no weights are set for \"{}\". Call set_named_weights", name);
  return found->second;
}

NamedArrays Refitter::given_arrays() const {
  NamedArrays arrays;
  for (const auto& [name, given] : given_) {
    for (const NamedWeight* use : uses_of(name)) {
      const auto& [initializer, dtype, shape] = use->initializer;
      arrays[initializer] = {dtype, shape, given.weights.values};
    }
  }
  return arrays;
}

std::optional<Stream> Refitter::stream_for_given() const {
  const auto is_on_device = [](const auto& entry) { return entry.second.on_device; };
  if (std::ranges::any_of(given_, is_on_device)) return Stream();
  return std::nullopt;
}

void Refitter::refit(std::optional<Stream> stream) const {
  if (const std::vector<const NamedWeight*> missing = missing_names(); !missing.empty()) {
    fail(
        "the plan was stripped, and {} weights are not set, such as \"{}\". See "
        "get_missing_weights",
        missing.size(), missing.front()->name);
  }
  engine_.compiled().refit(given_arrays(), stream ? stream : stream_for_given());
  engine_.note_refit();
}

void Refitter::refit_from(const Model& model) const {
  const onnx::Graph& other = source_of(model).graph;
  NamedArrays arrays = given_arrays();
  std::set<std::string_view> known;
  for (const WeightInfo& weight : engine_.compiled().weights()) known.insert(weight.name);
  bool shares_names = other.initializers.empty();
  for (const auto& [name, tensor] : other.initializers) {
    if (!known.contains(name)) continue;
    arrays[name] = {tensor.dtype, tensor.dims, tensor.bytes.data()};
    shares_names = true;
  }
  if (!shares_names) fail("the engine has none of this model's weights. Give the one it came from");
  for (const std::string& name : missing_initializers(engine_)) {
    if (!arrays.contains(name)) fail("the model lacks the stripped weights \"{}\". Set them", name);
  }
  const Engine& compiled = engine_.compiled();
  compiled.refit(arrays, stream_for_given());
  engine_.note_refit();
  onnx::Model edited = source_of(compiled.model());
  if (take_inner_tensors(edited.graph, other)) compiled.refit(model_of(std::move(edited)));
}

std::vector<ParserError> Refitter::refit_from(const std::function<Model()>& read) const {
  ParserErrorCode code = ParserErrorCode::model_deserialize_failed;
  try {
    const Model model = read();
    code = ParserErrorCode::refit_failed;
    refit_from(model);
    return {};
  } catch (const Error& error) {
    return {{code, error.what()}};
  }
}

std::vector<ParserError> Refitter::refit_from_bytes(std::span<const std::byte> model,
                                                    const std::filesystem::path& path) const {
  return refit_from([&] { return Model::parse(model, external_data_folder(path)); });
}

std::vector<ParserError> Refitter::refit_from_file(const std::filesystem::path& path) const {
  return refit_from([&] { return Model::read(path); });
}

std::vector<std::byte> serialize_engine(const CudaEngine& engine,
                                        std::optional<bool> excludes_weights) {
  const RefitTable& table = engine.refit_table();
  if (!excludes_weights.value_or(table.strips_plan && !engine.was_refitted())) {
    return engine.compiled().serialize();
  }
  if (!table.is_refittable) {
    fail("EXCLUDE_WEIGHTS needs a refittable engine. Clear that flag, or build with REFIT");
  }
  std::vector<std::string> initializers;
  for (const NamedWeight& use : table.weights) initializers.push_back(use.initializer.name);
  return engine.compiled().serialize_without(initializers);
}

size_t stripped_bytes(const CudaEngine& engine) {
  const std::set<std::string> missing = missing_initializers(engine);
  size_t bytes = 0;
  for (const auto& [name, dtype, shape] : engine.compiled().weights()) {
    if (missing.contains(name)) bytes += size_in_bytes(dtype, shape);
  }
  return bytes;
}

}  // namespace quench::tensorrt
