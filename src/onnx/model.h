#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/tensor.h"

/// An ONNX file as plain structs. Copying a model is cheap, since copies share the weights, and
/// editing one is assigning to its members.
namespace quench::onnx {

/// Whether the number is one of DType's. Strings and complex numbers are read, with ONNX's number
/// for their type and no elements, so that the importer can name what uses them.
bool is_known(DType dtype);
/// dtype_name, for any number: "f32", "string", "complex64", ...
std::string type_name(DType dtype);

struct Dimension {
  int64_t size = -1;  ///< Negative if dynamic.
  std::string name;   ///< Of a dynamic one; may be empty.
};

/// A graph's input or output.
struct ValueInfo {
  enum class Kind : std::uint8_t { undeclared, tensor, sequence, optional, other };
  std::string name;
  Kind kind = Kind::undeclared;
  DType dtype{};                                ///< Of the elements; 0 if undeclared.
  std::optional<std::vector<Dimension>> shape;  ///< Absent if even the rank is unknown.
};

/// Sparse initializers are made dense when read.
struct Initializer {
  std::string name;
  Tensor tensor;
};

struct Graph;

/// A single value is stored as a list of one.
struct Attribute {
  enum class Type : std::uint8_t {  // Numbered as in ONNX.
    undefined = 0,
    real = 1,
    integer = 2,
    string = 3,
    tensor = 4,
    graph = 5,
    reals = 6,
    integers = 7,
    strings = 8,
    tensors = 9,
    graphs = 10,
  };
  std::string name;
  Type type = Type::undefined;
  std::string reference;  ///< In a function's body: the caller's attribute that gives the value.
  std::vector<float> reals;
  std::vector<int64_t> integers;
  std::vector<std::string> strings;
  std::vector<Tensor> tensors;
  std::vector<Graph> graphs;
};

struct Node {
  std::string name;
  std::string op_type;
  std::string domain;  ///< Empty for the default one.
  std::string overload;
  std::vector<std::string> inputs;  ///< An empty name leaves an optional one out.
  std::vector<std::string> outputs;
  std::vector<Attribute> attributes;
};

struct Graph {
  std::string name;
  /// Of the main graph, only those that the caller feeds: not the ones that have an initializer.
  std::vector<ValueInfo> inputs;
  /// Any tensor can be made an output by adding its name alone.
  std::vector<ValueInfo> outputs;
  std::vector<Initializer> initializers;
  std::vector<Node> nodes;
  /// The main graph's inputs that have an initializer, which is their default.
  std::vector<ValueInfo> optional_inputs;
};

/// The version of each domain's operator set. The default domain is "".
using Opsets = std::map<std::string, int64_t, std::less<>>;

struct Function {
  std::string name;
  std::string domain;
  std::string overload;
  Opsets opsets;
  std::vector<Attribute> defaults;
  Graph body;
};

struct Model {
  int64_t ir_version = 0;
  std::string producer;
  Opsets opsets;
  std::map<std::string, std::string> metadata;
  Graph graph;
  std::vector<Function> functions;
  /// Those that it was read from, as absolute paths: its own, then its external data.
  std::vector<std::filesystem::path> files;
};

// Reading throws Error, naming the cause.

/// Maps the file and its external data; the weights point into the mappings.
Model read_model(const std::filesystem::path& path);
/// The weights point into `bytes`. External data is looked for in `folder`, and refused without
/// one.
Model read_model(const Bytes& bytes, const std::optional<std::filesystem::path>& folder);

/// Visits every initializer and tensor attribute, in subgraphs and functions too.
void for_each_tensor(Model& model, const std::function<void(Tensor&)>& visit);
/// Copies each tensor to aligned memory of its own, so that the model no longer needs its files.
void own_weights(Model& model);

/// Gives tensors new names, all at once, in subgraphs too. A tensor that already has one of the new
/// names makes way.
void rename_tensors(Graph& graph, std::map<std::string, std::string> names);

/// Makes an optional input one that the caller must feed, after the others. False if there is none
/// of that name.
bool require_input(Graph& graph, std::string_view name);

/// A model as a small protobuf that refers to its large tensors by their position in `weights`.
struct SplitModel {
  Bytes graph;
  std::vector<Bytes> weights;
};

/// Neither copies the weights. Equal models give equal bytes.
SplitModel split_model(const Model& model);
Model join_model(const SplitModel& split);

/// An ordinary ONNX file with the weights inside it.
Bytes write_model(const Model& model);

}  // namespace quench::onnx
