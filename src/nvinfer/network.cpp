// A network, and the handles of its tensors, layers, loops and conditionals.

#include <map>

#include "nvinfer/objects.h"
#include "nvinfer/settings.h"
#include "tensorrt/plugins/plugin.h"

namespace quench::nvinfer {

using tensorrt::ConstructId;
using tensorrt::LayerId;
using tensorrt::TensorId;

/// Each handle is made when it is first asked for, and stays where it is.
class NetworkState {
 public:
  NetworkState(Reporter reporter, uint32_t flags, tensorrt::Release release)
      : log(std::move(reporter)), network(flags, release) {}

  nv::ITensor* tensor(std::optional<TensorId> id);
  nv::ILayer* layer(LayerId id);
  /// Throws Error unless it is one of this network's.
  TensorId id_of(const nv::ITensor* tensor) const;
  nv::ILayer* add_layer(nv::LayerType type, nv::ITensor* const* inputs, int32_t count,
                        tensorrt::LayerSettings settings, std::optional<ConstructId> construct);
  nv::ILayer* add_layer(nv::LayerType type, nv::ITensor* const* inputs, int32_t count,
                        std::span<const Setting> settings,
                        std::optional<ConstructId> construct) noexcept;

  Reporter log;
  tensorrt::Network network;
  std::map<ConstructId, std::shared_ptr<nv::ILoop>> loops;
  std::map<ConstructId, std::shared_ptr<nv::IIfConditional>> conditionals;

 private:
  std::map<TensorId, std::shared_ptr<nv::ITensor>> tensors_;
  std::map<const nv::ITensor*, TensorId> ids_;
  std::map<LayerId, std::shared_ptr<nv::ILayer>> layers_;
};

namespace {

class TensorHandle final : public nv::ITensor {
 public:
  TensorHandle(NetworkState& state, TensorId id)
      : log_(state.log), network_(state.network), id_(id) {}

  void setName(const char* name) noexcept override {
    log_.succeeds([&] { own().name = given(name, "the name"); });
  }
  const char* getName() const noexcept override { return own().name.c_str(); }
  void setType(nv::DataType type) noexcept override {
    log_.succeeds([&] { network_.set_dtype(id_, from_nv(type)); });
  }
  nv::DataType getType() const noexcept override {
    return log_.attempt(nv::DataType::kFLOAT, [&] { return to_nv(network_.dtype_of(id_)); });
  }
  void setDimensions64(const nv::Dims64& dims) noexcept override {
    log_.succeeds([&] { network_.set_shape(id_, from_nv(dims)); });
  }
  nv::Dims64 getDimensions64() const noexcept override {
    return log_.attempt(invalid_dims, [&] {
      const std::optional<Dims> shape = network_.shape_of(id_);
      return shape ? to_nv(*shape) : invalid_dims;
    });
  }
  void setDimensionName(int32_t axis, const char* name) noexcept override {
    log_.succeeds([&] {
      if (!isNetworkInput() || axis < 0 || axis >= getDimensions64().nbDims) {
        fail("\"{}\" is not an input with an axis {}", own().name, axis);
      }
      own().axis_names.erase(axis);
      if (name != nullptr) own().axis_names[axis] = name;
    });
  }
  const char* getDimensionName(int32_t axis) const noexcept override {
    const auto found = own().axis_names.find(axis);
    return found != own().axis_names.end() ? found->second.c_str() : nullptr;
  }
  void setAllowedFormats(nv::TensorFormats formats) noexcept override {
    own().allowed_formats = formats;
  }
  nv::TensorFormats getAllowedFormats() const noexcept override { return own().allowed_formats; }

  bool setDynamicRange(float min, float max) noexcept override {
    return log_.succeeds([&] { own().set_dynamic_range(min, max); });
  }
  bool dynamicRangeIsSet() const noexcept override { return own().dynamic_range.has_value(); }
  void resetDynamicRange() noexcept override { own().dynamic_range.reset(); }
  float getDynamicRangeMin() const noexcept override {
    return dynamicRangeIsSet() ? own().dynamic_range->first : 0;
  }
  float getDynamicRangeMax() const noexcept override {
    return dynamicRangeIsSet() ? own().dynamic_range->second : 0;
  }

  bool isNetworkInput() const noexcept override { return network_.is_input(id_); }
  bool isNetworkOutput() const noexcept override { return network_.is_output(id_); }
  bool isShapeTensor() const noexcept override {
    return log_.attempt(false, [&] { return network_.is_shape_tensor(id_); });
  }

 private:
  tensorrt::NetworkTensor& own() const { return network_.tensor(id_); }

  const Reporter& log_;
  tensorrt::Network& network_;
  TensorId id_;
};

class LayerHandle final : public nv::quench_abi::Layer {
 public:
  LayerHandle(NetworkState& state, LayerId id) : state_(state), id_(id) {}

  nv::LayerType type() const noexcept override { return static_cast<nv::LayerType>(own().type); }

  void set(const Setting& setting) noexcept override {
    state_.log.succeeds([&] {
      if (std::string* text = text_named(setting.name)) {
        *text = given(setting.text, setting.name);
      } else if (std::string_view(setting.name) != "precision") {
        change_setting(state_.network, id_, setting);
      } else if (setting.isInteger) {
        state_.network.set_precision(id_, tensorrt::from_data_type(setting.integer));
      } else {
        own().precision.reset();
      }
    });
  }

  void get(Setting& setting) const noexcept override {
    state_.log.succeeds([&] {
      const std::string_view name = setting.name;
      if (const std::string* text = text_named(name)) return setting.put(text->c_str());
      if (name == "precision")
        return own().precision ? setting.put(to_nv(*own().precision)) : void();
      last_read_ = std::make_unique<tensorrt::LayerSettings>(state_.network.settings_of(id_));
      if (!read_setting(*last_read_, setting) && name == "to_type")
        setting.put(output(0)->getType());
    });
  }

  int32_t inputCount() const noexcept override { return std::ssize(own().inputs); }
  int32_t outputCount() const noexcept override { return std::ssize(own().outputs); }
  nv::ITensor* input(int32_t index) const noexcept override { return pick(own().inputs, index); }
  nv::ITensor* output(int32_t index) const noexcept override { return pick(own().outputs, index); }
  void setInput(int32_t index, nv::ITensor* tensor) noexcept override {
    state_.log.succeeds([&] { state_.network.set_input(id_, index, state_.id_of(tensor)); });
  }

  void setOutputType(int32_t index, const nv::DataType* type) noexcept override {
    state_.log.succeeds([&] {
      if (type == nullptr) return state_.network.reset_output_type(id_, index);
      state_.network.set_output_type(id_, index, from_nv(*type));
    });
  }
  bool outputType(int32_t index, nv::DataType& type) const noexcept override {
    const auto chosen = own().output_types.find(index);
    if (chosen != own().output_types.end()) return type = to_nv(chosen->second), true;
    if (const nv::ITensor* tensor = output(index)) type = tensor->getType();
    return false;
  }

  nv::ILoop* loop() const noexcept override { return construct_in(state_.loops); }
  nv::IIfConditional* conditional() const noexcept override {
    return construct_in(state_.conditionals);
  }

 private:
  tensorrt::Layer& own() const { return state_.network.layer(id_); }

  std::string* text_named(std::string_view name) const {
    return name == "name" ? &own().name : name == "metadata" ? &own().metadata : nullptr;
  }

  nv::ITensor* pick(const std::vector<std::optional<TensorId>>& ids, int32_t index) const {
    return state_.log.make([&] {
      return index >= 0 && index < std::ssize(ids) ? state_.tensor(ids[index]) : nullptr;
    });
  }

  template <typename Interface>
  Interface* construct_in(const std::map<ConstructId, std::shared_ptr<Interface>>& all) const {
    const auto found = own().construct ? all.find(*own().construct) : all.end();
    return found != all.end() ? found->second.get() : nullptr;
  }

  NetworkState& state_;
  LayerId id_;
  mutable std::unique_ptr<tensorrt::LayerSettings> last_read_;  ///< What `get` points into.
};

/// Of the class that programs cast it to.
nv::ILayer* new_layer(LayerHandle& handle) {
  switch (handle.type()) {
#define QUENCH_NEW_LAYER(member, Class) \
  case nv::LayerType::member:           \
    return new nv::Class(handle);
    QUENCH_FOR_EACH_LAYER(QUENCH_NEW_LAYER)
    default:
      return new nv::ILayer(handle);
  }
}

template <typename Interface>
class ConstructHandle final : public Interface {
 public:
  ConstructHandle(NetworkState& state, ConstructId id) : state_(state), id_(id) {}

  void setName(const char* name) noexcept override {
    state_.log.succeeds([&] { state_.network.construct(id_).name = given(name, "the name"); });
  }
  const char* getName() const noexcept override {
    return state_.network.construct(id_).name.c_str();
  }
  nv::ILayer* addLayer(nv::LayerType type, nv::ITensor* const* inputs, int32_t count,
                       const Setting* settings, int32_t setting_count) noexcept override {
    return state_.add_layer(type, inputs, count, std::span(settings, setting_count), id_);
  }

 private:
  NetworkState& state_;
  ConstructId id_;
};

class NetworkHandle final : public Reporting<nv::INetworkDefinition> {
 public:
  NetworkHandle(const Reporter& reporter, uint32_t flags, tensorrt::Release release)
      : Reporting(reporter),
        state(std::make_shared<NetworkState>(reporter, flags, release)),
        network_(state->network) {}

  void setName(const char* name) noexcept override {
    log_.succeeds([&] { network_.name = given(name, "the name"); });
  }
  const char* getName() const noexcept override { return network_.name.c_str(); }
  uint32_t getFlags() const noexcept override { return network_.flags(); }
  bool hasImplicitBatchDimension() const noexcept override { return network_.has_implicit_batch(); }

  int32_t getNbInputs() const noexcept override { return std::ssize(network_.inputs()); }
  int32_t getNbOutputs() const noexcept override { return std::ssize(network_.outputs()); }
  int32_t getNbLayers() const noexcept override { return std::ssize(network_.layers()); }
  nv::ITensor* getInput(int32_t index) const noexcept override {
    return log_.make([&] { return state->tensor(network_.input_at(index)); });
  }
  nv::ITensor* getOutput(int32_t index) const noexcept override {
    return log_.make([&] { return state->tensor(network_.output_at(index)); });
  }
  nv::ILayer* getLayer(int32_t index) const noexcept override {
    return log_.make([&] { return state->layer(network_.layer_at(index)); });
  }
  void markOutput(nv::ITensor& tensor) noexcept override {
    log_.succeeds([&] { network_.mark_output(state->id_of(&tensor)); });
  }
  void unmarkOutput(nv::ITensor& tensor) noexcept override {
    log_.succeeds([&] { network_.unmark_output(state->id_of(&tensor)); });
  }
  bool markOutputForShapes(nv::ITensor& tensor) noexcept override {
    return log_.succeeds([&] { network_.mark_shape_output(state->id_of(&tensor)); });
  }
  bool unmarkOutputForShapes(nv::ITensor& tensor) noexcept override {
    return log_.attempt(false, [&] {
      const TensorId id = state->id_of(&tensor);
      return network_.shape_outputs().contains(id) && (network_.unmark_output(id), true);
    });
  }
  bool setWeightsName(nv::Weights weights, const char* name) noexcept override {
    return log_.succeeds([&] {
      set_weights_name(network_, weights.values, weights.count, given(name, "the name"));
    });
  }
  bool markWeightsRefittable(const char* name) noexcept override {
    return log_.succeeds([&] { mark_refittable(network_, given(name, "the name"), true); });
  }
  bool unmarkWeightsRefittable(const char* name) noexcept override {
    return log_.succeeds([&] { mark_refittable(network_, given(name, "the name"), false); });
  }
  bool areWeightsMarkedRefittable(const char* name) const noexcept override {
    return log_.attempt(
        false, [&] { return network_.weight_labels.marked.contains(given(name, "the name")); });
  }
  void removeTensor(nv::ITensor& tensor) noexcept override {
    log_.succeeds([&] { network_.remove_tensor(state->id_of(&tensor)); });
  }

  nv::ITensor* addInput64(const char* name, nv::DataType type,
                          const nv::Dims64& shape) noexcept override {
    return log_.make([&] {
      return state->tensor(
          network_.add_input(given(name, "the input's name"), from_nv(type), from_nv(shape)));
    });
  }
  nv::ILayer* addLayer(nv::LayerType type, nv::ITensor* const* inputs, int32_t count,
                       const Setting* settings, int32_t setting_count) noexcept override {
    return state->add_layer(type, inputs, count, std::span(settings, setting_count), {});
  }
  nv::ILoop* addLoop() noexcept override { return add_construct(state->loops); }
  nv::IIfConditional* addIfConditional() noexcept override {
    return add_construct(state->conditionals);
  }

  nv::IPluginV2Layer* addPluginV2(nv::ITensor* const* inputs, int32_t count,
                                  nv::IPluginV2& plugin) noexcept override {
    return log_.make([&] {
      return static_cast<nv::IPluginV2Layer*>(
          state->add_layer(nv::LayerType::kPLUGIN_V2, inputs, count, with_clone_of(plugin), {}));
    });
  }
  nv::IPluginV3Layer* addPluginV3(nv::ITensor* const* inputs, int32_t count,
                                  nv::ITensor* const* shape_inputs, int32_t shape_input_count,
                                  nv::IPluginV3& plugin) noexcept override {
    return log_.make([&] {
      std::vector<nv::ITensor*> all;
      for (int32_t i = 0; i < count; ++i) all.push_back(given(inputs, "the array of inputs")[i]);
      for (int32_t i = 0; i < shape_input_count; ++i) {
        all.push_back(given(shape_inputs, "the array of shape inputs")[i]);
      }
      tensorrt::LayerSettings settings = with_clone_of(plugin);
      settings.count = std::max(shape_input_count, 0);
      return static_cast<nv::IPluginV3Layer*>(state->add_layer(
          nv::LayerType::kPLUGIN_V3, all.data(), std::ssize(all), std::move(settings), {}));
    });
  }

  const std::shared_ptr<NetworkState> state;

 private:
  template <typename Family>
  static tensorrt::LayerSettings with_clone_of(Family& plugin) {
    Family* const clone = given(&plugin, "the plugin")->clone();
    return {.plugin = tensorrt::adopt_plugin(given(clone, "the plugin's clone"))};
  }

  template <typename Interface>
  Interface* add_construct(std::map<ConstructId, std::shared_ptr<Interface>>& all) {
    return log_.make([&] {
      const ConstructId id = network_.add_construct(std::is_same_v<Interface, nv::ILoop>);
      return (all[id] = std::make_shared<ConstructHandle<Interface>>(*state, id)).get();
    });
  }

  tensorrt::Network& network_;
};

}  // namespace

nv::ITensor* NetworkState::tensor(std::optional<TensorId> id) {
  if (!id) return nullptr;
  std::shared_ptr<nv::ITensor>& handle = tensors_[*id];
  if (!handle) {
    handle = std::make_shared<TensorHandle>(*this, *id);
    ids_[handle.get()] = *id;
  }
  return handle.get();
}

nv::ILayer* NetworkState::layer(LayerId id) {
  std::shared_ptr<nv::ILayer>& face = layers_[id];
  if (!face) {
    const auto handle = std::make_shared<LayerHandle>(*this, id);
    face.reset(new_layer(*handle), [handle](nv::ILayer* dying) { delete dying; });
  }
  return face.get();
}

TensorId NetworkState::id_of(const nv::ITensor* tensor) const {
  const auto found = ids_.find(given(tensor, "a tensor"));
  if (found == ids_.end()) fail("the tensor is not one of this network's");
  return found->second;
}

nv::ILayer* NetworkState::add_layer(nv::LayerType type, nv::ITensor* const* inputs, int32_t count,
                                    tensorrt::LayerSettings settings,
                                    std::optional<ConstructId> construct) {
  std::vector<std::optional<TensorId>> ids;
  for (int32_t i = 0; i < count; ++i)
    ids.emplace_back(id_of(given(inputs, "the array of inputs")[i]));
  return layer(network.add_layer(static_cast<tensorrt::LayerType>(type), std::move(ids),
                                 std::move(settings), construct));
}

nv::ILayer* NetworkState::add_layer(nv::LayerType type, nv::ITensor* const* inputs, int32_t count,
                                    std::span<const Setting> settings,
                                    std::optional<ConstructId> construct) noexcept {
  return log.make([&] {
    tensorrt::LayerSettings all;
    for (const Setting& setting : settings) assign_setting(all, setting);
    return add_layer(type, inputs, count, std::move(all), construct);
  });
}

nv::INetworkDefinition* new_network(const Reporter& reporter, uint32_t flags,
                                    tensorrt::Release release) {
  return new NetworkHandle(reporter, flags, release);
}

std::shared_ptr<NetworkState> state_of(const nv::INetworkDefinition& network) {
  return static_cast<const NetworkHandle*>(given(&network, "the network"))->state;
}

tensorrt::Network& network_in(NetworkState& state) { return state.network; }

nv::ITensor* tensor_in(NetworkState& state, TensorId id) { return state.tensor(id); }

}  // namespace quench::nvinfer
