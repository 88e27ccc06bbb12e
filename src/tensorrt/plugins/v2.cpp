// IPluginV2 and the three interfaces that derive from it.

#include "tensorrt/layers/writer.h"
#include "tensorrt/plugins/plugin.h"
#include "tensorrt/plugins/resources.h"

namespace quench::tensorrt {
namespace {

struct DestroyV2 {
  void operator()(nv::IPluginV2* plugin) const { plugin->destroy(); }
};
using OwnedV2 = std::unique_ptr<nv::IPluginV2, DestroyV2>;

OwnedV2 clone_of(const nv::IPluginV2& plugin) {
  return OwnedV2(check_made(plugin.clone(), "clone"));
}

nv::PluginVersion kind_of(const nv::IPluginV2& plugin) {
  return static_cast<nv::PluginVersion>(static_cast<uint32_t>(plugin.getTensorRTVersion()) >> 24U);
}

nv::IPluginV2Ext* as_ext(nv::IPluginV2& plugin) {
  return kind_of(plugin) != nv::PluginVersion::kV2 ? static_cast<nv::IPluginV2Ext*>(&plugin)
                                                   : nullptr;
}

nv::IPluginV2DynamicExt* as_dynamic(nv::IPluginV2& plugin) {
  const bool is_dynamic = kind_of(plugin) == nv::PluginVersion::kV2_DYNAMICEXT;
  return is_dynamic ? static_cast<nv::IPluginV2DynamicExt*>(&plugin) : nullptr;
}

nv::Dims64 without_first_axis(const nv::Dims64& dims) {
  if (dims.nbDims < 1) fail("it takes the first axis as the batch, but a tensor has no axes");
  return to_nv(Dims(dims.d + 1, dims.d + dims.nbDims));
}

class PluginV2 final : public Plugin {
 public:
  explicit PluginV2(OwnedV2 plugin) : plugin_(std::move(plugin)) {}

  PluginKey key() const override {
    return {text_or_empty(plugin_->getPluginType()), text_or_empty(plugin_->getPluginVersion()),
            text_or_empty(plugin_->getPluginNamespace())};
  }
  bool is_v3() const override { return false; }
  bool hides_batch() const override { return as_dynamic(*plugin_) == nullptr; }
  std::shared_ptr<Plugin> clone() const override {
    return std::make_shared<PluginV2>(clone_of(*plugin_));
  }
  int output_count() const override { return checked_output_count(plugin_->getNbOutputs()); }

  std::optional<Attributes> standard_attributes() const override {
    const nv::PluginFieldCollection* fields = plugin_->getStandardFields();
    return fields != nullptr ? std::optional(PluginFields(fields).as_attributes()) : std::nullopt;
  }

  std::vector<DType> output_types(std::span<const DType> inputs) override {
    std::vector<nv::DataType> given;
    for (const DType type : inputs) given.push_back(to_nv(type));
    const nv::IPluginV2Ext* ext = as_ext(*plugin_);
    const bool is_half = !inputs.empty() && inputs[0] == DType::f16;
    std::vector<DType> types(output_count(), is_half ? DType::f16 : DType::f32);
    for (int i = 0; ext != nullptr && i < std::ssize(types); ++i) {
      types[i] = from_nv(ext->getOutputDataType(i, given.data(), std::ssize(given)));
    }
    return types;
  }

  ShapeFormulas output_shapes(std::span<const Dims> inputs, size_t shape_inputs) override {
    if (shape_inputs > 0) fail("only an IPluginV3 may have shape inputs");
    FormulaRecorder recorder(inputs);
    std::vector<nv::DimsExprs> outputs;
    for (int i = 0; i < output_count(); ++i) {
      outputs.push_back(hides_batch()
                            ? batched_shape(i, inputs, recorder)
                            : as_dynamic(*plugin_)->getOutputDimensions(
                                  i, recorder.inputs().data(), std::ssize(inputs), recorder));
    }
    return recorder.finish(outputs);
  }

  bool supports(int position, std::vector<PluginRange> all, int inputs) override {
    std::vector<PluginDesc> descs;
    for (const PluginRange& each : as_it_sees(std::move(all))) descs.push_back(each.desc);
    return plugin_->supports64(position, descs.data(), inputs, std::ssize(descs) - inputs);
  }

  Attributes save(std::vector<PluginRange> all, int inputs) override {
    const auto most_batch = static_cast<int32_t>(all.back().max.d[0]);
    all = as_it_sees(std::move(all));
    const OwnedV2 copy = clone_of(*plugin_);
    copy->configure64(all.data(), inputs, all.data() + inputs, std::ssize(all) - inputs,
                      most_batch);
    check_status(copy->initialize(), "initialize");
    const std::unique_ptr<nv::IPluginV2, void (*)(nv::IPluginV2*)> initialized(
        copy.get(), [](nv::IPluginV2* plugin) { plugin->terminate(); });
    const Bytes state = Bytes::allocate(copy->getSerializationSize());
    std::fill_n(state.mutable_data(), state.size(), std::byte());
    copy->serialize(state.mutable_data());
    const size_t workspace = hides_batch() ? copy->getWorkspaceSize(most_batch) : 0;
    return {bytes_attribute("state", state),
            attribute("workspace", static_cast<int64_t>(workspace))};
  }

 private:
  nv::DimsExprs batched_shape(int output, std::span<const Dims> inputs, FormulaRecorder& recorder) {
    std::vector<nv::Dims64> items;
    size_t batched = 0;
    for (size_t i = 0; i < inputs.size(); ++i) {
      items.push_back(without_first_axis(to_nv(inputs[i])));
      if (is_dynamic(from_nv(items.back()))) {
        fail(
            "input {} is {}, but only an IPluginV2DynamicExt or an IPluginV3 may have a dynamic "
            "size after the batch",
            i, tuple_text(inputs[i]));
      }
      // The batch is the first input's, unless that is a constant beside an implicit batch.
      if (inputs[batched][0] == 1 && inputs[i][0] < 0) batched = i;
    }
    Dims shape = from_nv(plugin_->getOutputDimensions64(output, items.data(), std::ssize(items)));
    shape.insert(shape.begin(), 1);
    nv::DimsExprs sizes = {to_nv(shape).nbDims, {}};
    for (int axis = 0; axis < sizes.nbDims; ++axis) sizes.d[axis] = recorder.constant(shape[axis]);
    if (!inputs.empty()) sizes.d[0] = recorder.inputs()[batched].d[0];
    return sizes;
  }

  std::vector<PluginRange> as_it_sees(std::vector<PluginRange> all) const {
    if (!hides_batch()) return all;
    for (PluginRange& each : all) each.desc.dims = without_first_axis(each.desc.dims);
    return all;
  }

  OwnedV2 plugin_;
};

/// A context's clone, which shares what its original's `initialize` has made.
class AttachedV2 final : public DeviceFunction {
 public:
  AttachedV2(std::shared_ptr<LoadedPlugin> original, OwnedV2 plugin, std::span<const DType> types,
             int inputs, size_t workspace)
      : original_(std::move(original)),
        plugin_(std::move(plugin)),
        dynamic_(as_dynamic(*plugin_)),
        descs_(descs_of(types)),
        inputs_(inputs),
        outputs_(std::ssize(types) - inputs),
        workspace_(workspace) {
    if (nv::IPluginV2Ext* ext = as_ext(*plugin_)) {
      ext->attachToContext(resources_->cudnn_for(*ext), resources_->cublas_for(*ext),
                           resources_->getGpuAllocator());
    }
  }
  ~AttachedV2() override {
    if (nv::IPluginV2Ext* ext = as_ext(*plugin_)) ext->detachFromContext();
  }

  size_t set_shapes(std::span<const Dims> shapes) override {
    if (!update_shapes(descs_, shapes) || dynamic_ == nullptr) return workspace_;
    std::vector<PluginRange> all;
    for (const PluginDesc& desc : descs_) all.push_back({desc, desc.dims, desc.dims, desc.dims});
    dynamic_->configure64(all.data(), inputs_, all.data() + inputs_, outputs_, 0);
    return workspace_ = dynamic_->getWorkspaceSize64(descs_.data(), inputs_, outputs_);
  }

  void enqueue(std::span<const void* const> inputs, std::span<void* const> outputs, void* workspace,
               Stream stream) override {
    auto* const cuda_stream = static_cast<cudaStream_t>(stream);
    const auto batch = static_cast<int32_t>(descs_.back().dims.d[0]);
    check_status(
        dynamic_ != nullptr
            ? dynamic_->enqueue64(descs_.data(), inputs_, outputs_, inputs.data(), outputs.data(),
                                  workspace, cuda_stream)
            : plugin_->enqueue(batch, inputs.data(), outputs.data(), workspace, cuda_stream),
        "enqueue");
  }

 private:
  std::shared_ptr<PluginResources> resources_ = PluginResources::offered();
  std::shared_ptr<LoadedPlugin> original_;
  OwnedV2 plugin_;
  nv::IPluginV2DynamicExt* dynamic_;
  std::vector<PluginDesc> descs_;
  int inputs_;
  int outputs_;
  size_t workspace_;
};

class LoadedV2 final : public LoadedPlugin {
 public:
  LoadedV2(nv::IPluginCreator& creator, const std::string& layer, const Attributes& saved)
      : layer_(layer),
        state_(bytes_named(saved, "state")),
        plugin_(check_made(creator.deserializePlugin(layer_.c_str(), state_.data(), state_.size()),
                           "deserializePlugin")),
        workspace_(integer_named(saved, "workspace")) {}
  ~LoadedV2() override {
    if (is_initialized_) plugin_->terminate();
  }

  std::unique_ptr<DeviceFunction> attach(std::span<const DType> types, int inputs) override {
    if (!is_initialized_) check_status(plugin_->initialize(), "initialize");
    is_initialized_ = true;
    return std::make_unique<AttachedV2>(shared_from_this(), clone_of(*plugin_), types, inputs,
                                        workspace_);
  }

 private:
  // The plugin may keep pointers to these two.
  std::string layer_;
  Bytes state_;
  OwnedV2 plugin_;
  size_t workspace_;
  bool is_initialized_ = false;
};

}  // namespace

std::shared_ptr<Plugin> adopt_plugin(nv::IPluginV2* plugin) {
  return std::make_shared<PluginV2>(OwnedV2(plugin));
}

std::shared_ptr<LoadedPlugin> restore_v2(nv::IPluginCreator& creator, const std::string& layer,
                                         const Attributes& saved) {
  return std::make_shared<LoadedV2>(creator, layer, saved);
}

}  // namespace quench::tensorrt
