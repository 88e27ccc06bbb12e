#include "tensorrt/parser.h"

#include <functional>

#include "base/error.h"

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

std::vector<ParserError> fill_network(Network& network, const std::function<Model()>& read) {
  if (network.has_model()) {
    return {{ParserErrorCode::invalid_value,
             "the network holds a model already. Create another network"}};
  }
  std::optional<Model> model;
  try {
    model = read();
    model->own_weights();
  } catch (const Error& error) {
    return {{ParserErrorCode::model_deserialize_failed, error.what()}};
  }
  const Survey survey = model->survey();
  if (!survey.problems.empty()) return to_parser_errors(survey, *model);
  network.set_model(*std::move(model), survey.tensors);
  return {};
}

}  // namespace

std::string error_text(const ParserError& error) {
  return fmt::format("In node {} with name: {} and operator: {} (parse): {}: {}", error.node,
                     error.node_name, error.node_operator, code_name(error.code),
                     error.description);
}

std::vector<ParserError> parse_onnx(Network& network, std::span<const std::byte> model,
                                    const std::filesystem::path& path) {
  std::error_code absent;
  std::filesystem::path folder = path;
  if (!std::filesystem::is_directory(path, absent)) folder = path.parent_path();
  if (folder.empty()) folder = std::filesystem::current_path(absent);
  return fill_network(network, [&] { return Model::parse(model, folder); });
}

std::vector<ParserError> parse_onnx_file(Network& network, const std::filesystem::path& path) {
  return fill_network(network, [&] { return Model::read(path); });
}

}  // namespace quench::tensorrt
