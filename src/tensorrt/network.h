#pragma once

#include <quench/model.h>

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tensorrt/conventions.h"
#include "tensorrt/metadata.h"

namespace quench::tensorrt {

enum class NetworkFlag : std::uint8_t { explicit_batch, strongly_typed };
enum class TensorFormat : std::uint8_t { linear };

// Positions in a network. Nothing is ever removed, so they stay valid.
using TensorId = size_t;
using LayerId = size_t;

/// TensorRT's ITensor. What is absent follows from the model.
struct NetworkTensor {
  std::string key;  ///< Its name in the model, which renaming leaves alone.
  std::string name;
  std::optional<DType> dtype;  ///< Changes the binding, if this is an input or an output.
  std::optional<Dims> shape;   ///< Of an input.
  uint64_t allowed_formats = bit(TensorFormat::linear);
  std::optional<std::pair<double, double>> dynamic_range;

  void set_dynamic_range(double min, double max);
  /// The largest magnitude in the range, since INT8 is symmetric. 0 if it has none.
  double largest_magnitude() const;
};

/// TensorRT's ILayer, which here is one ONNX node.
struct Layer {
  std::string name;
  std::string op_type;
  std::vector<std::optional<TensorId>> inputs;  ///< Absent where an optional one is left out.
  std::vector<std::optional<TensorId>> outputs;
  std::optional<DType> precision;
  std::map<int64_t, DType> output_types;
  std::optional<DType> cast_to;  ///< Of a Cast that `add_cast` made.

  std::optional<TensorId> first_output() const;
};

/// TensorRT's INetworkDefinition: a parsed model, and the caller's edits and added layers. Those
/// stay editable, so they become ONNX only in `to_model`. A copy is independent, and shares the
/// weights.
class Network {
 public:
  explicit Network(uint64_t flags = 0) : flags_(flags) {}
  uint64_t flags() const { return flags_; }
  bool is_strongly_typed() const { return (flags_ & bit(NetworkFlag::strongly_typed)) != 0; }

  bool has_model() const { return model_.has_value(); }
  /// Fills an empty network. Giving the `types` of a survey saves deducing them again.
  void set_model(Model model, const std::map<std::string, TensorType>& types = {});

  const std::deque<NetworkTensor>& tensors() const { return tensors_; }
  const std::deque<Layer>& layers() const { return layers_; }
  const std::vector<TensorId>& inputs() const { return inputs_; }
  const std::vector<TensorId>& outputs() const { return outputs_; }
  NetworkTensor& tensor(TensorId id) { return tensors_.at(id); }
  Layer& layer(LayerId id) { return layers_.at(id); }

  // These check the position, as TensorRT's getters do.
  TensorId input_at(int64_t index) const;
  TensorId output_at(int64_t index) const;
  LayerId layer_at(int64_t index) const;

  bool is_input(TensorId id) const;
  bool is_output(TensorId id) const;
  bool is_shape_tensor(TensorId id) const;
  DType dtype_of(TensorId id) const;
  std::optional<Dims> shape_of(TensorId id) const;  ///< Absent if even the rank is unknown.

  void set_shape(TensorId input, Dims shape);
  void mark_output(TensorId id);
  void unmark_output(TensorId id);
  void set_precision(LayerId id, DType dtype);
  /// How the layer stores its result. A binding's type is its tensor's `dtype`.
  void set_output_type(LayerId id, int64_t output, DType dtype);
  /// With no `dtype`, an Identity.
  LayerId add_cast(TensorId input, std::optional<DType> dtype);

  /// With every edit applied. Its nodes start with the layers, in order.
  Model to_model() const;
  /// What that model calls a tensor.
  const std::string& name_in_model(TensorId id) const;

  std::string name = default_network_name;

 private:
  /// As a binding would have it. What the model does not say is absent.
  struct Type {
    std::optional<DType> dtype;
    std::optional<Dims> shape;
    bool is_shape_input = false;
  };

  TensorId tensor_for(const std::string& key);
  LayerId add_layer(std::string op_type, TensorId input);
  void add_model_output(TensorId id);
  size_t checked(int64_t index, size_t count, std::string_view kind) const;
  Layer& constrainable(LayerId id);

  void note_types(const std::map<std::string, TensorType>& types) const;
  void deduce_types(const std::vector<TensorId>& wanted) const;
  const Type& deduced_type(TensorId id) const;
  std::optional<DType> model_dtype(TensorId id) const;

  Model with_added_layers() const;
  ModelPort port_of(TensorId id) const;

  uint64_t flags_;
  std::optional<Model> model_;
  std::vector<std::string> parsed_names_;  ///< The first names of the layers that are its nodes.
  std::deque<NetworkTensor> tensors_;
  std::map<std::string, TensorId> ids_;  ///< By key.
  std::deque<Layer> layers_;
  std::vector<TensorId> inputs_;
  std::vector<TensorId> outputs_;
  std::map<TensorId, Type> declared_;
  mutable std::map<TensorId, Type> deduced_;  ///< Filled on demand.
};

}  // namespace quench::tensorrt
