// Engines and their execution contexts. A call that fails logs why, and gives null or false.
#pragma once
#pragma GCC system_header

#include "NvInferRuntimePlugin.h"

namespace nvinfer1 {

// clang-format off
enum class OptProfileSelector : int32_t { kMIN, kOPT, kMAX };
enum class ProfilingVerbosity : int32_t {
  kLAYER_NAMES_ONLY, kNONE, kDETAILED, kDEFAULT = kLAYER_NAMES_ONLY, kVERBOSE = kDETAILED
};
enum class LayerInformationFormat : int32_t { kONELINE, kJSON };
enum class ExecutionContextAllocationStrategy : int32_t {
  kSTATIC, kON_PROFILE_CHANGE, kUSER_MANAGED
};
enum class DeviceType : int32_t { kGPU, kDLA };
enum class TacticSource : int32_t {
  kCUBLAS, kCUBLAS_LT, kCUDNN, kEDGE_MASK_CONVOLUTIONS, kJIT_CONVOLUTIONS
};
enum class HardwareCompatibilityLevel : int32_t { kNONE, kAMPERE_PLUS, kSAME_COMPUTE_CAPABILITY };
enum class TempfileControlFlag : int32_t { kALLOW_IN_MEMORY_FILES, kALLOW_TEMPORARY_FILES };
enum class WeightsRole : int32_t { kKERNEL, kBIAS, kSHIFT, kSCALE, kCONSTANT, kANY };
enum class SerializationFlag : int32_t { kEXCLUDE_WEIGHTS, kEXCLUDE_LEAN_RUNTIME, kINCLUDE_REFIT };
enum class SeekPosition : int32_t { kSET, kCUR, kEND };
QUENCH_ENUM_MAX(OptProfileSelector, 3)
QUENCH_ENUM_MAX(TacticSource, 5)
// clang-format on

using SerializationFlags = uint32_t;
using TacticSources = uint32_t;
using TempfileControlFlags = uint32_t;

class IExecutionContext;

namespace quench_abi {

/// An object with an error recorder, which starts as its maker's.
class Reporting : public Owned {
 public:
  virtual void setErrorRecorder(IErrorRecorder* recorder) noexcept = 0;
  virtual IErrorRecorder* getErrorRecorder() const noexcept = 0;
};

}  // namespace quench_abi

/// Accessors for an option that is remembered, and has no effect.
#define QUENCH_INERT_OPTION(Name, Type, initial)                        \
 private:                                                               \
  Type m##Name = initial;                                               \
                                                                        \
 public:                                                                \
  bool set##Name(Type value) noexcept { return m##Name = value, true; } \
  Type get##Name() const noexcept { return m##Name; }

// For programs to implement

class IProfiler {
 public:
  virtual ~IProfiler() = default;
  virtual void reportLayerTime(char const* layerName, float milliseconds) = 0;
};

class IOutputAllocator : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"IOutputAllocator", 1, 0}; }
  virtual void* reallocateOutput(char const*, void*, uint64_t, uint64_t) { return nullptr; }
  virtual void* reallocateOutputAsync(char const* name, void* memory, uint64_t size,
                                      uint64_t alignment, cudaStream_t) {
    return reallocateOutput(name, memory, size, alignment);
  }
  virtual void notifyShape(char const* name, Dims const& dims) = 0;
  virtual void notifyShape64(char const* name, Dims64 const& dims) {
    notifyShape(name, quench_abi::own(dims));
  }
};

class IStreamReader : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"IStreamReader", 1, 0}; }
  virtual int64_t read(void* destination, int64_t bytes) = 0;
};

class IStreamReaderV2 : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"IStreamReaderV2", 1, 0}; }
  virtual int64_t read(void* destination, int64_t bytes, cudaStream_t stream) = 0;
  virtual bool seek(int64_t offset, SeekPosition origin) = 0;
};

// Made by the library. They may be deleted in any order.

class IHostMemory : public quench_abi::Owned {
 public:
  virtual void* data() const noexcept = 0;
  virtual size_t size() const noexcept = 0;
  DataType type() const noexcept { return DataType::kINT8; }
};

class IEngineInspector : public quench_abi::Reporting {
 public:
  // The text lasts until the next call.
  virtual char const* getLayerInformation(int32_t layer,
                                          LayerInformationFormat format) const noexcept = 0;
  virtual char const* getEngineInformation(LayerInformationFormat format) const noexcept = 0;
  QUENCH_INERT_OPTION(ExecutionContext, IExecutionContext const*, nullptr)
};

class IRuntimeConfig : public quench_abi::Owned {
  QUENCH_INERT_OPTION(ExecutionContextAllocationStrategy, ExecutionContextAllocationStrategy, {})
};

class ISerializationConfig : public quench_abi::Owned {
 public:
  bool setFlags(SerializationFlags flags) noexcept { return mFlags = flags, true; }
  SerializationFlags getFlags() const noexcept { return mFlags; }
  bool setFlag(SerializationFlag flag) noexcept { return setFlags(mFlags | bitOf(flag)); }
  bool clearFlag(SerializationFlag flag) noexcept { return setFlags(mFlags & ~bitOf(flag)); }
  bool getFlag(SerializationFlag flag) const noexcept { return (mFlags & bitOf(flag)) != 0; }

 private:
  static uint32_t bitOf(SerializationFlag flag) { return 1U << static_cast<uint32_t>(flag); }
  SerializationFlags mFlags = 0;
};

class ICudaEngine : public quench_abi::Reporting {
 public:
  virtual char const* getName() const noexcept = 0;
  virtual IHostMemory* serialize() const noexcept = 0;
  virtual int32_t getNbLayers() const noexcept = 0;
  virtual int32_t getNbOptimizationProfiles() const noexcept = 0;
  virtual ProfilingVerbosity getProfilingVerbosity() const noexcept = 0;
  virtual bool hasImplicitBatchDimension() const noexcept = 0;
  virtual int32_t getMaxBatchSize() const noexcept = 0;
  virtual IEngineInspector* createEngineInspector() const noexcept = 0;
  virtual bool isRefittable() const noexcept = 0;
  virtual ISerializationConfig* createSerializationConfig() noexcept = 0;
  virtual IHostMemory* serializeWithConfig(ISerializationConfig& config) const noexcept = 0;
  int32_t getNbAuxStreams() const noexcept { return 0; }
  EngineCapability getEngineCapability() const noexcept { return EngineCapability::kSTANDARD; }
  HardwareCompatibilityLevel getHardwareCompatibilityLevel() const noexcept { return {}; }

  // Whatever the strategy, a context allocates what it is not given, on first need.
  virtual IExecutionContext* createExecutionContext(
      ExecutionContextAllocationStrategy strategy = {}) noexcept = 0;
  IExecutionContext* createExecutionContext(IRuntimeConfig*) noexcept {
    return createExecutionContext();
  }
  IExecutionContext* createExecutionContextWithoutDeviceMemory() noexcept {
    return createExecutionContext();
  }
  virtual IRuntimeConfig* createRuntimeConfig() noexcept = 0;

  virtual size_t getDeviceMemorySize() const noexcept = 0;
  virtual size_t getDeviceMemorySizeForProfile(int32_t profile) const noexcept = 0;
  int64_t getDeviceMemorySizeV2() const noexcept { return getDeviceMemorySize(); }
  int64_t getDeviceMemorySizeForProfileV2(int32_t profile) const noexcept {
    return getDeviceMemorySizeForProfile(profile);
  }

  // All weights stay on the device, so none can be streamed.
  int64_t getStreamableWeightsSize() const noexcept { return 0; }
  int64_t getWeightStreamingAutomaticBudget() const noexcept { return 0; }
  int64_t getWeightStreamingScratchMemorySize() const noexcept { return 0; }
  int64_t getMinimumWeightStreamingBudget() const noexcept { return 0; }
  QUENCH_INERT_OPTION(WeightStreamingBudget, int64_t, 0)
  QUENCH_INERT_OPTION(WeightStreamingBudgetV2, int64_t, 0)

  // Tensors, by name

  virtual int32_t getNbIOTensors() const noexcept = 0;
  virtual char const* getIOTensorName(int32_t index) const noexcept = 0;
  virtual TensorIOMode getTensorIOMode(char const* name) const noexcept = 0;
  virtual DataType getTensorDataType(char const* name) const noexcept = 0;
  virtual bool isShapeInferenceIO(char const* name) const noexcept = 0;
  virtual int32_t getTensorBytesPerComponent(char const* name, int32_t = 0) const noexcept = 0;
  virtual Dims64 getTensorShape64(char const* name) const noexcept = 0;
  virtual Dims64 getProfileShape64(char const* name, int32_t profile,
                                   OptProfileSelector corner) const noexcept = 0;
  Dims getTensorShape(char const* name) const noexcept {
    return quench_abi::own(getTensorShape64(name));
  }
  Dims getProfileShape(char const* name, int32_t profile,
                       OptProfileSelector corner) const noexcept {
    return quench_abi::own(getProfileShape64(name, profile, corner));
  }
  TensorLocation getTensorLocation(char const* name) const noexcept {
    return isShapeInferenceIO(name) ? TensorLocation::kHOST : TensorLocation::kDEVICE;
  }
  TensorFormat getTensorFormat(char const*, int32_t = 0) const noexcept { return {}; }
  char const* getTensorFormatDesc(char const*, int32_t = 0) const noexcept {
    return "Row major linear format (kLINEAR)";
  }
  int32_t getTensorVectorizedDim(char const*, int32_t = 0) const noexcept { return -1; }
  int32_t getTensorComponentsPerElement(char const*, int32_t = 0) const noexcept { return 1; }

  // Bindings, of which each profile has one for each tensor

  virtual int32_t getNbBindings() const noexcept = 0;
  virtual int32_t getBindingIndex(char const* name) const noexcept = 0;
  virtual char const* getBindingName(int32_t binding) const noexcept = 0;
  /// Quench's own.
  virtual char const* tensorOf(int32_t binding) const noexcept = 0;
  bool bindingIsInput(int32_t binding) const noexcept {
    return getTensorIOMode(tensorOf(binding)) == TensorIOMode::kINPUT;
  }
  Dims getBindingDimensions(int32_t binding) const noexcept {
    return getTensorShape(tensorOf(binding));
  }
  DataType getBindingDataType(int32_t binding) const noexcept {
    return getTensorDataType(tensorOf(binding));
  }
  Dims getProfileDimensions(int32_t binding, int32_t profile,
                            OptProfileSelector corner) const noexcept {
    return getProfileShape(tensorOf(binding), profile, corner);
  }
  bool isShapeBinding(int32_t binding) const noexcept {
    return isShapeInferenceIO(tensorOf(binding));
  }
  bool isExecutionBinding(int32_t binding) const noexcept { return !isShapeBinding(binding); }
  TensorLocation getLocation(int32_t binding) const noexcept {
    return getTensorLocation(tensorOf(binding));
  }
  int32_t getBindingBytesPerComponent(int32_t binding) const noexcept {
    return getTensorBytesPerComponent(tensorOf(binding));
  }
  TensorFormat getBindingFormat(int32_t) const noexcept { return {}; }
  char const* getBindingFormatDesc(int32_t) const noexcept { return getTensorFormatDesc(""); }
  int32_t getBindingVectorizedDim(int32_t) const noexcept { return -1; }
  int32_t getBindingComponentsPerElement(int32_t) const noexcept { return 1; }
};

/// Used by one thread at a time.
class IExecutionContext : public quench_abi::Reporting {
 public:
  virtual ICudaEngine const& getEngine() const noexcept = 0;
  virtual void setName(char const* name) noexcept = 0;
  virtual char const* getName() const noexcept = 0;
  virtual bool setOptimizationProfile(int32_t profile) noexcept = 0;
  virtual int32_t getOptimizationProfile() const noexcept = 0;
  bool setOptimizationProfileAsync(int32_t profile, cudaStream_t) noexcept {
    return setOptimizationProfile(profile);
  }

  // Shapes

  virtual bool setInputShape64(char const* name, Dims64 const& dims) noexcept = 0;
  virtual Dims64 getTensorShape64(char const* name) const noexcept = 0;
  virtual Dims64 getTensorStrides64(char const* name) const noexcept = 0;
  virtual bool setInputShapeBinding(int32_t binding, int32_t const* values) noexcept = 0;
  virtual bool getShapeBinding(int32_t binding, int32_t* values) const noexcept = 0;
  virtual bool allInputDimensionsSpecified() const noexcept = 0;
  virtual bool allInputShapesSpecified() const noexcept = 0;
  /// Gives how many inputs are still to be set, and the names of the first few; -1 on failure.
  virtual int32_t inferShapes(int32_t capacity, char const** names) noexcept = 0;
  virtual int64_t getMaxOutputSize(char const* name) const noexcept = 0;
  bool setInputShape(char const* name, Dims const& dims) noexcept {
    return setInputShape64(name, quench_abi::wide(dims));
  }
  Dims getTensorShape(char const* name) const noexcept {
    return quench_abi::own(getTensorShape64(name));
  }
  Dims getTensorStrides(char const* name) const noexcept {
    return quench_abi::own(getTensorStrides64(name));
  }
  bool setBindingDimensions(int32_t binding, Dims const& dims) noexcept {
    return setInputShape(getEngine().tensorOf(binding), dims);
  }
  Dims getBindingDimensions(int32_t binding) const noexcept {
    return getTensorShape(getEngine().tensorOf(binding));
  }
  Dims getStrides(int32_t binding) const noexcept {
    return getTensorStrides(getEngine().tensorOf(binding));
  }

  // Memory

  virtual bool setTensorAddress(char const* name, void* memory) noexcept = 0;
  virtual void const* getTensorAddress(char const* name) const noexcept = 0;
  virtual bool setOutputAllocator(char const* name, IOutputAllocator* allocator) noexcept = 0;
  virtual IOutputAllocator* getOutputAllocator(char const* name) const noexcept = 0;
  virtual void setDeviceMemory(void* memory) noexcept = 0;
  virtual void setDeviceMemoryV2(void* memory, int64_t bytes) noexcept = 0;
  virtual size_t updateDeviceMemorySizeForShapes() noexcept = 0;
  bool setInputTensorAddress(char const* name, void const* memory) noexcept {
    return setTensorAddress(name, const_cast<void*>(memory));
  }
  bool setOutputTensorAddress(char const* name, void* memory) noexcept {
    return setTensorAddress(name, memory);
  }
  void* getOutputTensorAddress(char const* name) const noexcept {
    return const_cast<void*>(getTensorAddress(name));
  }

  // Running. Only an engine with an implicit batch heeds `batchSize`.

  virtual bool enqueueV3(cudaStream_t stream) noexcept = 0;
  bool enqueueV2(void* const* bindings, cudaStream_t stream, cudaEvent_t* inputConsumed) noexcept {
    return runBindings({bindings, true, nullptr, &stream, inputConsumed});
  }
  bool enqueue(int32_t batchSize, void* const* bindings, cudaStream_t stream,
               cudaEvent_t* inputConsumed) noexcept {
    return runBindings({bindings, true, &batchSize, &stream, inputConsumed});
  }
  bool executeV2(void* const* bindings) noexcept {
    return runBindings({bindings, NV_TENSORRT_MAJOR < 10, nullptr, nullptr, nullptr});
  }
  bool execute(int32_t batchSize, void* const* bindings) noexcept {
    return runBindings({bindings, true, &batchSize, nullptr, nullptr});
  }

  virtual void setProfiler(IProfiler* profiler) noexcept = 0;
  virtual IProfiler* getProfiler() const noexcept = 0;
  virtual void setEnqueueEmitsProfile(bool emits) noexcept = 0;
  virtual bool getEnqueueEmitsProfile() const noexcept = 0;
  virtual bool reportToProfiler() const noexcept = 0;
  virtual void setDebugSync(bool waits) noexcept = 0;
  virtual bool getDebugSync() const noexcept = 0;

  void setAuxStreams(cudaStream_t*, int32_t) noexcept {}
  QUENCH_INERT_OPTION(NvtxVerbosity, ProfilingVerbosity, {})
  QUENCH_INERT_OPTION(PersistentCacheLimit, size_t, 0)

 protected:
  struct Bindings {
    void* const* addresses;
    bool areByProfile;  ///< Whether each profile has its own stretch of them, as in release 8.
    int32_t const* batchSize;
    cudaStream_t const* stream;  ///< Without one, the run waits.
    cudaEvent_t* inputConsumed;
  };
  virtual bool runBindings(Bindings const& run) noexcept = 0;

 public:
  /// It is recorded at the end of each run, when the inputs may be overwritten.
  virtual bool setInputConsumedEvent(cudaEvent_t event) noexcept = 0;
  virtual cudaEvent_t getInputConsumedEvent() const noexcept = 0;
};

class IRuntime : public quench_abi::Reporting {
 public:
  virtual ICudaEngine* deserializeCudaEngine(void const* plan, size_t size) noexcept = 0;
  virtual ICudaEngine* deserializeCudaEngine(IStreamReader& reader) noexcept = 0;
  virtual ICudaEngine* deserializeCudaEngine(IStreamReaderV2& reader) noexcept = 0;
  ICudaEngine* deserializeCudaEngine(void const* plan, size_t size, std::nullptr_t) noexcept {
    return deserializeCudaEngine(plan, size);
  }
  /// Whether a plan's machine code may run. Otherwise its kernels are compiled or found in the
  /// cache.
  virtual void setEngineHostCodeAllowed(bool allowed) noexcept = 0;
  virtual bool getEngineHostCodeAllowed() const noexcept = 0;
  /// For the engines that it opens from now on. Null restores the default.
  virtual void setGpuAllocator(IGpuAllocator* allocator) noexcept = 0;
  virtual ILogger* getLogger() const noexcept = 0;
  IPluginRegistry& getPluginRegistry() noexcept { return *::getPluginRegistry(); }

  int32_t getNbDLACores() const noexcept { return 0; }
  void setTemporaryDirectory(char const*) noexcept {}
  QUENCH_INERT_OPTION(DLACore, int32_t, -1)
  QUENCH_INERT_OPTION(MaxThreads, int32_t, 1)
  QUENCH_INERT_OPTION(TempfileControlFlags, TempfileControlFlags, 3)
};

inline IRuntime* createInferRuntime(ILogger& logger) noexcept {
  return quench_nvinfer()->createRuntime(&logger);
}

/// Weights that are set stay borrowed until they are unset, and every refit reads them.
class IRefitter : public quench_abi::Reporting {
 public:
  // These fill up to `size` places, and give the whole count. Only a stripped plan misses any.
  virtual int32_t getAll(int32_t size, char const** layers, WeightsRole* roles) noexcept = 0;
  virtual int32_t getMissing(int32_t size, char const** layers, WeightsRole* roles) noexcept = 0;
  virtual int32_t getAllWeights(int32_t size, char const** names) noexcept = 0;
  virtual int32_t getMissingWeights(int32_t size, char const** names) noexcept = 0;

  virtual bool setWeights(char const* layer, WeightsRole role, Weights weights) noexcept = 0;
  virtual bool setNamedWeights(char const* name, Weights weights,
                               TensorLocation location = TensorLocation::kHOST) noexcept = 0;
  virtual bool unsetNamedWeights(char const* name) noexcept = 0;
  virtual Weights getNamedWeights(char const* name) const noexcept = 0;
  virtual TensorLocation getWeightsLocation(char const* name) const noexcept = 0;
  virtual Weights getWeightsPrototype(char const* name) const noexcept = 0;

  // Both have finished when they return.
  virtual bool refitCudaEngine() noexcept = 0;
  virtual bool refitCudaEngineAsync(cudaStream_t stream) noexcept = 0;

  virtual ILogger* getLogger() const noexcept = 0;
  QUENCH_INERT_OPTION(WeightsValidation, bool, true)
  QUENCH_INERT_OPTION(MaxThreads, int32_t, 1)
};

inline IRefitter* createInferRefitter(ICudaEngine& engine, ILogger& logger) noexcept {
  return quench_nvinfer()->createRefitter(&engine, &logger);
}

}  // namespace nvinfer1
