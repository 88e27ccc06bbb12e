// The standard NMS plugins, as the registry gives them. They only carry their fields to a layer,
// which becomes the operator of the same name.

#include "tensorrt/plugins/registry.h"

namespace quench::tensorrt {
namespace {

class StandardPlugin final : public nv::IPluginV2 {
 public:
  StandardPlugin(const char* name, const nv::PluginFieldCollection* given) : name_(name) {
    for (int32_t i = 0; given != nullptr && given->fields != nullptr && i < given->nbFields; ++i) {
      nv::PluginField field = given->fields[i];
      field.length = 1;  // Each is one number, and callers often leave this out.
      fields_.add(field);
    }
    collection_ = fields_.collection();
  }

  const char* getPluginType() const override { return name_; }
  const char* getPluginVersion() const override { return "1"; }
  const char* getPluginNamespace() const override { return ""; }
  void setPluginNamespace(const char* /*space*/) override {}
  int32_t getNbOutputs() const override { return 4; }
  const nv::PluginFieldCollection* getStandardFields() const override { return collection_; }
  nv::IPluginV2* clone() const override { return new StandardPlugin(name_, collection_); }
  void destroy() override { delete this; }

  // The operator does all this.
  nv::Dims getOutputDimensions(int32_t, const nv::Dims*, int32_t) override { return {-1, {}}; }
  bool supportsFormat(nv::DataType, nv::PluginFormat) const override { return false; }
  void configureWithFormat(const nv::Dims*, int32_t, const nv::Dims*, int32_t, nv::DataType,
                           nv::PluginFormat, int32_t) override {}
  int32_t initialize() override { return 0; }
  void terminate() override {}
  size_t getWorkspaceSize(int32_t) const override { return 0; }
  size_t getSerializationSize() const override { return 0; }
  void serialize(void*) const override {}

 private:
  const char* name_;
  PluginFields fields_;
  const nv::PluginFieldCollection* collection_;
};

class StandardCreator final : public nv::IPluginCreator {
 public:
  using Names = std::initializer_list<const char*>;
  StandardCreator(const char* name, Names reals, Names integers) : name_(name) {
    for (const char* each : reals)
      fields_.emplace_back(each, nullptr, nv::PluginFieldType::kFLOAT32, 1);
    for (const char* each : integers)
      fields_.emplace_back(each, nullptr, nv::PluginFieldType::kINT32, 1);
    collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  }

  const char* getPluginName() const override { return name_; }
  const char* getPluginVersion() const override { return "1"; }
  const char* getPluginNamespace() const override { return ""; }
  void setPluginNamespace(const char* /*space*/) override {}
  const nv::PluginFieldCollection* getFieldNames() override { return &collection_; }
  nv::IPluginV2* createPlugin(const char* /*name*/,
                              const nv::PluginFieldCollection* fields) override {
    return new StandardPlugin(name_, fields);
  }
  nv::IPluginV2* deserializePlugin(const char*, const void*, size_t) override { return nullptr; }

 private:
  const char* name_;
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection collection_;
};

nv::IPluginCreator* batched_nms_creator(const char* name) {
  return new StandardCreator(
      name, {"scoreThreshold", "iouThreshold"},
      {"shareLocation", "backgroundLabelId", "numClasses", "topK", "keepTopK", "isNormalized",
       "clipBoxes", "scoreBits", "caffeSemantics"});
}

}  // namespace

std::vector<nv::IPluginCreator*> standard_creators() {
  // They last as long as the registry, which is for ever.
  static nv::IPluginCreator* const creators[] = {
      new StandardCreator("EfficientNMS_TRT", {"score_threshold", "iou_threshold"},
                          {"max_output_boxes", "background_class", "score_activation",
                           "class_agnostic", "box_coding"}),
      batched_nms_creator("BatchedNMS_TRT"), batched_nms_creator("BatchedNMSDynamic_TRT")};
  return {std::begin(creators), std::end(creators)};
}

}  // namespace quench::tensorrt
