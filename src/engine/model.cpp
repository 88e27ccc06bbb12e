#include "onnx/model.h"

#include <quench/errors.h>
#include <quench/model.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "engine/plan/plan.h"
#include "import/import.h"
#include "import/node_order.h"
#include "import/operators.h"
#include "ir/host_program.h"

namespace quench {
namespace {

std::optional<Dims> declared_shape(const onnx::ValueInfo& info) {
  if (!info.shape) return std::nullopt;
  Dims shape;
  for (const onnx::Dimension& axis : *info.shape) shape.push_back(std::max<int64_t>(axis.size, -1));
  return shape;
}

std::vector<ModelPort> describe(const std::vector<onnx::ValueInfo>& declared) {
  std::vector<ModelPort> ports;
  for (const onnx::ValueInfo& info : declared) {
    const auto dtype = onnx::is_known(info.dtype) ? std::optional(info.dtype) : std::nullopt;
    ports.push_back({info.name, info.name, dtype, declared_shape(info)});
  }
  return ports;
}

onnx::Node cast_node(std::string name, std::string input, std::string output,
                     std::optional<DType> dtype) {
  onnx::Node node = {.name = std::move(name),
                     .op_type = dtype ? "Cast" : "Identity",
                     .inputs = {std::move(input)},
                     .outputs = {std::move(output)}};
  if (dtype) {
    node.attributes.push_back({.name = "to",
                               .type = onnx::Attribute::Type::integer,
                               .integers = {static_cast<int64_t>(*dtype)}});
  }
  return node;
}

/// Axes that stay dynamic keep their names.
void reshape_input(onnx::ValueInfo& input, const Dims& shape) {
  std::vector<onnx::Dimension> axes = input.shape.value_or(std::vector<onnx::Dimension>());
  axes.resize(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) axes[i].size = shape[i];
  input.shape = std::move(axes);
}

/// The input takes `dtype`, and a new node gives its readers the type that they expect.
void convert_input(onnx::Graph& graph, size_t position, DType dtype) {
  const onnx::ValueInfo original = graph.inputs[position];
  onnx::rename_tensors(graph, {{original.name, original.name + " converted"}});
  onnx::ValueInfo& input = graph.inputs[position];
  graph.nodes.push_back(cast_node("", original.name, input.name, original.dtype));
  input.name = original.name;
  input.dtype = dtype;
}

std::map<std::string, std::string> new_names(std::span<const ModelPort> inputs,
                                             std::span<const ModelPort> outputs) {
  std::map<std::string, std::string> names;
  std::set<std::string> used;
  for (const auto& side : {inputs, outputs}) {
    for (const ModelPort& port : side) {
      if (port.name.empty()) fail("the input or output \"{}\" needs a name", port.tensor);
      const auto [entry, is_new] = names.emplace(port.tensor, port.name);
      if (entry->second != port.name) fail("the tensor \"{}\" is given two names", port.tensor);
      if (is_new && !used.insert(port.name).second) {
        fail("two inputs or outputs are named \"{}\". Rename one", port.name);
      }
    }
  }
  return names;
}

void find_unsupported_operators(const onnx::Model& model, Survey& survey) {
  for (const onnx::Node* node : importer::needed_nodes(model.graph)) {
    if (importer::find_function(model, *node) || importer::find_operator(*node)) continue;
    survey.problems.push_back(
        {node - model.graph.nodes.data(), true,
         fmt::format("the operator {}{}{} is not supported. Export the model with others in its "
                     "place, or define it as an ONNX function. If it is a TensorRT plugin, load "
                     "its library first",
                     node->domain, node->domain.empty() ? "" : ".", node->op_type)});
  }
}

void find_types(const onnx::Model& model, Survey& survey) {
  ImportOptions options = {.may_assume = false};
  options.observe = [&](const std::string& name, DType dtype, const Shape& shape) {
    Dims sizes;
    for (const Expr& size : shape) sizes.push_back(size.is_constant() ? size.constant() : -1);
    survey.tensors[name] = {dtype, std::move(sizes)};
  };
  const std::vector<bool> gives_sizes =
      host::cut(import_model(model, options)).host_program.shape_inputs;
  for (size_t i = 0; i < gives_sizes.size(); ++i) {
    survey.tensors[model.graph.inputs[i].name].is_shape_input = gives_sizes[i];
  }
}

}  // namespace

Model::Model(onnx::Model model) : model_(std::make_shared<onnx::Model>(std::move(model))) {}

onnx::Model& Model::edit() {
  if (model_.use_count() > 1) model_ = std::make_shared<onnx::Model>(*model_);
  return *model_;
}

Model Model::read(const std::filesystem::path& path) {
  if (starts_as_plan(path)) {
    fail("\"{}\" is a plan, not an ONNX model. Load it instead of building it", path.string());
  }
  return Model(onnx::read_model(path));
}

Model Model::parse(Span<const std::byte> bytes,
                   const std::optional<std::filesystem::path>& folder) {
  return Model(onnx::read_model(Bytes::copy_of(bytes.data(), bytes.size()), folder));
}

void Model::own_weights() { onnx::own_weights(edit()); }

std::vector<ModelPort> Model::inputs() const { return describe(model_->graph.inputs); }

std::vector<ModelPort> Model::outputs() const { return describe(model_->graph.outputs); }

std::vector<ModelNode> Model::nodes() const {
  std::vector<ModelNode> nodes;
  for (const onnx::Node& node : model_->graph.nodes) {
    nodes.push_back({node.name, node.op_type, node.inputs, node.outputs});
  }
  return nodes;
}

const std::map<std::string, std::string>& Model::metadata() const { return model_->metadata; }

const std::vector<std::filesystem::path>& Model::files() const { return model_->files; }

Survey Model::survey() const {
  const onnx::Graph& graph = model_->graph;
  Survey survey;
  bool is_static = true;
  for (const onnx::ValueInfo& input : graph.inputs) {
    const std::optional<Dims> shape = declared_shape(input);
    is_static &= shape && std::ranges::count(*shape, -1) == 0;
    if (onnx::is_known(input.dtype)) survey.tensors[input.name] = {input.dtype, shape};
  }
  for (const auto& [name, tensor] : graph.initializers) {
    if (onnx::is_known(tensor.dtype)) survey.tensors[name] = {tensor.dtype, tensor.dims};
  }
  try {
    find_unsupported_operators(*model_, survey);
    find_types(*model_, survey);
  } catch (const Error& error) {
    // With dynamic inputs, what cannot be imported for all sizes may still be within a profile.
    if (is_static && survey.problems.empty()) {
      survey.problems.push_back({details_of(error).node, false, error.what()});
    }
  }
  return survey;
}

void Model::set_metadata(const std::string& key, const std::string& value) {
  edit().metadata[key] = value;
}

void Model::rename_node(size_t position, const std::string& name) {
  std::vector<onnx::Node>& nodes = edit().graph.nodes;
  if (position >= nodes.size()) fail("there is no node {} among {}", position, nodes.size());
  nodes[position].name = name;
}

void Model::add_cast(const std::string& name, const std::string& input, const std::string& output,
                     std::optional<DType> dtype) {
  edit().graph.nodes.push_back(cast_node(name, input, output, dtype));
}

void Model::set_ports(Span<const ModelPort> inputs, Span<const ModelPort> outputs) {
  const std::map<std::string, std::string> names = new_names(inputs, outputs);
  onnx::Graph graph = model_->graph;
  const auto by_name = [](const auto& ports, const std::string& name) {
    return std::ranges::find(ports, name, &onnx::ValueInfo::name);
  };

  graph.inputs.clear();
  for (const ModelPort& port : inputs) {
    const auto declared = by_name(model_->graph.inputs, port.tensor);
    if (declared == model_->graph.inputs.end()) fail("the model has no input \"{}\"", port.tensor);
    graph.inputs.push_back(*declared);
    if (port.shape) reshape_input(graph.inputs.back(), *port.shape);
  }
  if (inputs.size() != model_->graph.inputs.size()) {
    fail("the model has {} inputs, but {} are listed", model_->graph.inputs.size(), inputs.size());
  }

  graph.outputs.clear();
  for (const ModelPort& port : outputs) {
    const auto declared = by_name(model_->graph.outputs, port.tensor);
    onnx::ValueInfo& output = graph.outputs.emplace_back(onnx::ValueInfo{port.tensor});
    if (declared != model_->graph.outputs.end()) output = *declared;
    if (port.dtype) output.dtype = *port.dtype;
  }

  onnx::rename_tensors(graph, names);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const DType dtype = inputs[i].dtype.value_or(graph.inputs[i].dtype);
    if (dtype != graph.inputs[i].dtype) convert_input(graph, i, dtype);
  }
  edit().graph = std::move(graph);
}

}  // namespace quench
