#pragma once

#include <quench/model.h>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "tensorrt/conventions.h"
#include "tensorrt/layer_settings.h"
#include "tensorrt/metadata.h"
#include "tensorrt/weight_names.h"

namespace quench::tensorrt {

class Deduction;

enum class NetworkFlag : std::uint8_t { explicit_batch, strongly_typed };
enum class TensorFormat : std::uint8_t { linear };

// Positions in a network. Nothing is ever removed, so they stay valid.
using TensorId = size_t;
using LayerId = size_t;
using ConstructId = size_t;

/// TensorRT's ITensor. What is absent follows from the model.
struct NetworkTensor {
  std::string key;  ///< Its name in the model, which renaming leaves alone.
  std::string name;
  std::optional<DType> dtype;  ///< Changes the binding, if this is an input or an output.
  std::optional<Dims> shape;   ///< Of an input.
  std::map<int64_t, std::string> axis_names;  ///< Of an input.
  uint64_t allowed_formats = bit(TensorFormat::linear);
  std::optional<std::pair<double, double>> dynamic_range;

  std::optional<LayerId> producer;
  std::vector<LayerId> readers;       ///< Once for each use.
  std::optional<size_t> initializer;  ///< Its position among the parsed model's.

  void set_dynamic_range(double min, double max);
  /// The largest magnitude in the range, since INT8 is symmetric. 0 if it has none.
  double largest_magnitude() const;
};

/// TensorRT's ILayer: a node of the parsed model, or else a layer that the caller has added.
struct Layer {
  std::string name;
  std::string metadata;
  LayerType type = LayerType::identity;
  std::vector<std::optional<TensorId>> inputs;  ///< Absent where an optional one is left out.
  std::vector<std::optional<TensorId>> outputs;
  std::optional<DType> precision;
  std::map<int64_t, DType> output_types;

  std::vector<TensorId> captured;  ///< What a parsed node's subgraphs read.
  /// Of an added layer, as they were set. Copies of a network share them until one is edited.
  std::shared_ptr<const LayerSettings> settings;
  std::optional<ConstructId> construct;  ///< That it is a boundary of.

  bool is_parsed() const { return settings == nullptr; }
  std::optional<TensorId> input(size_t index) const;
  /// All the tensors that it reads.
  std::vector<TensorId> sources() const;
  std::optional<TensorId> first_output() const;
  /// Whether `set_output_type` converts the result, rather than say how it is stored.
  bool converts_output() const;
};

/// TensorRT's ILoop or IIfConditional. Its body is the layers that depend on its entrances.
struct Construct {
  std::string name;
  bool is_loop = false;
  std::vector<LayerId> boundary;
};

/// TensorRT's INetworkDefinition: a parsed model, added layers, or both. All stay editable, so they
/// become ONNX only in `to_model`. A copy is independent, and shares the weights.
///
/// Parsed layers come first, and are numbered as the model's nodes are.
class Network {
 public:
  /// The flags have the values of release 10, whatever the release.
  explicit Network(uint64_t flags = 0, Release release = default_release());
  uint64_t flags() const { return flags_; }
  Release release() const { return release_; }
  bool is_strongly_typed() const { return (flags_ & bit(NetworkFlag::strongly_typed)) != 0; }
  /// In release 8, the shapes and axes of such a network leave the batch out. Its model has it.
  bool has_implicit_batch() const;

  bool is_empty() const { return tensors_.empty() && !parsed_; }
  const std::optional<Model>& parsed() const { return parsed_; }
  /// Fills an empty network. Giving the `types` of a survey saves deducing them again.
  void set_model(Model model, const std::map<std::string, TensorType>& types = {});

  const std::deque<NetworkTensor>& tensors() const { return tensors_; }
  const std::deque<Layer>& layers() const { return layers_; }
  const std::deque<Construct>& constructs() const { return constructs_; }
  const std::vector<TensorId>& inputs() const { return inputs_; }
  const std::vector<TensorId>& outputs() const { return outputs_; }
  // For names, precisions and ranges. What bears on a shape or a type has its own setter.
  NetworkTensor& tensor(TensorId id) { return tensors_.at(id); }
  Layer& layer(LayerId id) { return layers_.at(id); }
  Construct& construct(ConstructId id) { return constructs_.at(id); }

  // These check the position, as TensorRT's getters do.
  TensorId input_at(int64_t index) const;
  TensorId output_at(int64_t index) const;
  LayerId layer_at(int64_t index) const;

  // Types are deduced when they are asked for, and again only after an edit that bears on them.

  bool is_input(TensorId id) const;
  bool is_output(TensorId id) const;
  bool is_shape_tensor(TensorId id) const;
  DType dtype_of(TensorId id) const;
  /// Absent if even the rank is unknown. Throws Error if an added layer before it is at fault.
  std::optional<Dims> shape_of(TensorId id) const;
  /// An input's or a parsed output's type in the model. Its shape has any implicit batch.
  std::optional<TensorType> declared_type(TensorId id) const;

  // Tensors

  TensorId add_input(const std::string& label, DType dtype, Dims shape);
  /// Only an input that nothing reads is affected.
  void remove_tensor(TensorId id);
  void set_shape(TensorId input, Dims shape);
  void set_dtype(TensorId id, DType dtype);
  void mark_output(TensorId id);
  void unmark_output(TensorId id);
  /// As an output that lies in host memory, and is known as soon as the shapes are.
  void mark_shape_output(TensorId id);
  const std::set<TensorId>& shape_outputs() const { return shape_outputs_; }

  // Layers. Their settings are checked when a shape is asked for, or by the build.

  /// Any of TensorRT's `add` functions, with its other arguments among the `settings`.
  LayerId add_layer(LayerType type, std::vector<std::optional<TensorId>> inputs,
                    LayerSettings settings = {}, std::optional<ConstructId> construct = {});
  ConstructId add_construct(bool is_loop);
  void set_input(LayerId id, int64_t index, TensorId input);
  /// With the defaults filled in. A parsed layer has none.
  LayerSettings settings_of(LayerId id) const;

  /// Any setter of an added layer: `set(id, &LayerSettings::strides, {2, 2})`.
  template <typename T>
  void set(LayerId id, T LayerSettings::*field, std::type_identity_t<T> value) {
    LayerSettings edited = own_settings(id);
    edited.*field = std::move(value);
    replace_settings(id, edited, &(edited.*field));
  }

  void set_precision(LayerId id, DType dtype);
  /// How the layer stores its result. A binding's type is its tensor's `dtype`.
  void set_output_type(LayerId id, int64_t output, DType dtype);
  void reset_output_type(LayerId id, int64_t output);

  /// With every edit applied, and its own copy of borrowed weights.
  Model to_model() const;
  /// What that model calls a tensor.
  const std::string& name_in_model(TensorId id) const;

  std::string name = default_network_name;
  WeightLabels weight_labels;

 private:
  /// What has been deduced. A copy of the network starts afresh, so that threads share nothing.
  struct Cache {
    Cache() = default;
    Cache(const Cache& /*other*/) {}
    Cache(Cache&&) = default;
    Cache& operator=(Cache other) noexcept;

    std::shared_ptr<Deduction> deduction;
  };
  struct Declared {
    std::optional<DType> dtype;
    std::optional<Dims> shape;
  };

  TensorId tensor_for(const std::string& key);
  TensorId new_tensor(const std::string& label);
  LayerId connect(Layer layer);
  void add_parsed_layers();
  void add_model_output(TensorId id);
  size_t checked(int64_t index, size_t count, std::string_view kind) const;
  Layer& constrainable(LayerId id);
  const LayerSettings& own_settings(LayerId id) const;
  void replace_settings(LayerId id, LayerSettings& edited, const void* field);
  void rewire(LayerId id, size_t index, std::optional<TensorId> input);

  Deduction& deduction() const;
  void forget_types_from(TensorId id);
  void forget_results_of(LayerId id);
  std::optional<DType> model_dtype(TensorId id, Deduction& types) const;
  ModelPort port_of(TensorId id, Deduction& types) const;

  uint64_t flags_;
  Release release_;
  std::optional<Model> parsed_;
  std::deque<NetworkTensor> tensors_;
  std::map<std::string, TensorId> ids_;  ///< By key.
  std::deque<Layer> layers_;
  std::deque<Construct> constructs_;
  std::vector<TensorId> inputs_;
  std::vector<TensorId> outputs_;
  std::set<TensorId> shape_outputs_;  ///< Among those.
  std::map<TensorId, Declared> declared_;
  /// A survey sees the parsed model whole, and so may know more sizes. An edit of that clears it.
  std::map<TensorId, TensorType> surveyed_;
  /// Absent if stale.
  mutable std::optional<std::vector<TensorId>> shape_inputs_;
  mutable Cache cache_;
};

}  // namespace quench::tensorrt
