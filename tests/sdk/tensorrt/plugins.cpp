// A plugin of each interface, for the CPU back end: their enqueue is host code. It is C++11.

#include <NvInfer.h>

#include <cstring>
#include <string>
#include <vector>

using namespace nvinfer1;

namespace {

int live_plugins = 0;
int initialized_plugins = 0;

struct Counted {
  Counted() { ++live_plugins; }
  Counted(Counted const&) { ++live_plugins; }
  ~Counted() { --live_plugins; }
};

int volume(Dims const& dims) {
  int count = 1;
  for (int i = 0; i < dims.nbDims; ++i) count *= static_cast<int>(dims.d[i]);
  return count;
}

struct State {
  float factor;
  int item_size;  // Only configuring gives it, so it must survive serializing.
};

template <typename Self, typename Interface>
struct Common : Interface {
  char const* getPluginType() const override { return Self::name(); }
  char const* getPluginVersion() const override { return "1"; }
  void setPluginNamespace(char const*) override {}
  char const* getPluginNamespace() const override { return ""; }
  int getNbOutputs() const override { return 1; }
  int initialize() override { return ++initialized_plugins, 0; }
  void terminate() override { --initialized_plugins; }
  size_t getSerializationSize() const override { return sizeof state; }
  void serialize(void* buffer) const override { std::memcpy(buffer, &state, sizeof state); }
  void destroy() override { delete this; }
  Interface* clone() const override { return new Self(static_cast<Self const&>(*this)); }

  State state = {1, 0};
  Counted counted;
};

/// y = factor * x, plus a second input if there is one. It has release 7's enqueue.
template <typename Self, typename Interface>
struct Scale : Common<Self, Interface> {
  Dims getOutputDimensions(int, Dims const* inputs, int count) override {
    return count == 2 || count == 1 ? inputs[0] : Dims{-1, {}};
  }
  size_t getWorkspaceSize(int) const override { return 0; }
  int enqueue(int batch, void const* const* in, void** out, void*, cudaStream_t) override {
    int const size = this->state.item_size;
    for (int i = 0; i < batch * (size < 0 ? -size : size); ++i) {
      static_cast<float*>(out[0])[i] = this->state.factor * static_cast<float const*>(in[0])[i] +
                                       (size < 0 ? static_cast<float const*>(in[1])[i] : 0);
    }
    return 0;
  }
  /// A negative size stands for two inputs.
  void remember(Dims const& dims, int inputs) {
    this->state.item_size = inputs == 2 ? -volume(dims) : volume(dims);
  }
};

struct ScaleV2 : Scale<ScaleV2, IPluginV2> {
  static char const* name() { return "ScaleV2"; }
  bool supportsFormat(DataType type, PluginFormat) const override {
    return type == DataType::kFLOAT;
  }
  void configureWithFormat(Dims const* in, int inputs, Dims const*, int, DataType, PluginFormat,
                           int) override {
    remember(in[0], inputs);
  }
};

struct ScaleExt : Scale<ScaleExt, IPluginV2Ext> {
  static char const* name() { return "ScaleExt"; }
  DataType getOutputDataType(int, DataType const* types, int) const override { return types[0]; }
  bool supportsFormat(DataType type, PluginFormat) const override {
    return type == DataType::kFLOAT;
  }
  void configurePlugin(Dims const* in, int inputs, Dims const*, int, DataType const*,
                       DataType const*, bool const*, bool const*, PluginFormat, int) override {
    remember(in[0], inputs);
  }
};

struct ScaleIOExt : Scale<ScaleIOExt, IPluginV2IOExt> {
  static char const* name() { return "ScaleIOExt"; }
  DataType getOutputDataType(int, DataType const* types, int) const override { return types[0]; }
  bool supportsFormatCombination(int i, PluginTensorDesc const* all, int, int) const override {
    return all[i].type == DataType::kFLOAT && all[i].format == TensorFormat::kLINEAR;
  }
  void configurePlugin(PluginTensorDesc const* in, int inputs, PluginTensorDesc const*,
                       int) override {
    remember(in[0].dims, inputs);
  }
};

/// Gives each element twice along the last axis, by way of its workspace. A factor of 0 fails.
struct Twice : Common<Twice, IPluginV2DynamicExt> {
  static char const* name() { return "Twice"; }
  DataType getOutputDataType(int, DataType const* types, int) const override { return types[0]; }
  DimsExprs getOutputDimensions(int, DimsExprs const* inputs, int, IExprBuilder& builder) override {
    DimsExprs shape = inputs[0];
    IDimensionExpr const*& last = shape.d[shape.nbDims - 1];
    last = builder.operation(DimensionOperation::kPROD, *last, *builder.constant(2));
    return shape;
  }
  bool supportsFormatCombination(int i, PluginTensorDesc const* all, int, int) override {
    return all[i].type == DataType::kFLOAT;
  }
  void configurePlugin(DynamicPluginTensorDesc const* in, int, DynamicPluginTensorDesc const*,
                       int) override {
    state.item_size = volume(in[0].max);
  }
  size_t getWorkspaceSize(PluginTensorDesc const* in, int, PluginTensorDesc const*,
                          int) const override {
    return volume(in[0].dims) * sizeof(float);
  }
  int enqueue(PluginTensorDesc const* inputs, PluginTensorDesc const* outputs,
              void const* const* in, void* const* out, void* workspace, cudaStream_t) override {
    if (state.factor == 0 || state.item_size != volume(inputs[0].dims)) return 7;
    std::memcpy(workspace, in[0], state.item_size * sizeof(float));
    for (int i = 0; i < volume(outputs[0].dims); ++i) {
      static_cast<float*>(out[0])[i] = state.factor * static_cast<float*>(workspace)[i / 2];
    }
    return 0;
  }
};

PluginField const factor_field("factor", nullptr, PluginFieldType::kFLOAT32, 1);
PluginFieldCollection const field_names = {1, &factor_field};

float factor_in(PluginFieldCollection const* all) {
  return all->nbFields > 0 ? *static_cast<float const*>(all->fields[0].data) : 1;
}

template <typename Plugin>
struct Creator : IPluginCreator {
  char const* getPluginName() const override { return Plugin::name(); }
  char const* getPluginVersion() const override { return "1"; }
  void setPluginNamespace(char const* name) override { space = name; }
  char const* getPluginNamespace() const override { return space; }
  PluginFieldCollection const* getFieldNames() override { return &field_names; }
  IPluginV2* createPlugin(char const*, PluginFieldCollection const* fields) override {
    Plugin* plugin = new Plugin;
    plugin->state.factor = factor_in(fields);
    return plugin;
  }
  IPluginV2* deserializePlugin(char const*, void const* data, size_t size) override {
    Plugin* plugin = new Plugin;
    std::memcpy(&plugin->state, data, size);
    return plugin;
  }

  char const* space = nullptr;
};

using V2Creator = Creator<ScaleV2>;
using ExtCreator = Creator<ScaleExt>;
using IOExtCreator = Creator<ScaleIOExt>;
using TwiceCreator = Creator<Twice>;
REGISTER_TENSORRT_PLUGIN(V2Creator);
REGISTER_TENSORRT_PLUGIN(ExtCreator);
REGISTER_TENSORRT_PLUGIN(IOExtCreator);
REGISTER_TENSORRT_PLUGIN(TwiceCreator);

#if NV_TENSORRT_MAJOR >= 10
/// Gives the positive elements of a list, scaled, and how many they are.
struct Positives : IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime {
  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kCORE) return static_cast<IPluginV3OneCore*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return can_build ? static_cast<IPluginV3OneBuild*>(this) : nullptr;
  }
  IPluginV3* clone() noexcept override { return new Positives(*this); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  char const* getPluginName() const noexcept override { return "Positives"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  int getNbOutputs() const noexcept override { return 2; }
  int getOutputDataTypes(DataType* types, int, DataType const*, int) const noexcept override {
    return types[0] = DataType::kFLOAT, types[1] = DataType::kINT32, 0;
  }
  int getOutputShapes(DimsExprs const* in, int, DimsExprs const*, int, DimsExprs* out, int,
                      IExprBuilder& builder) noexcept override {
    out[0] = {1, {builder.declareSizeTensor(1, *in[0].d[0], *in[0].d[0])}};
    out[1].nbDims = 0;
    return 0;
  }
  bool supportsFormatCombination(int i, DynamicPluginTensorDesc const* all, int,
                                 int) noexcept override {
    return all[i].desc.type == (i == 2 ? DataType::kINT32 : DataType::kFLOAT);
  }
  int configurePlugin(DynamicPluginTensorDesc const*, int, DynamicPluginTensorDesc const*,
                      int) noexcept override {
    return 0;
  }
  int onShapeChange(PluginTensorDesc const* in, int, PluginTensorDesc const*,
                    int) noexcept override {
    return length = volume(in[0].dims), 0;
  }
  int enqueue(PluginTensorDesc const*, PluginTensorDesc const*, void const* const* in,
              void* const* out, void*, cudaStream_t) noexcept override {
    int& count = *static_cast<int*>(out[1]) = 0;
    for (int i = 0; i < length; ++i) {
      float const x = static_cast<float const*>(in[0])[i];
      if (x > 0) static_cast<float*>(out[0])[count++] = factor * x;
    }
    return 0;
  }
  PluginFieldCollection const* getFieldsToSerialize() noexcept override {
    field = {"factor", &factor, PluginFieldType::kFLOAT32, 1};
    fields = {1, &field};
    return &fields;
  }

  float factor = 1;
  bool can_build = false;
  int length = 0;
  PluginField field;
  PluginFieldCollection fields = {};
  Counted counted;
};

struct PositivesCreator : IPluginCreatorV3One {
  char const* getPluginName() const noexcept override { return "Positives"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  PluginFieldCollection const* getFieldNames() noexcept override { return &field_names; }
  IPluginV3* createPlugin(char const*, PluginFieldCollection const* fields,
                          TensorRTPhase phase) noexcept override {
    Positives* plugin = new Positives;
    plugin->factor = factor_in(fields);
    plugin->can_build = phase == TensorRTPhase::kBUILD;
    return plugin;
  }
};
#endif

}  // namespace

#if NV_TENSORRT_MAJOR >= 10
extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static PositivesCreator creator;
  static IPluginCreatorInterface* const list[] = {&creator};
  return count = 1, list;
}
#endif

extern "C" int count_live_plugins() { return live_plugins; }
extern "C" int count_initialized_plugins() { return initialized_plugins; }
