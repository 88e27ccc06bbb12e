// The interfaces that custom plugins implement, and their registry.
//
// The library calls the functions that end in 64. They are compiled with the plugin, and so know
// how wide its Dims are.
#pragma once
#pragma GCC system_header

#include <vector>

#include "NvInferRuntimeBase.h"

namespace nvinfer1 {

// clang-format off
enum class PluginFieldType : int32_t {
  kFLOAT16, kFLOAT32, kFLOAT64, kINT8, kINT16, kINT32, kCHAR, kDIMS, kUNKNOWN, kBF16, kINT64, kFP8,
  kINT4, kFP4
};
enum class DimensionOperation : int32_t {
  kSUM, kPROD, kMAX, kMIN, kSUB, kEQUAL, kLESS, kFLOOR_DIV, kCEIL_DIV
};
enum class PluginVersion : uint8_t { kV2, kV2_EXT, kV2_IOEXT, kV2_DYNAMICEXT };
enum class PluginCapabilityType : int32_t { kCORE, kBUILD, kRUNTIME };
enum class TensorRTPhase : int32_t { kBUILD, kRUNTIME };
// clang-format on

class PluginField {
 public:
  PluginField(char const* name_ = nullptr, void const* data_ = nullptr,
              PluginFieldType type_ = PluginFieldType::kUNKNOWN, int32_t length_ = 0) noexcept
      : name(name_), data(data_), type(type_), length(length_) {}

  char const* name;
  void const* data;
  PluginFieldType type;
  int32_t length;
};

struct PluginFieldCollection {
  int32_t nbFields;
  PluginField const* fields;
};

namespace quench_abi {

template <typename Size>
struct TensorDesc {
  BasicDims<Size> dims;
  DataType type;
  TensorFormat format;
  float scale;
};

template <typename Size>
struct DynamicTensorDesc {
  TensorDesc<Size> desc;
  BasicDims<Size> min;
  BasicDims<Size> max;
  BasicDims<Size> opt;
};

using Desc64 = TensorDesc<int64_t>;
using DynamicDesc64 = DynamicTensorDesc<int64_t>;

QUENCH_LOCAL inline TensorDesc<Size> own(Desc64 const& x) {
  return {own(x.dims), x.type, x.format, x.scale};
}
QUENCH_LOCAL inline DynamicTensorDesc<Size> own(DynamicDesc64 const& x) {
  return {own(x.desc), own(x.min), own(x.max), own(x.opt)};
}

template <typename T>
QUENCH_LOCAL auto own(T const* list, int32_t count) -> std::vector<decltype(own(*list))> {
  std::vector<decltype(own(*list))> result(static_cast<size_t>(count));
  for (size_t i = 0; i < result.size(); ++i) result[i] = own(list[i]);
  return result;
}

constexpr int32_t version_of(PluginVersion kind) {
  return static_cast<int32_t>(kind) << 24 | NV_TENSORRT_VERSION;
}

}  // namespace quench_abi

using PluginTensorDesc = quench_abi::TensorDesc<quench_abi::Size>;
using DynamicPluginTensorDesc = quench_abi::DynamicTensorDesc<quench_abi::Size>;

// Sizes as expressions

class IDimensionExpr {
 public:
  virtual bool isConstant() const noexcept = 0;
  virtual bool isSizeTensor() const noexcept = 0;
  virtual int64_t getConstantValue64() const noexcept = 0;
  quench_abi::Size getConstantValue() const noexcept {
    return static_cast<quench_abi::Size>(getConstantValue64());
  }

 protected:
  ~IDimensionExpr() = default;
};

class IExprBuilder {
 public:
  virtual IDimensionExpr const* constant(int64_t value) noexcept = 0;
  virtual IDimensionExpr const* operation(DimensionOperation op, IDimensionExpr const& first,
                                          IDimensionExpr const& second) noexcept = 0;
  /// A size that the plugin writes to that output of its own.
  virtual IDimensionExpr const* declareSizeTensor(int32_t output, IDimensionExpr const& opt,
                                                  IDimensionExpr const& upper) noexcept = 0;

 protected:
  ~IExprBuilder() = default;
};

class DimsExprs {
 public:
  int32_t nbDims;
  IDimensionExpr const* d[Dims::MAX_DIMS];
};

// The V2 family. All but IPluginV2DynamicExt see shapes without their first axis, the batch.

class IPluginV2 {
 public:
  virtual ~IPluginV2() = default;
  virtual int32_t getTensorRTVersion() const { return quench_abi::version_of(PluginVersion::kV2); }
  virtual char const* getPluginType() const = 0;
  virtual char const* getPluginVersion() const = 0;
  virtual void setPluginNamespace(char const* pluginNamespace) = 0;
  virtual char const* getPluginNamespace() const = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual Dims getOutputDimensions(int32_t index, Dims const* inputs, int32_t nbInputs) = 0;
  virtual bool supportsFormat(DataType type, PluginFormat format) const = 0;
  virtual void configureWithFormat(Dims const* inputs, int32_t nbInputs, Dims const* outputs,
                                   int32_t nbOutputs, DataType type, PluginFormat format,
                                   int32_t maxBatchSize) = 0;
  virtual int32_t initialize() = 0;
  virtual void terminate() = 0;
  virtual size_t getWorkspaceSize(int32_t maxBatchSize) const = 0;
  /// Override either this or the next, which is release 7's.
  virtual int32_t enqueue(int32_t batchSize, void const* const* inputs, void* const* outputs,
                          void* workspace, cudaStream_t stream) {
    return enqueue(batchSize, inputs, const_cast<void**>(outputs), workspace, stream);
  }
  virtual int32_t enqueue(int32_t, void const* const*, void**, void*, cudaStream_t) { return -1; }
  virtual size_t getSerializationSize() const = 0;
  virtual void serialize(void* buffer) const = 0;
  virtual void destroy() = 0;
  virtual IPluginV2* clone() const = 0;

  /// Null, unless this is a standard plugin, which becomes Quench's own operators.
  virtual PluginFieldCollection const* getStandardFields() const { return nullptr; }
  QUENCH_LOCAL virtual Dims64 getOutputDimensions64(int32_t index, Dims64 const* inputs,
                                                    int32_t nbInputs) {
    return quench_abi::wide(
        getOutputDimensions(index, quench_abi::own(inputs, nbInputs).data(), nbInputs));
  }
  QUENCH_LOCAL virtual void configure64(quench_abi::DynamicDesc64 const* in, int32_t nbInputs,
                                        quench_abi::DynamicDesc64 const* out, int32_t nbOutputs,
                                        int32_t maxBatchSize) {
    configureWithFormat(dimsOf(in, nbInputs).data(), nbInputs, dimsOf(out, nbOutputs).data(),
                        nbOutputs, out->desc.type, PluginFormat::kLINEAR, maxBatchSize);
  }
  QUENCH_LOCAL virtual bool supports64(int32_t position, quench_abi::Desc64 const* inOut, int32_t,
                                       int32_t) {
    // Only floats are negotiated, and they have one type throughout.
    DataType const type = inOut[position].type;
    if (type != DataType::kFLOAT && type != DataType::kHALF) return true;
    for (int32_t i = 0; i < position; ++i) {
      bool const isFloat = inOut[i].type == DataType::kFLOAT || inOut[i].type == DataType::kHALF;
      if (isFloat && inOut[i].type != type) return false;
    }
    return supportsFormat(type, PluginFormat::kLINEAR);
  }

 protected:
  QUENCH_LOCAL static std::vector<Dims> dimsOf(quench_abi::DynamicDesc64 const* list,
                                               int32_t count) {
    std::vector<Dims> dims;
    for (int32_t i = 0; i < count; ++i) dims.push_back(quench_abi::own(list[i].desc.dims));
    return dims;
  }
};

class IPluginV2Ext : public IPluginV2 {
 public:
  int32_t getTensorRTVersion() const override {
    return quench_abi::version_of(PluginVersion::kV2_EXT);
  }
  virtual DataType getOutputDataType(int32_t index, DataType const* inputTypes,
                                     int32_t nbInputs) const = 0;
  virtual bool isOutputBroadcastAcrossBatch(int32_t, bool const*, int32_t) const { return false; }
  virtual bool canBroadcastInputAcrossBatch(int32_t) const { return false; }
  virtual void configurePlugin(Dims const*, int32_t, Dims const*, int32_t, DataType const*,
                               DataType const*, bool const*, bool const*, PluginFormat, int32_t) {}
  virtual void attachToContext(cudnnContext*, cublasContext*, IGpuAllocator*) {}
  virtual void detachFromContext() {}
  IPluginV2Ext* clone() const override = 0;

  void configureWithFormat(Dims const*, int32_t, Dims const*, int32_t, DataType, PluginFormat,
                           int32_t) override {}
  QUENCH_LOCAL void configure64(quench_abi::DynamicDesc64 const* in, int32_t nbInputs,
                                quench_abi::DynamicDesc64 const* out, int32_t nbOutputs,
                                int32_t maxBatchSize) override {
    std::vector<DataType> types;
    for (int32_t i = 0; i < nbInputs; ++i) types.push_back(in[i].desc.type);
    for (int32_t i = 0; i < nbOutputs; ++i) types.push_back(out[i].desc.type);
    std::vector<char> const zeros(types.size());
    bool const* const isBroadcast = reinterpret_cast<bool const*>(zeros.data());
    configurePlugin(dimsOf(in, nbInputs).data(), nbInputs, dimsOf(out, nbOutputs).data(), nbOutputs,
                    types.data(), types.data() + nbInputs, isBroadcast, isBroadcast,
                    PluginFormat::kLINEAR, maxBatchSize);
  }
};

class IPluginV2IOExt : public IPluginV2Ext {
 public:
  int32_t getTensorRTVersion() const override {
    return quench_abi::version_of(PluginVersion::kV2_IOEXT);
  }
  using IPluginV2Ext::configurePlugin;
  virtual void configurePlugin(PluginTensorDesc const* in, int32_t nbInputs,
                               PluginTensorDesc const* out, int32_t nbOutputs) = 0;
  virtual bool supportsFormatCombination(int32_t position, PluginTensorDesc const* inOut,
                                         int32_t nbInputs, int32_t nbOutputs) const = 0;

  bool supportsFormat(DataType, PluginFormat) const override { return false; }
  QUENCH_LOCAL void configure64(quench_abi::DynamicDesc64 const* in, int32_t nbInputs,
                                quench_abi::DynamicDesc64 const* out, int32_t nbOutputs,
                                int32_t) override {
    std::vector<PluginTensorDesc> all;
    for (int32_t i = 0; i < nbInputs; ++i) all.push_back(quench_abi::own(in[i].desc));
    for (int32_t i = 0; i < nbOutputs; ++i) all.push_back(quench_abi::own(out[i].desc));
    configurePlugin(all.data(), nbInputs, all.data() + nbInputs, nbOutputs);
  }
  QUENCH_LOCAL bool supports64(int32_t position, quench_abi::Desc64 const* inOut, int32_t nbInputs,
                               int32_t nbOutputs) override {
    return supportsFormatCombination(position, quench_abi::own(inOut, nbInputs + nbOutputs).data(),
                                     nbInputs, nbOutputs);
  }
};

class IPluginV2DynamicExt : public IPluginV2Ext {
 public:
  static constexpr int32_t kFORMAT_COMBINATION_LIMIT = 100;

  int32_t getTensorRTVersion() const override {
    return quench_abi::version_of(PluginVersion::kV2_DYNAMICEXT);
  }
  using IPluginV2Ext::configurePlugin;
  using IPluginV2Ext::enqueue;
  IPluginV2DynamicExt* clone() const override = 0;
  virtual DimsExprs getOutputDimensions(int32_t index, DimsExprs const* inputs, int32_t nbInputs,
                                        IExprBuilder& builder) = 0;
  virtual bool supportsFormatCombination(int32_t position, PluginTensorDesc const* inOut,
                                         int32_t nbInputs, int32_t nbOutputs) = 0;
  virtual void configurePlugin(DynamicPluginTensorDesc const* in, int32_t nbInputs,
                               DynamicPluginTensorDesc const* out, int32_t nbOutputs) = 0;
  virtual size_t getWorkspaceSize(PluginTensorDesc const* in, int32_t nbInputs,
                                  PluginTensorDesc const* out, int32_t nbOutputs) const = 0;
  virtual int32_t enqueue(PluginTensorDesc const* in, PluginTensorDesc const* out,
                          void const* const* inputs, void* const* outputs, void* workspace,
                          cudaStream_t stream) = 0;

  Dims getOutputDimensions(int32_t, Dims const*, int32_t) override { return Dims{-1, {}}; }
  bool supportsFormat(DataType, PluginFormat) const override { return false; }
  size_t getWorkspaceSize(int32_t) const override { return 0; }
  QUENCH_LOCAL void configure64(quench_abi::DynamicDesc64 const* in, int32_t nbInputs,
                                quench_abi::DynamicDesc64 const* out, int32_t nbOutputs,
                                int32_t) override {
    configurePlugin(quench_abi::own(in, nbInputs).data(), nbInputs,
                    quench_abi::own(out, nbOutputs).data(), nbOutputs);
  }
  QUENCH_LOCAL bool supports64(int32_t position, quench_abi::Desc64 const* inOut, int32_t nbInputs,
                               int32_t nbOutputs) override {
    return supportsFormatCombination(position, quench_abi::own(inOut, nbInputs + nbOutputs).data(),
                                     nbInputs, nbOutputs);
  }
  QUENCH_LOCAL virtual size_t getWorkspaceSize64(quench_abi::Desc64 const* inOut, int32_t nbInputs,
                                                 int32_t nbOutputs) const {
    std::vector<PluginTensorDesc> const all = quench_abi::own(inOut, nbInputs + nbOutputs);
    return getWorkspaceSize(all.data(), nbInputs, all.data() + nbInputs, nbOutputs);
  }
  QUENCH_LOCAL virtual int32_t enqueue64(quench_abi::Desc64 const* inOut, int32_t nbInputs,
                                         int32_t nbOutputs, void const* const* inputs,
                                         void* const* outputs, void* workspace,
                                         cudaStream_t stream) {
    std::vector<PluginTensorDesc> const all = quench_abi::own(inOut, nbInputs + nbOutputs);
    return enqueue(all.data(), all.data() + nbInputs, inputs, outputs, workspace, stream);
  }
};

class IPluginCreatorInterface : public IVersionedInterface {};

class IPluginCreator : public IPluginCreatorInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V1", 1, 0}; }
  virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
  virtual char const* getPluginName() const = 0;
  virtual char const* getPluginVersion() const = 0;
  virtual void setPluginNamespace(char const* pluginNamespace) = 0;
  virtual char const* getPluginNamespace() const = 0;
  virtual PluginFieldCollection const* getFieldNames() = 0;
  virtual IPluginV2* createPlugin(char const* name, PluginFieldCollection const* fields) = 0;
  virtual IPluginV2* deserializePlugin(char const* name, void const* data, size_t length) = 0;
};

// V3

class IPluginV3;
class IPluginResource;

#if NV_TENSORRT_MAJOR >= 10
class IPluginCapability : public IVersionedInterface {};

/// What plugins share, through the registry.
class IPluginResource : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"IPluginResource", 1, 0}; }
  virtual int32_t release() = 0;
  virtual IPluginResource* clone() = 0;
};

class IPluginResourceContext {
 public:
  virtual ~IPluginResourceContext() = default;
  virtual IGpuAllocator* getGpuAllocator() const noexcept { return nullptr; }
  virtual IErrorRecorder* getErrorRecorder() const noexcept { return nullptr; }
};

class IPluginV3 : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType type) = 0;
  virtual IPluginV3* clone() = 0;
};

class IPluginV3OneCore : public IPluginCapability {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual char const* getPluginName() const = 0;
  virtual char const* getPluginVersion() const = 0;
  virtual char const* getPluginNamespace() const = 0;
};

class IPluginV3OneBuild : public IPluginCapability {
 public:
  static constexpr int32_t kDEFAULT_FORMAT_COMBINATION_LIMIT = 100;

  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t getNbOutputs() const = 0;
  virtual int32_t getOutputDataTypes(DataType* outputTypes, int32_t nbOutputs,
                                     DataType const* inputTypes, int32_t nbInputs) const = 0;
  virtual int32_t getOutputShapes(DimsExprs const* inputs, int32_t nbInputs,
                                  DimsExprs const* shapeInputs, int32_t nbShapeInputs,
                                  DimsExprs* outputs, int32_t nbOutputs, IExprBuilder& builder) = 0;
  virtual bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const* inOut,
                                         int32_t nbInputs, int32_t nbOutputs) = 0;
  virtual int32_t configurePlugin(DynamicPluginTensorDesc const* in, int32_t nbInputs,
                                  DynamicPluginTensorDesc const* out, int32_t nbOutputs) = 0;
  virtual size_t getWorkspaceSize(DynamicPluginTensorDesc const*, int32_t,
                                  DynamicPluginTensorDesc const*, int32_t) const {
    return 0;
  }
  virtual int32_t getNbTactics() { return 0; }
  virtual int32_t getValidTactics(int32_t*, int32_t) { return 0; }
  virtual char const* getTimingCacheID() { return nullptr; }
  virtual int32_t getFormatCombinationLimit() { return kDEFAULT_FORMAT_COMBINATION_LIMIT; }
  virtual char const* getMetadataString() { return nullptr; }
};

class IPluginV3OneBuildV2 : public IPluginV3OneBuild {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 2, 0}; }
  virtual int32_t getAliasedInput(int32_t) { return -1; }
};

class IPluginV3OneRuntime : public IPluginCapability {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
  virtual int32_t setTactic(int32_t) { return 0; }
  virtual int32_t onShapeChange(PluginTensorDesc const* in, int32_t nbInputs,
                                PluginTensorDesc const* out, int32_t nbOutputs) = 0;
  virtual int32_t enqueue(PluginTensorDesc const* in, PluginTensorDesc const* out,
                          void const* const* inputs, void* const* outputs, void* workspace,
                          cudaStream_t stream) = 0;
  virtual IPluginV3* attachToContext(IPluginResourceContext* context) = 0;
  virtual PluginFieldCollection const* getFieldsToSerialize() = 0;
};

class IPluginCreatorV3One : public IPluginCreatorInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
  virtual char const* getPluginName() const = 0;
  virtual char const* getPluginVersion() const = 0;
  virtual char const* getPluginNamespace() const = 0;
  virtual PluginFieldCollection const* getFieldNames() = 0;
  virtual IPluginV3* createPlugin(char const* name, PluginFieldCollection const* fields,
                                  TensorRTPhase phase) = 0;
};
#endif

/// A process has one, which C++, Python and trtexec share. It does not own the creators.
class IPluginRegistry {
 public:
  using PluginLibraryHandle = void*;

  /// False if it has one of that name, version and namespace.
  virtual bool registerCreator(IPluginCreatorInterface& creator,
                               char const* pluginNamespace) noexcept = 0;
  virtual bool deregisterCreator(IPluginCreatorInterface const& creator) noexcept = 0;
  virtual IPluginCreatorInterface* getCreator(char const* name, char const* version,
                                              char const* pluginNamespace = "") noexcept = 0;
  virtual IPluginCreatorInterface* const* getAllCreators(int32_t* count) const noexcept = 0;
  // These two know only the V2 family.
  virtual IPluginCreator* getPluginCreator(char const* name, char const* version,
                                           char const* pluginNamespace = "") noexcept = 0;
  virtual IPluginCreator* const* getPluginCreatorList(int32_t* count) const noexcept = 0;
  /// Registers what the library's getCreators or getPluginCreators gives.
  virtual PluginLibraryHandle loadLibrary(char const* path) noexcept = 0;
  /// Its code stays loaded, since engines may still use it.
  virtual void deregisterLibrary(PluginLibraryHandle library) noexcept = 0;

  /// Quench's own: where failures and plugins' messages go, and that logger. Null means stderr.
  virtual void setLogger(ILogger* logger) noexcept = 0;
  virtual void forgetLogger(ILogger* logger) noexcept = 0;
  virtual ILogger* getLogger() noexcept = 0;

  /// The resource that is kept under the key, which at first is a clone of the given one.
  virtual IPluginResource* acquirePluginResource(char const* key,
                                                 IPluginResource* resource) noexcept = 0;
  /// Gives 0 on success. The last holder's call releases and deletes the resource.
  virtual int32_t releasePluginResource(char const* key) noexcept = 0;

 protected:
  ~IPluginRegistry() = default;
};

}  // namespace nvinfer1

extern "C" inline nvinfer1::IPluginRegistry* getPluginRegistry() noexcept {
  return quench_nvinfer()->pluginRegistry();
}

extern "C" inline nvinfer1::ILogger* getLogger() noexcept { return quench_nvinfer()->logger(); }

namespace nvinfer1 {

inline IPluginRegistry* getBuilderPluginRegistry(EngineCapability) noexcept {
  return getPluginRegistry();
}

template <typename Creator>
class PluginRegistrar {
 public:
  PluginRegistrar() { getPluginRegistry()->registerCreator(creator_, ""); }
  ~PluginRegistrar() { getPluginRegistry()->deregisterCreator(creator_); }

 private:
  Creator creator_{};
};

}  // namespace nvinfer1

#define REGISTER_TENSORRT_PLUGIN(Creator) \
  static nvinfer1::PluginRegistrar<Creator> pluginRegistrar##Creator {}

// Every plugin hides the overloads of the interfaces that it does not implement.
#ifdef __NVCC_DIAG_PRAGMA_SUPPORT__
#pragma nv_diag_suppress 611, 997
#endif
