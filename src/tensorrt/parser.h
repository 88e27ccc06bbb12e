#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensorrt/network.h"

namespace quench::tensorrt {

enum class ParserErrorCode : std::uint8_t {
  model_deserialize_failed = 3,
  invalid_value = 4,
  invalid_graph = 5,
  invalid_node = 6,
  unsupported_node = 8,
  refit_failed = 14,
};

struct ParserError {
  ParserErrorCode code = ParserErrorCode::invalid_graph;
  std::string description;
  int64_t node = -1;  ///< Its position in the graph, or -1 if the fault is no one node's.
  std::string node_name;
  std::string node_operator;
};

/// As TensorRT logs it.
std::string error_text(const ParserError& error);

/// In or beside `path`; if that is empty, the working directory.
std::filesystem::path external_data_folder(const std::filesystem::path& path);

/// A run of consecutive nodes that Quench has, by their positions.
using Subgraph = std::vector<int64_t>;

/// TensorRT's IParser, but for its log. Parsing fills an empty network, or else leaves it alone and
/// gives all the errors that it finds.
class Parser {
 public:
  /// External weights are looked for in or beside `path`; if that is empty, in the working
  /// directory.
  std::vector<ParserError> load(std::span<const std::byte> model,
                                const std::filesystem::path& path);
  std::vector<ParserError> load_file(const std::filesystem::path& path);
  /// Copies the bytes, in place of those that the loaded model has.
  void replace_initializer(const std::string& name, std::span<const std::byte> bytes);
  /// Of the loaded model, which is then no longer loaded.
  std::vector<ParserError> parse(Network& network);

  /// Of the model that was parsed last.
  const std::vector<Subgraph>& subgraphs() const { return subgraphs_; }

 private:
  std::vector<ParserError> load_with(const std::function<Model()>& read);

  /// It owns its weights, since scripts export to one file name again and again.
  std::optional<Model> loaded_;
  std::vector<Subgraph> subgraphs_;
};

/// An output of the parsed node that the model gives that name.
std::optional<TensorId> node_output(const Network& network, const std::string& node, int64_t index);

}  // namespace quench::tensorrt
