#pragma once

#include <cstdint>
#include <filesystem>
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

// These fill an empty network, or else leave it alone and give all the errors that they find. The
// network owns its weights, since scripts export to one file name again and again.

/// External weights are looked for in or beside `path`; if that is empty, in the working directory.
std::vector<ParserError> parse_onnx(Network& network, std::span<const std::byte> model,
                                    const std::filesystem::path& path);
std::vector<ParserError> parse_onnx_file(Network& network, const std::filesystem::path& path);

}  // namespace quench::tensorrt
