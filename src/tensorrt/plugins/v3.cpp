// IPluginV3, with the capabilities of IPluginV3One.

#include "tensorrt/layers/writer.h"
#include "tensorrt/plugins/plugin.h"
#include "tensorrt/plugins/resources.h"

namespace quench::tensorrt {
namespace {

using OwnedV3 = std::unique_ptr<nv::IPluginV3>;

template <typename Capability>
Capability& capability(nv::IPluginV3& plugin, nv::PluginCapabilityType type) {
  return *static_cast<Capability*>(
      check_made(plugin.getCapabilityInterface(type), "getCapabilityInterface"));
}

nv::IPluginV3OneBuild& build_of(nv::IPluginV3& plugin) {
  return capability<nv::IPluginV3OneBuild>(plugin, nv::PluginCapabilityType::kBUILD);
}

nv::IPluginV3OneRuntime& runtime_of(nv::IPluginV3& plugin) {
  return capability<nv::IPluginV3OneRuntime>(plugin, nv::PluginCapabilityType::kRUNTIME);
}

/// They are not timed. 0 is the default one.
int32_t first_tactic(nv::IPluginV3OneBuild& build) {
  const int32_t count = build.getNbTactics();
  if (count <= 0) return 0;
  std::vector<int32_t> tactics(count);
  check_status(build.getValidTactics(tactics.data(), count), "getValidTactics");
  return tactics[0];
}

class PluginV3 final : public Plugin {
 public:
  explicit PluginV3(OwnedV3 plugin) : plugin_(std::move(plugin)) {}

  PluginKey key() const override {
    const auto& core = capability<nv::IPluginV3OneCore>(*plugin_, nv::PluginCapabilityType::kCORE);
    return {text_or_empty(core.getPluginName()), text_or_empty(core.getPluginVersion()),
            text_or_empty(core.getPluginNamespace())};
  }
  bool is_v3() const override { return true; }
  bool hides_batch() const override { return false; }
  std::shared_ptr<Plugin> clone() const override {
    return adopt_plugin(check_made(plugin_->clone(), "clone"));
  }
  int output_count() const override {
    return checked_output_count(build_of(*plugin_).getNbOutputs());
  }

  std::vector<DType> output_types(std::span<const DType> inputs) override {
    std::vector<nv::DataType> given;
    for (const DType type : inputs) given.push_back(to_nv(type));
    std::vector<nv::DataType> found(output_count());
    check_status(build_of(*plugin_).getOutputDataTypes(found.data(), std::ssize(found),
                                                       given.data(), std::ssize(given)),
                 "getOutputDataTypes");
    std::vector<DType> types;
    for (const nv::DataType type : found) types.push_back(from_nv(type));
    return types;
  }

  ShapeFormulas output_shapes(std::span<const Dims> inputs, size_t shape_inputs) override {
    FormulaRecorder recorder(inputs);
    std::vector<nv::DimsExprs> outputs(output_count());
    const nv::DimsExprs* const shapes = recorder.inputs().data();
    const size_t count = inputs.size() - shape_inputs;
    check_status(build_of(*plugin_).getOutputShapes(shapes, count, shapes + count, shape_inputs,
                                                    outputs.data(), std::ssize(outputs), recorder),
                 "getOutputShapes");
    return recorder.finish(outputs);
  }

  bool supports(int position, std::vector<PluginRange> all, int inputs) override {
    return build_of(*plugin_).supportsFormatCombination(position, all.data(), inputs,
                                                        std::ssize(all) - inputs);
  }

  Attributes save(std::vector<PluginRange> all, int inputs) override {
    const OwnedV3 copy(check_made(plugin_->clone(), "clone"));
    nv::IPluginV3OneBuild& build = build_of(*copy);
    const int outputs = std::ssize(all) - inputs;
    check_status(build.configurePlugin(all.data(), inputs, all.data() + inputs, outputs),
                 "configurePlugin");
    const size_t workspace =
        build.getWorkspaceSize(all.data(), inputs, all.data() + inputs, outputs);
    const int64_t tactic = first_tactic(build);
    Attributes saved = PluginFields(runtime_of(*copy).getFieldsToSerialize()).save();
    saved.push_back(attribute("workspace", static_cast<int64_t>(workspace)));
    saved.push_back(attribute("tactic", tactic));
    return saved;
  }

 private:
  OwnedV3 plugin_;
};

class AttachedV3 final : public DeviceFunction {
 public:
  AttachedV3(std::shared_ptr<LoadedPlugin> original, nv::IPluginV3OneRuntime& source,
             std::span<const DType> types, int inputs, size_t workspace, int32_t tactic)
      : original_(std::move(original)),
        plugin_(check_made(source.attachToContext(resources_.get()), "attachToContext")),
        runtime_(runtime_of(*plugin_)),
        descs_(descs_of(types)),
        inputs_(inputs),
        workspace_(workspace) {
    check_status(runtime_.setTactic(tactic), "setTactic");
  }

  size_t set_shapes(std::span<const Dims> shapes) override {
    if (update_shapes(descs_, shapes)) addresses_.clear();
    return workspace_;
  }

  void enqueue(std::span<const void* const> inputs, std::span<void* const> outputs, void* workspace,
               Stream stream) override {
    const PluginDesc* const in = descs_.data();
    if (addresses_.empty() || !std::equal(inputs.begin(), inputs.end(), addresses_.begin()) ||
        !std::equal(outputs.begin(), outputs.end(), addresses_.begin() + inputs_)) {
      check_status(runtime_.onShapeChange(in, inputs_, in + inputs_, std::ssize(outputs)),
                   "onShapeChange");
      addresses_.assign(inputs.begin(), inputs.end());
      addresses_.insert(addresses_.end(), outputs.begin(), outputs.end());
    }
    check_status(runtime_.enqueue(in, in + inputs_, inputs.data(), outputs.data(), workspace,
                                  static_cast<cudaStream_t>(stream)),
                 "enqueue");
  }

 private:
  std::shared_ptr<PluginResources> resources_ = PluginResources::offered();
  std::shared_ptr<LoadedPlugin> original_;
  OwnedV3 plugin_;
  nv::IPluginV3OneRuntime& runtime_;
  std::vector<PluginDesc> descs_;
  std::vector<const void*> addresses_;  ///< As of the last onShapeChange.
  int inputs_;
  size_t workspace_;
};

class LoadedV3 final : public LoadedPlugin {
 public:
  LoadedV3(nv::IPluginCreatorV3One& creator, const std::string& layer, const Attributes& saved)
      : layer_(layer),
        fields_(PluginFields::restore(saved)),
        plugin_(check_made(
            creator.createPlugin(layer_.c_str(), fields_.collection(), nv::TensorRTPhase::kRUNTIME),
            "createPlugin")),
        workspace_(integer_named(saved, "workspace")),
        tactic_(static_cast<int32_t>(integer_named(saved, "tactic"))) {}

  std::unique_ptr<DeviceFunction> attach(std::span<const DType> types, int inputs) override {
    return std::make_unique<AttachedV3>(shared_from_this(), runtime_of(*plugin_), types, inputs,
                                        workspace_, tactic_);
  }

 private:
  // The plugin may keep pointers into these two.
  std::string layer_;
  PluginFields fields_;
  OwnedV3 plugin_;
  size_t workspace_;
  int32_t tactic_;
};

}  // namespace

std::shared_ptr<Plugin> adopt_plugin(nv::IPluginV3* plugin) {
  return std::make_shared<PluginV3>(OwnedV3(plugin));
}

std::shared_ptr<LoadedPlugin> restore_v3(nv::IPluginCreatorV3One& creator, const std::string& layer,
                                         const Attributes& saved) {
  return std::make_shared<LoadedV3>(creator, layer, saved);
}

}  // namespace quench::tensorrt
