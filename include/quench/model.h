#pragma once

#include <quench/span.h>
#include <quench/types.h>

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace quench {

namespace onnx {
struct Model;
}

#pragma GCC visibility push(default)

/// A node of a model's main graph. An empty tensor name leaves an optional one out.
struct ModelNode {
  std::string name;
  std::string op_type;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

struct TensorType {
  DType dtype = DType::f32;
  std::optional<Dims> shape;    ///< -1 on a dynamic axis. Absent if even the rank is unknown.
  bool is_shape_input = false;  ///< As in TensorInfo.
};

/// An input or output of a model.
struct ModelPort {
  std::string tensor;          ///< What the graph calls it.
  std::string name;            ///< What callers do.
  std::optional<DType> dtype;  ///< Callers' element type. If absent, the tensor's own.
  std::optional<Dims> shape;   ///< As in TensorType.
};

/// What can be told of a model without building it.
struct Survey {
  struct Problem {
    std::optional<size_t> node;  ///< Its position in Model::nodes.
    bool unsupported = false;    ///< If not, the model is wrong.
    std::string message;
  };
  /// Those that no profile could cure.
  std::vector<Problem> problems;
  /// The inputs, the weights, and what the outputs depend on, as far as the first problem.
  std::map<std::string, TensorType> tensors;
};

/// An ONNX model. Copies share the weights, and editing one leaves the others as they were.
class Model {
 public:
  /// Maps the file and its external data, which must not change while this object is in use.
  static Model read(const std::filesystem::path& path);
  /// Copies the bytes. External data is looked for in `folder`, and is refused without one.
  static Model parse(Span<const std::byte> bytes,
                     const std::optional<std::filesystem::path>& folder = std::nullopt);
  /// Copies what is mapped, after which the files may change.
  void own_weights();

  /// As the file declares them.
  std::vector<ModelPort> inputs() const;
  std::vector<ModelPort> outputs() const;
  std::vector<ModelNode> nodes() const;
  /// ONNX's `metadata_props`. A plan keeps them.
  const std::map<std::string, std::string>& metadata() const;
  Survey survey() const;
  /// Those that it was read from: its own, and its external data.
  const std::vector<std::filesystem::path>& files() const;

  void set_metadata(const std::string& key, const std::string& value);
  void rename_node(size_t position, const std::string& name);
  /// Appends a node that converts a tensor or, with no `dtype`, repeats it.
  void add_cast(const std::string& name, const std::string& input, const std::string& output,
                std::optional<DType> dtype);
  /// Renames, converts and reshapes the inputs, of which each must be listed, and makes any tensors
  /// the outputs. Their shapes are deduced.
  void set_ports(Span<const ModelPort> inputs, Span<const ModelPort> outputs);

 private:
  friend class Engine;
  friend struct Internals;
  explicit Model(onnx::Model model);
  onnx::Model& edit();

  std::shared_ptr<onnx::Model> model_;
};

#pragma GCC visibility pop

}  // namespace quench
