#include "tensorrt/parser.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/front_ends.h"

namespace quench::tensorrt {
namespace {

std::string_view code_name(ParserErrorCode code) {
  switch (code) {
    case ParserErrorCode::model_deserialize_failed:
      return "MODEL_DESERIALIZE_FAILED";
    case ParserErrorCode::invalid_value:
      return "INVALID_VALUE";
    case ParserErrorCode::invalid_graph:
      return "INVALID_GRAPH";
    case ParserErrorCode::invalid_node:
      return "INVALID_NODE";
    case ParserErrorCode::unsupported_node:
      return "UNSUPPORTED_NODE";
    case ParserErrorCode::refit_failed:
      return "REFIT_FAILED";
  }
  return "INTERNAL_ERROR";
}

std::vector<ParserError> to_parser_errors(const Survey& survey, const Model& model) {
  const std::vector<ModelNode> nodes = model.nodes();
  std::vector<ParserError> errors;
  for (const auto& [node, unsupported, message] : survey.problems) {
    if (!node) {
      errors.push_back({ParserErrorCode::invalid_graph, message});
      continue;
    }
    errors.push_back(
        {unsupported ? ParserErrorCode::unsupported_node : ParserErrorCode::invalid_node, message,
         static_cast<int64_t>(*node), nodes[*node].name, nodes[*node].op_type});
  }
  return errors;
}

std::vector<Subgraph> runs_between(const std::vector<ParserError>& errors, int64_t node_count) {
  std::vector<bool> is_faulty(node_count);
  for (const ParserError& error : errors) {
    if (error.node >= 0) is_faulty[error.node] = true;
  }
  std::vector<Subgraph> runs;
  for (int64_t node = 0; node < node_count; ++node) {
    if (is_faulty[node]) continue;
    if (node == 0 || is_faulty[node - 1]) runs.emplace_back();
    runs.back().push_back(node);
  }
  return runs;
}

}  // namespace

std::string error_text(const ParserError& error) {
  return fmt::format("In node {} with name: {} and operator: {} (parse): {}: {}", error.node,
                     error.node_name, error.node_operator, code_name(error.code),
                     error.description);
}

std::vector<ParserError> Parser::load_with(const std::function<Model()>& read) {
  loaded_.reset();
  subgraphs_.clear();
  try {
    Model model = read();
    model.own_weights();
    loaded_ = std::move(model);
    return {};
  } catch (const Error& error) {
    return {{ParserErrorCode::model_deserialize_failed, error.what()}};
  }
}

std::filesystem::path external_data_folder(const std::filesystem::path& path) {
  std::error_code absent;
  std::filesystem::path folder = path;
  if (!std::filesystem::is_directory(path, absent)) folder = path.parent_path();
  return folder.empty() ? std::filesystem::current_path(absent) : folder;
}

std::vector<ParserError> Parser::load(std::span<const std::byte> model,
                                      const std::filesystem::path& path) {
  return load_with([&] { return Model::parse(model, external_data_folder(path)); });
}

std::vector<ParserError> Parser::load_file(const std::filesystem::path& path) {
  return load_with([&] { return Model::read(path); });
}

void Parser::replace_initializer(const std::string& name, std::span<const std::byte> bytes) {
  if (!loaded_) fail("no model is loaded. Call load_model_proto first");
  onnx::Model model = source_of(*loaded_);
  const auto found = std::ranges::find(model.graph.initializers, name, &onnx::Initializer::name);
  if (found == model.graph.initializers.end()) fail("the model has no initializer \"{}\"", name);
  Bytes& own = found->tensor.bytes;
  if (bytes.size() != own.size() || (bytes.data() == nullptr && !bytes.empty())) {
    fail("initializer \"{}\" needs the address of {} bytes, but is given {} at {}", name,
         own.size(), bytes.size(), static_cast<const void*>(bytes.data()));
  }
  own = Bytes::copy_of(bytes.data(), bytes.size());
  loaded_ = model_of(std::move(model));
}

std::vector<ParserError> Parser::parse(Network& network) {
  std::optional<Model> model = std::exchange(loaded_, std::nullopt);
  if (!model)
    return {{ParserErrorCode::invalid_value, "no model is loaded. Call load_model_proto"}};
  if (!network.is_empty()) {
    return {{ParserErrorCode::invalid_value,
             "the network holds a model already, or has tensors. Parse into a new network, and add "
             "layers afterwards"}};
  }
  const Survey survey = model->survey();
  std::vector<ParserError> errors = to_parser_errors(survey, *model);
  subgraphs_ = runs_between(errors, std::ssize(source_of(*model).graph.nodes));
  if (errors.empty()) network.set_model(*std::move(model), survey.tensors);
  return errors;
}

std::optional<TensorId> node_output(const Network& network, const std::string& node,
                                    int64_t index) {
  if (!network.parsed()) return std::nullopt;
  const std::vector<onnx::Node>& nodes = source_of(*network.parsed()).graph.nodes;
  const auto found = std::ranges::find(nodes, node, &onnx::Node::name);
  if (found == nodes.end() || index < 0 || index >= std::ssize(found->outputs)) return std::nullopt;
  return network.layers()[found - nodes.begin()].outputs[index];
}

}  // namespace quench::tensorrt
