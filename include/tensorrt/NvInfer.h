// TensorRT's C++ interface, on Quench: networks and the builder. See docs/tensorrt-cpp.md.
#pragma once
#pragma GCC system_header

#include "NvInferLayers.h"

namespace nvinfer1 {

// Flags have the numbers of release 10, whatever the release.
// clang-format off
enum class BuilderFlag : int32_t {
  kDEBUG = 2, kGPU_FALLBACK, kREFIT, kDISABLE_TIMING_CACHE, kTF32, kSPARSE_WEIGHTS, kSAFETY_SCOPE,
  kDIRECT_IO = 11, kVERSION_COMPATIBLE = 13, kEXCLUDE_LEAN_RUNTIME,
  kERROR_ON_TIMING_CACHE_MISS = 16, kDISABLE_COMPILATION_CACHE = 18, kSTRIP_PLAN, kREFIT_IDENTICAL,
  kWEIGHT_STREAMING, kREFIT_INDIVIDUAL = 23, kSTRICT_NANS, kMONITOR_MEMORY,
  kEDITABLE_TIMING_CACHE = 27, kDISTRIBUTIVE_INDEPENDENCE,
#if NV_TENSORRT_MAJOR < 11
  kFP16 = 0, kINT8, kOBEY_PRECISION_CONSTRAINTS = 9, kPREFER_PRECISION_CONSTRAINTS,
  kREJECT_EMPTY_ALGORITHMS = 12, kFP8 = 15, kBF16 = 17, kWEIGHTLESS = kSTRIP_PLAN, kINT4 = 22,
  kFP4 = 26, kENABLE_TACTIC_HEURISTIC = 30, kSTRICT_TYPES
#endif
};
enum class NetworkDefinitionCreationFlag : int32_t {
  kSTRONGLY_TYPED = 1, kPREFER_JIT_PYTHON_PLUGINS, kPREFER_AOT_PYTHON_PLUGINS,
#if NV_TENSORRT_MAJOR < 11
  kEXPLICIT_BATCH = 0, kEXPLICIT_PRECISION = 30
#endif
};
enum class MemoryPoolType : int32_t {
  kWORKSPACE, kDLA_MANAGED_SRAM, kDLA_LOCAL_DRAM, kDLA_GLOBAL_DRAM, kTACTIC_DRAM,
  kTACTIC_SHARED_MEMORY
};
enum class PreviewFeature : int32_t {
  kPROFILE_SHARING_0806, kALIASED_PLUGIN_IO_10_03, kRUNTIME_ACTIVATION_RESIZE_10_10,
  kFASTER_DYNAMIC_SHAPES_0805 = 30, kDISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805
};
enum class CalibrationAlgoType : int32_t {
  kLEGACY_CALIBRATION, kENTROPY_CALIBRATION, kENTROPY_CALIBRATION_2, kMINMAX_CALIBRATION
};
enum class QuantizationFlag : int32_t { kCALIBRATE_BEFORE_FUSION };
enum class RuntimePlatform : int32_t { kSAME_AS_BUILD, kWINDOWS_AMD64 };
enum class TilingOptimizationLevel : int32_t { kNONE, kFAST, kMODERATE, kFULL };
// clang-format on

using BuilderFlags = uint32_t;
using NetworkDefinitionCreationFlags = uint32_t;
using QuantizationFlags = uint32_t;

// For programs to implement

class IInt8Calibrator : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"IInt8Calibrator", 1, 0}; }
  virtual int32_t getBatchSize() const = 0;
  virtual bool getBatch(void* bindings[], char const* names[], int32_t count) = 0;
  virtual void const* readCalibrationCache(size_t& length) = 0;
  virtual void writeCalibrationCache(void const* cache, size_t length) = 0;
  virtual CalibrationAlgoType getAlgorithm() = 0;
};

class IInt8EntropyCalibrator : public IInt8Calibrator {
 public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION; }
};

class IInt8EntropyCalibrator2 : public IInt8Calibrator {
 public:
  CalibrationAlgoType getAlgorithm() override {
    return CalibrationAlgoType::kENTROPY_CALIBRATION_2;
  }
};

class IInt8MinMaxCalibrator : public IInt8Calibrator {
 public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kMINMAX_CALIBRATION; }
};

class IInt8LegacyCalibrator : public IInt8Calibrator {
 public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kLEGACY_CALIBRATION; }
  virtual double getQuantile() const = 0;
  virtual double getRegressionCutoff() const = 0;
  virtual void const* readHistogramCache(size_t& length) = 0;
  virtual void writeHistogramCache(void const* cache, size_t length) = 0;
};

class IProgressMonitor : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"IProgressMonitor", 1, 0}; }
  virtual void phaseStart(char const* phase, char const* parent, int32_t steps) = 0;
  /// False cancels the build.
  virtual bool stepComplete(char const* phase, int32_t step) = 0;
  virtual void phaseFinish(char const* phase) = 0;
};

class IStreamWriter : public IVersionedInterface {
 public:
  InterfaceInfo getInterfaceInfo() const override { return {"IStreamWriter", 1, 0}; }
  /// Gives how many it has taken.
  virtual int64_t write(void const* data, int64_t bytes) = 0;
};

// Made by the library. They may be deleted in any order.

class INetworkDefinition : public quench_abi::Reporting, public quench_abi::Scope {
 public:
  virtual NetworkDefinitionCreationFlags getFlags() const noexcept = 0;
  bool getFlag(NetworkDefinitionCreationFlag flag) const noexcept {
    return (getFlags() >> static_cast<uint32_t>(flag) & 1U) != 0;
  }
  virtual bool hasImplicitBatchDimension() const noexcept = 0;
  bool hasExplicitPrecision() const noexcept { return false; }

  virtual int32_t getNbInputs() const noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual int32_t getNbLayers() const noexcept = 0;
  virtual ITensor* getInput(int32_t index) const noexcept = 0;
  virtual ITensor* getOutput(int32_t index) const noexcept = 0;
  virtual ILayer* getLayer(int32_t index) const noexcept = 0;
  virtual void markOutput(ITensor& tensor) noexcept = 0;
  virtual void unmarkOutput(ITensor& tensor) noexcept = 0;
  virtual bool markOutputForShapes(ITensor& tensor) noexcept = 0;
  virtual bool unmarkOutputForShapes(ITensor& tensor) noexcept = 0;
  virtual void removeTensor(ITensor& tensor) noexcept = 0;

  virtual bool setWeightsName(Weights weights, char const* name) noexcept = 0;
  virtual bool markWeightsRefittable(char const* name) noexcept = 0;
  virtual bool unmarkWeightsRefittable(char const* name) noexcept = 0;
  virtual bool areWeightsMarkedRefittable(char const* name) const noexcept = 0;

  virtual ITensor* addInput64(char const* name, DataType type, Dims64 const& shape) noexcept = 0;
  ITensor* addInput(char const* name, DataType type, Dims const& shape) noexcept {
    return addInput64(name, type, quench_abi::wide(shape));
  }
  virtual ILoop* addLoop() noexcept = 0;
  virtual IIfConditional* addIfConditional() noexcept = 0;
  // These keep a clone of the plugin.
  virtual IPluginV2Layer* addPluginV2(ITensor* const* inputs, int32_t nbInputs,
                                      IPluginV2& plugin) noexcept = 0;
  virtual IPluginV3Layer* addPluginV3(ITensor* const* inputs, int32_t nbInputs,
                                      ITensor* const* shapeInputs, int32_t nbShapeInputs,
                                      IPluginV3& plugin) noexcept = 0;

  // Element by element

  IActivationLayer* addActivation(ITensor& x, ActivationType type) noexcept {
    return add<IActivationLayer>({&x}, {{"operation", type}});
  }
  IUnaryLayer* addUnary(ITensor& x, UnaryOperation op) noexcept {
    return add<IUnaryLayer>({&x}, {{"operation", op}});
  }
  IElementWiseLayer* addElementWise(ITensor& a, ITensor& b, ElementWiseOperation op) noexcept {
    return add<IElementWiseLayer>({&a, &b}, {{"operation", op}});
  }
  ISelectLayer* addSelect(ITensor& condition, ITensor& a, ITensor& b) noexcept {
    return add<ISelectLayer>({&condition, &a, &b});
  }
  IParametricReLULayer* addParametricReLU(ITensor& x, ITensor& slopes) noexcept {
    return add<IParametricReLULayer>({&x, &slopes});
  }
  IScaleLayer* addScale(ITensor& x, ScaleMode mode, Weights shift, Weights scale,
                        Weights power) noexcept {
    return add<IScaleLayer>({&x},
                            {{"mode", mode}, {"bias", shift}, {"kernel", scale}, {"power", power}});
  }
  IScaleLayer* addScaleNd(ITensor& x, ScaleMode mode, Weights shift, Weights scale, Weights power,
                          int32_t axis) noexcept {
    return add<IScaleLayer>(
        {&x},
        {{"mode", mode}, {"bias", shift}, {"kernel", scale}, {"power", power}, {"axis", axis}});
  }
  IIdentityLayer* addIdentity(ITensor& x) noexcept { return add<IIdentityLayer>({&x}); }
  ICastLayer* addCast(ITensor& x, DataType type) noexcept {
    return add<ICastLayer>({&x}, {{"to_type", type}});
  }
  IQuantizeLayer* addQuantize(ITensor& x, ITensor& scale) noexcept {
    return add<IQuantizeLayer>({&x, &scale});
  }
  IQuantizeLayer* addQuantize(ITensor& x, ITensor& scale, DataType type) noexcept {
    return add<IQuantizeLayer>({&x, &scale}, {{"to_type", type}});
  }
  IDequantizeLayer* addDequantize(ITensor& x, ITensor& scale) noexcept {
    return add<IDequantizeLayer>({&x, &scale});
  }
  IDequantizeLayer* addDequantize(ITensor& x, ITensor& scale, DataType type) noexcept {
    return add<IDequantizeLayer>({&x, &scale}, {{"to_type", type}});
  }

  // Windows and products

  IConvolutionLayer* addConvolutionNd(ITensor& x, int64_t count, Dims const& window, Weights kernel,
                                      Weights bias) noexcept {
    return add<IConvolutionLayer>(
        {&x}, {{"count", count}, {"window", window}, {"kernel", kernel}, {"bias", bias}});
  }
  IConvolutionLayer* addConvolution(ITensor& x, int64_t count, DimsHW window, Weights kernel,
                                    Weights bias) noexcept {
    return addConvolutionNd(x, count, window, kernel, bias);
  }
  IDeconvolutionLayer* addDeconvolutionNd(ITensor& x, int64_t count, Dims const& window,
                                          Weights kernel, Weights bias) noexcept {
    return add<IDeconvolutionLayer>(
        {&x}, {{"count", count}, {"window", window}, {"kernel", kernel}, {"bias", bias}});
  }
  IDeconvolutionLayer* addDeconvolution(ITensor& x, int64_t count, DimsHW window, Weights kernel,
                                        Weights bias) noexcept {
    return addDeconvolutionNd(x, count, window, kernel, bias);
  }
  IPoolingLayer* addPoolingNd(ITensor& x, PoolingType type, Dims const& window) noexcept {
    return add<IPoolingLayer>({&x}, {{"operation", type}, {"window", window}});
  }
  IPoolingLayer* addPooling(ITensor& x, PoolingType type, DimsHW window) noexcept {
    return addPoolingNd(x, type, window);
  }
  ILRNLayer* addLRN(ITensor& x, int64_t window, float alpha, float beta, float k) noexcept {
    return add<ILRNLayer>({&x},
                          {{"count", window}, {"alpha", alpha}, {"beta", beta}, {"lrn_bias", k}});
  }
  IFullyConnectedLayer* addFullyConnected(ITensor& x, int32_t count, Weights kernel,
                                          Weights bias) noexcept {
    return add<IFullyConnectedLayer>({&x}, {{"count", count}, {"kernel", kernel}, {"bias", bias}});
  }
  IMatrixMultiplyLayer* addMatrixMultiply(ITensor& a, MatrixOperation opA, ITensor& b,
                                          MatrixOperation opB) noexcept {
    return add<IMatrixMultiplyLayer>({&a, &b}, {{"operation", opA}, {"second_operation", opB}});
  }
  IEinsumLayer* addEinsum(ITensor* const* inputs, int32_t count, char const* equation) noexcept {
    return add<IEinsumLayer>(inputs, count, {{"equation", equation}});
  }

  // Attention

  IAttention* addAttentionV2(ITensor& query, ITensor& key, ITensor& value,
                             AttentionNormalizationOp op, CausalMaskKind causal) noexcept {
    return add<IAttention>({&query, &key, &value}, {{"operation", op}, {"mode", causal}});
  }
  IAttention* addAttention(ITensor& query, ITensor& key, ITensor& value,
                           AttentionNormalizationOp op, bool isCausal) noexcept {
    return addAttentionV2(query, key, value, op, static_cast<CausalMaskKind>(isCausal));
  }
  IRotaryEmbeddingLayer* addRotaryEmbedding(ITensor& x, ITensor& cosines, ITensor& sines,
                                            bool interleaved, int32_t depth) noexcept {
    return add<IRotaryEmbeddingLayer>({&x, &cosines, &sines},
                                      {{"interleaved", interleaved}, {"count", depth}});
  }
  IKVCacheUpdateLayer* addKVCacheUpdate(ITensor& cache, ITensor& update, ITensor& starts,
                                        KVCacheMode mode) noexcept {
    return add<IKVCacheUpdateLayer>({&cache, &update, &starts}, {{"mode", mode}});
  }

  // Along axes

  IReduceLayer* addReduce(ITensor& x, ReduceOperation op, uint32_t axes, bool keepsAxes) noexcept {
    return add<IReduceLayer>({&x},
                             {{"operation", op}, {"axis_mask", axes}, {"keeps_axes", keepsAxes}});
  }
  ISoftMaxLayer* addSoftMax(ITensor& x) noexcept { return add<ISoftMaxLayer>({&x}); }
  INormalizationLayer* addNormalization(ITensor& x, ITensor& scale, ITensor& bias,
                                        uint32_t axes) noexcept {
    return add<INormalizationLayer>({&x, &scale, &bias}, {{"axis_mask", axes}});
  }
  INormalizationLayer* addNormalizationV2(ITensor& x, ITensor& scale, ITensor& bias,
                                          uint32_t axes) noexcept {
    return addNormalization(x, scale, bias, axes);
  }
  ICumulativeLayer* addCumulative(ITensor& x, ITensor& axis, CumulativeOperation op, bool exclusive,
                                  bool reverse) noexcept {
    return add<ICumulativeLayer>(
        {&x, &axis}, {{"operation", op}, {"exclusive", exclusive}, {"reverse", reverse}});
  }
  ITopKLayer* addTopK(ITensor& x, TopKOperation op, int32_t k, uint32_t axes,
                      DataType indices = DataType::kINT32) noexcept {
    return add<ITopKLayer>(
        {&x}, {{"operation", op}, {"count", k}, {"axis_mask", axes}, {"to_type", indices}});
  }
  INMSLayer* addNMS(ITensor& boxes, ITensor& scores, ITensor& mostPerClass,
                    DataType indices = DataType::kINT32) noexcept {
    return add<INMSLayer>({&boxes, &scores, &mostPerClass}, {{"to_type", indices}});
  }

  // Shapes

  IConstantLayer* addConstant(Dims const& shape, Weights weights) noexcept {
    return add<IConstantLayer>({}, {{"shape", shape}, {"kernel", weights}});
  }
  IFillLayer* addFill(Dims const& shape, FillOperation op) noexcept {
    return add<IFillLayer>({}, {{"shape", shape}, {"operation", op}});
  }
  IFillLayer* addFill(Dims const& shape, FillOperation op, DataType type) noexcept {
    return add<IFillLayer>({}, {{"shape", shape}, {"operation", op}, {"to_type", type}});
  }
  IShapeLayer* addShape(ITensor& x) noexcept { return add<IShapeLayer>({&x}); }
  IAssertionLayer* addAssertion(ITensor& condition, char const* message) noexcept {
    return add<IAssertionLayer>({&condition}, {{"message", message}});
  }
  IShuffleLayer* addShuffle(ITensor& x) noexcept { return add<IShuffleLayer>({&x}); }
  ISqueezeLayer* addSqueeze(ITensor& x, ITensor& axes) noexcept {
    return add<ISqueezeLayer>({&x, &axes});
  }
  IUnsqueezeLayer* addUnsqueeze(ITensor& x, ITensor& axes) noexcept {
    return add<IUnsqueezeLayer>({&x, &axes});
  }
  IConcatenationLayer* addConcatenation(ITensor* const* inputs, int32_t count) noexcept {
    return add<IConcatenationLayer>(inputs, count, {});
  }
  IPaddingLayer* addPaddingNd(ITensor& x, Dims const& before, Dims const& after) noexcept {
    return add<IPaddingLayer>({&x}, {{"pre_padding", before}, {"post_padding", after}});
  }
  IPaddingLayer* addPadding(ITensor& x, DimsHW before, DimsHW after) noexcept {
    return addPaddingNd(x, before, after);
  }
  IResizeLayer* addResize(ITensor& x) noexcept { return add<IResizeLayer>({&x}); }

  // By position

  ISliceLayer* addSlice(ITensor& x, Dims const& start, Dims const& shape,
                        Dims const& strides) noexcept {
    return add<ISliceLayer>({&x}, {{"start", start}, {"shape", shape}, {"strides", strides}});
  }
  IGatherLayer* addGather(ITensor& x, ITensor& indices, int32_t axis) noexcept {
    return add<IGatherLayer>({&x, &indices}, {{"axis", axis}});
  }
  IGatherLayer* addGatherV2(ITensor& x, ITensor& indices, GatherMode mode) noexcept {
    return add<IGatherLayer>({&x, &indices}, {{"mode", mode}});
  }
  IScatterLayer* addScatter(ITensor& x, ITensor& indices, ITensor& updates,
                            ScatterMode mode) noexcept {
    return add<IScatterLayer>({&x, &indices, &updates}, {{"mode", mode}});
  }
  IOneHotLayer* addOneHot(ITensor& indices, ITensor& values, ITensor& depth,
                          int32_t axis) noexcept {
    return add<IOneHotLayer>({&indices, &values, &depth}, {{"axis", axis}});
  }
  INonZeroLayer* addNonZero(ITensor& x, DataType indices = DataType::kINT32) noexcept {
    return add<INonZeroLayer>({&x}, {{"to_type", indices}});
  }
  IGridSampleLayer* addGridSample(ITensor& x, ITensor& grid) noexcept {
    return add<IGridSampleLayer>({&x, &grid});
  }
};

/// Its builder owns it, and so does a config that it is added to.
class IOptimizationProfile {
 public:
  virtual bool setDimensions64(char const* input, OptProfileSelector corner,
                               Dims64 const& dims) noexcept = 0;
  virtual Dims64 getDimensions64(char const* input, OptProfileSelector corner) const noexcept = 0;
  virtual bool setShapeValuesV2(char const* input, OptProfileSelector corner, int64_t const* values,
                                int32_t count) noexcept = 0;
  virtual bool setShapeValues(char const* input, OptProfileSelector corner, int32_t const* values,
                              int32_t count) noexcept = 0;
  virtual bool isValid() const noexcept = 0;
  bool setDimensions(char const* input, OptProfileSelector corner, Dims const& dims) noexcept {
    return setDimensions64(input, corner, quench_abi::wide(dims));
  }
  Dims getDimensions(char const* input, OptProfileSelector corner) const noexcept {
    return quench_abi::own(getDimensions64(input, corner));
  }
  QUENCH_INERT_OPTION(ExtraMemoryTarget, float, 1)

 protected:
  ~IOptimizationProfile() = default;
};

class ITimingCache : public quench_abi::Owned {
 public:
  virtual IHostMemory* serialize() const noexcept = 0;
  virtual bool combine(ITimingCache const& other, bool ignoreMismatch) noexcept = 0;
  virtual bool reset() noexcept = 0;
};

namespace quench_abi {

/// The options that the library reads when it builds.
struct Options {
  BuilderFlags flags = 1U << static_cast<uint32_t>(BuilderFlag::kTF32);
  int32_t optimizationLevel = 3;
  size_t workspaceLimit = size_t{1} << 30U;
  ProfilingVerbosity verbosity = {};
  DeviceType deviceType = {};
  IInt8Calibrator* calibrator = nullptr;
  IProgressMonitor* monitor = nullptr;
};

}  // namespace quench_abi

#define QUENCH_OPTION(Name, Type, member)                          \
  void set##Name(Type value) noexcept { mOptions.member = value; } \
  Type get##Name() const noexcept { return mOptions.member; }

class IBuilderConfig : public quench_abi::Owned {
 public:
  virtual void reset() noexcept = 0;
  QUENCH_OPTION(Flags, BuilderFlags, flags)
  QUENCH_OPTION(BuilderOptimizationLevel, int32_t, optimizationLevel)
  QUENCH_OPTION(MaxWorkspaceSize, size_t, workspaceLimit)
  QUENCH_OPTION(ProfilingVerbosity, ProfilingVerbosity, verbosity)
  QUENCH_OPTION(DefaultDeviceType, DeviceType, deviceType)
  QUENCH_OPTION(Int8Calibrator, IInt8Calibrator*, calibrator)
  QUENCH_OPTION(ProgressMonitor, IProgressMonitor*, monitor)
  void setFlag(BuilderFlag flag) noexcept { mOptions.flags |= bit(flag); }
  void clearFlag(BuilderFlag flag) noexcept { mOptions.flags &= ~bit(flag); }
  bool getFlag(BuilderFlag flag) const noexcept { return (mOptions.flags & bit(flag)) != 0; }
  void setMemoryPoolLimit(MemoryPoolType pool, size_t bytes) noexcept {
    if (pool == MemoryPoolType::kWORKSPACE) setMaxWorkspaceSize(bytes);
  }
  size_t getMemoryPoolLimit(MemoryPoolType pool) const noexcept {
    return pool == MemoryPoolType::kWORKSPACE ? getMaxWorkspaceSize() : 0;
  }

  /// Gives its index, or -1. It may still be filled afterwards.
  virtual int32_t addOptimizationProfile(IOptimizationProfile const* profile) noexcept = 0;
  virtual int32_t getNbOptimizationProfiles() const noexcept = 0;
  virtual bool setCalibrationProfile(IOptimizationProfile const* profile) noexcept = 0;
  virtual IOptimizationProfile const* getCalibrationProfile() noexcept = 0;
  virtual ITimingCache* createTimingCache(void const* bytes, size_t size) const noexcept = 0;
  virtual bool setTimingCache(ITimingCache const& cache, bool ignoreMismatch) noexcept = 0;
  virtual ITimingCache const* getTimingCache() const noexcept = 0;

  // These steer what Quench does not have.
  QUENCH_INERT_OPTION(AvgTimingIterations, int32_t, 1)
  QUENCH_INERT_OPTION(DLACore, int32_t, -1)
  QUENCH_INERT_OPTION(EngineCapability, EngineCapability, {})
  QUENCH_INERT_OPTION(HardwareCompatibilityLevel, HardwareCompatibilityLevel, {})
  QUENCH_INERT_OPTION(L2LimitForTiling, int64_t, -1)
  QUENCH_INERT_OPTION(MaxAuxStreams, int32_t, -1)
  QUENCH_INERT_OPTION(MaxNbTactics, int32_t, -1)
  QUENCH_INERT_OPTION(MinTimingIterations, int32_t, 1)
  QUENCH_INERT_OPTION(ProfileStream, cudaStream_t, nullptr)
  QUENCH_INERT_OPTION(QuantizationFlags, QuantizationFlags, 0)
  QUENCH_INERT_OPTION(RuntimePlatform, RuntimePlatform, {})
  QUENCH_INERT_OPTION(TacticSources, TacticSources, 31)
  QUENCH_INERT_OPTION(TilingOptimizationLevel, TilingOptimizationLevel, {})
  void setQuantizationFlag(QuantizationFlag flag) noexcept { mQuantizationFlags |= bit(flag); }
  void setPreviewFeature(PreviewFeature, bool) noexcept {}
  bool getPreviewFeature(PreviewFeature) const noexcept { return false; }
  void setDeviceType(ILayer const*, DeviceType) noexcept {}
  DeviceType getDeviceType(ILayer const*) const noexcept { return DeviceType::kGPU; }
  bool canRunOnDLA(ILayer const*) const noexcept { return false; }

 protected:
  template <typename Flag>
  static uint32_t bit(Flag flag) noexcept {
    return 1U << static_cast<uint32_t>(flag);
  }

  quench_abi::Options mOptions;
};

class IBuilder : public quench_abi::Reporting {
 public:
  virtual INetworkDefinition* createNetworkV2(NetworkDefinitionCreationFlags flags) noexcept = 0;
  virtual IBuilderConfig* createBuilderConfig() noexcept = 0;
  virtual IOptimizationProfile* createOptimizationProfile() noexcept = 0;
  virtual IHostMemory* buildSerializedNetwork(INetworkDefinition& network,
                                              IBuilderConfig& config) noexcept = 0;
  virtual bool buildSerializedNetworkToStream(INetworkDefinition& network, IBuilderConfig& config,
                                              IStreamWriter& writer) noexcept = 0;
  virtual ICudaEngine* buildEngineWithConfig(INetworkDefinition& network,
                                             IBuilderConfig& config) noexcept = 0;
  virtual bool isNetworkSupported(INetworkDefinition const& network,
                                  IBuilderConfig const& config) const noexcept = 0;
  /// For its builds from now on, and the engines that they give. Null restores the default.
  virtual void setGpuAllocator(IGpuAllocator* allocator) noexcept = 0;
  virtual ILogger* getLogger() const noexcept = 0;
  IPluginRegistry& getPluginRegistry() noexcept { return *::getPluginRegistry(); }

  void setMaxBatchSize(int32_t size) noexcept { mMaxBatchSize = size; }
  int32_t getMaxBatchSize() const noexcept { return mMaxBatchSize; }
  bool platformHasFastFp16() const noexcept { return true; }
  bool platformHasFastInt8() const noexcept { return true; }
  virtual bool platformHasTf32() const noexcept = 0;
  int32_t getNbDLACores() const noexcept { return 0; }
  int32_t getMaxDLABatchSize() const noexcept { return 0; }
  QUENCH_INERT_OPTION(MaxThreads, int32_t, 1)

  // Release 7 had its options here, for buildCudaEngine.
  INetworkDefinition* createNetwork() noexcept { return createNetworkV2(0); }
  virtual ICudaEngine* buildCudaEngine(INetworkDefinition& network) noexcept = 0;
  QUENCH_OPTION(MaxWorkspaceSize, size_t, workspaceLimit)
  QUENCH_OPTION(Int8Calibrator, IInt8Calibrator*, calibrator)
  void setFp16Mode(bool on) noexcept { mOptions.flags = (mOptions.flags & ~1U) | (on ? 1U : 0U); }
  void setInt8Mode(bool on) noexcept { mOptions.flags = (mOptions.flags & ~2U) | (on ? 2U : 0U); }
  void setStrictTypeConstraints(bool) noexcept {}

 protected:
  quench_abi::Options mOptions;
  int32_t mMaxBatchSize = 1;
};

static inline IBuilder* createInferBuilder(ILogger& logger) noexcept {
  return quench_nvinfer()->createBuilder(&logger, NV_TENSORRT_MAJOR);
}

}  // namespace nvinfer1
