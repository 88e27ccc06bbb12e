// The tensors and layers of a network. Programs include NvInfer.h.
#pragma once
#pragma GCC system_header

#include <initializer_list>
#include <type_traits>

#include "NvInferRuntime.h"

namespace nvinfer1 {

// clang-format off
enum class LayerType : int32_t {
  kCONVOLUTION, kCAST, kACTIVATION, kPOOLING, kLRN, kSCALE, kSOFTMAX, kDECONVOLUTION,
  kCONCATENATION, kELEMENTWISE, kPLUGIN, kUNARY, kPADDING, kSHUFFLE, kREDUCE, kTOPK, kGATHER,
  kMATRIX_MULTIPLY, kRAGGED_SOFTMAX, kCONSTANT, kIDENTITY, kPLUGIN_V2, kSLICE, kSHAPE,
  kPARAMETRIC_RELU, kRESIZE, kTRIP_LIMIT, kRECURRENCE, kITERATOR, kLOOP_OUTPUT, kSELECT, kFILL,
  kQUANTIZE, kDEQUANTIZE, kCONDITION, kCONDITIONAL_INPUT, kCONDITIONAL_OUTPUT, kSCATTER, kEINSUM,
  kASSERTION, kONE_HOT, kNON_ZERO, kGRID_SAMPLE, kNMS, kREVERSE_SEQUENCE, kNORMALIZATION,
  kPLUGIN_V3, kSQUEEZE, kUNSQUEEZE, kCUMULATIVE, kDYNAMIC_QUANTIZE, kATTENTION_INPUT,
  kATTENTION_OUTPUT, kROTARY_EMBEDDING, kKVCACHE_UPDATE, kFULLY_CONNECTED = 100
};
enum class ActivationType : int32_t {
  kRELU, kSIGMOID, kTANH, kLEAKY_RELU, kELU, kSELU, kSOFTSIGN, kSOFTPLUS, kCLIP, kHARD_SIGMOID,
  kSCALED_TANH, kTHRESHOLDED_RELU, kGELU_ERF, kGELU_TANH
};
enum class ElementWiseOperation : int32_t {
  kSUM, kPROD, kMAX, kMIN, kSUB, kDIV, kPOW, kFLOOR_DIV, kAND, kOR, kXOR, kEQUAL, kGREATER, kLESS
};
enum class UnaryOperation : int32_t {
  kEXP, kLOG, kSQRT, kRECIP, kABS, kNEG, kSIN, kCOS, kTAN, kSINH, kCOSH, kASIN, kACOS, kATAN,
  kASINH, kACOSH, kATANH, kCEIL, kFLOOR, kERF, kNOT, kSIGN, kROUND, kISINF, kISNAN
};
enum class ReduceOperation : int32_t { kSUM, kPROD, kMAX, kMIN, kAVG };
enum class CumulativeOperation : int32_t { kSUM };
enum class TopKOperation : int32_t { kMAX, kMIN };
enum class MatrixOperation : int32_t { kNONE, kTRANSPOSE, kVECTOR };
enum class FillOperation : int32_t { kLINSPACE, kRANDOM_UNIFORM, kRANDOM_NORMAL };
enum class PoolingType : int32_t { kMAX, kAVERAGE, kMAX_AVERAGE_BLEND };
enum class PaddingMode : int32_t {
  kEXPLICIT_ROUND_DOWN, kEXPLICIT_ROUND_UP, kSAME_UPPER, kSAME_LOWER, kCAFFE_ROUND_DOWN,
  kCAFFE_ROUND_UP
};
enum class ScaleMode : int32_t { kUNIFORM, kCHANNEL, kELEMENTWISE };
enum class GatherMode : int32_t { kDEFAULT, kELEMENT, kND };
enum class ScatterMode : int32_t { kELEMENT, kND };
enum class SampleMode : int32_t {
  kSTRICT_BOUNDS, kWRAP, kCLAMP, kFILL, kREFLECT, kDEFAULT = kSTRICT_BOUNDS
};
enum class InterpolationMode : int32_t { kNEAREST, kLINEAR, kCUBIC };
enum class ResizeCoordinateTransformation : int32_t { kALIGN_CORNERS, kASYMMETRIC, kHALF_PIXEL };
enum class ResizeSelector : int32_t { kFORMULA, kUPPER };
enum class ResizeRoundMode : int32_t { kHALF_UP, kHALF_DOWN, kFLOOR, kCEIL };
enum class BoundingBoxFormat : int32_t { kCORNER_PAIRS, kCENTER_SIZES };
enum class AttentionNormalizationOp : int32_t { kNONE, kSOFTMAX };
enum class CausalMaskKind : int32_t { kNONE, kUPPER_LEFT, kLOWER_RIGHT };
enum class KVCacheMode : int32_t { kLINEAR };
enum class TripLimit : int32_t { kCOUNT, kWHILE };
enum class LoopOutput : int32_t { kLAST_VALUE, kCONCATENATE, kREVERSE };
// clang-format on

using ResizeMode = InterpolationMode;
using SliceMode = SampleMode;

/// A layer reads as many places as its tensor has axes.
struct Permutation {
  int32_t order[Dims::MAX_DIMS];
};

class IIfConditional;
class ILoop;

/// Its network owns it.
class ITensor {
 public:
  virtual void setName(char const* name) noexcept = 0;
  virtual char const* getName() const noexcept = 0;
  virtual void setType(DataType type) noexcept = 0;
  virtual DataType getType() const noexcept = 0;
  virtual void setDimensions64(Dims64 const& dims) noexcept = 0;
  virtual Dims64 getDimensions64() const noexcept = 0;
  void setDimensions(Dims const& dims) noexcept { setDimensions64(quench_abi::wide(dims)); }
  Dims getDimensions() const noexcept { return quench_abi::own(getDimensions64()); }
  virtual void setDimensionName(int32_t axis, char const* name) noexcept = 0;
  virtual char const* getDimensionName(int32_t axis) const noexcept = 0;
  virtual void setAllowedFormats(TensorFormats formats) noexcept = 0;
  virtual TensorFormats getAllowedFormats() const noexcept = 0;

  virtual bool setDynamicRange(float min, float max) noexcept = 0;
  virtual bool dynamicRangeIsSet() const noexcept = 0;
  virtual void resetDynamicRange() noexcept = 0;
  virtual float getDynamicRangeMin() const noexcept = 0;
  virtual float getDynamicRangeMax() const noexcept = 0;

  virtual bool isNetworkInput() const noexcept = 0;
  virtual bool isNetworkOutput() const noexcept = 0;
  virtual bool isShapeTensor() const noexcept = 0;
  bool isExecutionTensor() const noexcept { return !isShapeTensor(); }
  void setLocation(TensorLocation) noexcept {}
  TensorLocation getLocation() const noexcept {
    return isShapeTensor() ? TensorLocation::kHOST : TensorLocation::kDEVICE;
  }

 protected:
  ~ITensor() = default;
};

namespace quench_abi {

/// One of a layer's settings, which go by name. It has a member for each kind of value.
struct Setting {
  char const* name;
  bool isInteger = false;
  int64_t integer = 0;
  double real = 0;
  Dims64 dims = {-1, {}};
  Weights weights = {DataType::kFLOAT, nullptr, 0};
  char const* text = nullptr;

  explicit Setting(char const* key) : name(key) {}
  template <typename T>
  Setting(char const* key, T const& value) : name(key) {
    put(value);
  }

  template <typename T>
  using IfWhole =
      typename std::enable_if<std::is_integral<T>::value || std::is_enum<T>::value>::type;

  template <typename T, typename = IfWhole<T>>
  void put(T value) {
    isInteger = true;
    integer = static_cast<int64_t>(value);
  }
  void put(double value) { real = value; }
  void put(Dims const& value) { dims = wide(value); }
  void put(Weights const& value) { weights = value; }
  void put(char const* value) { text = value; }
  void put(Permutation const& value) {
    dims.nbDims = Dims::MAX_DIMS;
    for (int32_t i = 0; i < dims.nbDims; ++i) dims.d[i] = value.order[i];
  }

  template <typename T, typename = IfWhole<T>>
  void take(T& value) const {
    value = static_cast<T>(integer);
  }
  void take(float& value) const { value = static_cast<float>(real); }
  void take(double& value) const { value = real; }
  void take(Dims& value) const { value = own(dims); }
  void take(Weights& value) const { value = weights; }
  void take(char const*& value) const { value = text; }
  void take(Permutation& value) const {
    for (int32_t i = 0; i < dims.nbDims; ++i) value.order[i] = static_cast<int32_t>(dims.d[i]);
  }
};

/// The library's side of a layer of any type. Besides those of LayerSettings, it has the settings
/// "name", "metadata" and "precision".
class Layer {
 public:
  virtual LayerType type() const noexcept = 0;
  virtual void set(Setting const& setting) noexcept = 0;
  virtual void get(Setting& setting) const noexcept = 0;
  virtual int32_t inputCount() const noexcept = 0;
  virtual int32_t outputCount() const noexcept = 0;
  virtual ITensor* input(int32_t index) const noexcept = 0;
  virtual ITensor* output(int32_t index) const noexcept = 0;
  virtual void setInput(int32_t index, ITensor* tensor) noexcept = 0;
  /// Null resets it.
  virtual void setOutputType(int32_t index, DataType const* type) noexcept = 0;
  /// Whether it is set.
  virtual bool outputType(int32_t index, DataType& type) const noexcept = 0;
  virtual ILoop* loop() const noexcept = 0;
  virtual IIfConditional* conditional() const noexcept = 0;

 protected:
  ~Layer() = default;
};

}  // namespace quench_abi

#define QUENCH_SETTING(Name, Type, key)                    \
  void set##Name(Type value) noexcept { set(key, value); } \
  Type get##Name() const noexcept { return get<Type>(key); }

/// Its network owns it.
class ILayer {
 public:
  explicit ILayer(quench_abi::Layer& layer) noexcept : mLayer(layer) {}
  virtual ~ILayer() = default;

  LayerType getType() const noexcept { return mLayer.type(); }
  QUENCH_SETTING(Name, char const*, "name")
  QUENCH_SETTING(Metadata, char const*, "metadata")
  int32_t getNbInputs() const noexcept { return mLayer.inputCount(); }
  int32_t getNbOutputs() const noexcept { return mLayer.outputCount(); }
  ITensor* getInput(int32_t index) const noexcept { return mLayer.input(index); }
  ITensor* getOutput(int32_t index) const noexcept { return mLayer.output(index); }
  void setInput(int32_t index, ITensor& tensor) noexcept { mLayer.setInput(index, &tensor); }

  QUENCH_SETTING(Precision, DataType, "precision")
  bool precisionIsSet() const noexcept { return read("precision").isInteger; }
  void resetPrecision() noexcept { mLayer.set(quench_abi::Setting("precision")); }
  void setOutputType(int32_t index, DataType type) noexcept { mLayer.setOutputType(index, &type); }
  void resetOutputType(int32_t index) noexcept { mLayer.setOutputType(index, nullptr); }
  DataType getOutputType(int32_t index) const noexcept {
    DataType type = DataType::kFLOAT;
    return mLayer.outputType(index, type), type;
  }
  bool outputTypeIsSet(int32_t index) const noexcept {
    DataType type = DataType::kFLOAT;
    return mLayer.outputType(index, type);
  }

 protected:
  template <typename T>
  void set(char const* key, T const& value) noexcept {
    mLayer.set(quench_abi::Setting(key, value));
  }
  quench_abi::Setting read(char const* key) const noexcept {
    quench_abi::Setting setting(key);
    return mLayer.get(setting), setting;
  }
  template <typename T>
  T get(char const* key) const noexcept {
    T value{};
    return read(key).take(value), value;
  }

  quench_abi::Layer& mLayer;
};

// clang-format off
#define QUENCH_LAYER(Class, Base, settings) \
  class Class : public Base { public: using Base::Base; settings };

// Element by element

QUENCH_LAYER(IActivationLayer, ILayer,
  QUENCH_SETTING(ActivationType, ActivationType, "operation")
  QUENCH_SETTING(Alpha, float, "alpha")
  QUENCH_SETTING(Beta, float, "beta"))
QUENCH_LAYER(IUnaryLayer, ILayer, QUENCH_SETTING(Operation, UnaryOperation, "operation"))
QUENCH_LAYER(IElementWiseLayer, ILayer, QUENCH_SETTING(Operation, ElementWiseOperation, "operation"))
QUENCH_LAYER(ISelectLayer, ILayer, )
QUENCH_LAYER(IParametricReLULayer, ILayer, )
QUENCH_LAYER(IIdentityLayer, ILayer, )
QUENCH_LAYER(IScaleLayer, ILayer,
  QUENCH_SETTING(Mode, ScaleMode, "mode")
  QUENCH_SETTING(Shift, Weights, "bias")
  QUENCH_SETTING(Scale, Weights, "kernel")
  QUENCH_SETTING(Power, Weights, "power")
  QUENCH_SETTING(ChannelAxis, int32_t, "axis"))
QUENCH_LAYER(ICastLayer, ILayer, QUENCH_SETTING(ToType, DataType, "to_type"))
QUENCH_LAYER(IQuantizeLayer, ILayer,
  QUENCH_SETTING(Axis, int32_t, "axis")
  QUENCH_SETTING(ToType, DataType, "to_type"))
QUENCH_LAYER(IDequantizeLayer, ILayer,
  QUENCH_SETTING(Axis, int32_t, "axis")
  QUENCH_SETTING(ToType, DataType, "to_type"))

// Windows and products

#define QUENCH_WINDOW_SETTING(Name, key) \
  QUENCH_SETTING(Name##Nd, Dims, key) QUENCH_SETTING(Name, DimsHW, key)

namespace quench_abi {
QUENCH_LAYER(WindowLayer, ILayer,
  QUENCH_WINDOW_SETTING(Stride, "strides")
  QUENCH_SETTING(PrePadding, Dims, "pre_padding")
  QUENCH_SETTING(PostPadding, Dims, "post_padding")
  QUENCH_SETTING(PaddingMode, PaddingMode, "mode")
  void setPaddingNd(Dims padding) noexcept { setPrePadding(padding); setPostPadding(padding); }
  void setPadding(DimsHW padding) noexcept { setPaddingNd(padding); }
  Dims getPaddingNd() const noexcept { return getPrePadding(); }
  DimsHW getPadding() const noexcept { return get<DimsHW>("pre_padding"); })
QUENCH_LAYER(KernelLayer, WindowLayer,
  QUENCH_WINDOW_SETTING(KernelSize, "window")
  QUENCH_WINDOW_SETTING(Dilation, "dilations")
  QUENCH_SETTING(NbOutputMaps, Size, "count")
  QUENCH_SETTING(NbGroups, Size, "groups")
  QUENCH_SETTING(KernelWeights, Weights, "kernel")
  QUENCH_SETTING(BiasWeights, Weights, "bias"))
}  // namespace quench_abi

class IConvolutionLayer : public quench_abi::KernelLayer { using KernelLayer::KernelLayer; };
class IDeconvolutionLayer : public quench_abi::KernelLayer { using KernelLayer::KernelLayer; };
class IPoolingLayer : public quench_abi::WindowLayer {
 public:
  using WindowLayer::WindowLayer;
  QUENCH_WINDOW_SETTING(WindowSize, "window")
  QUENCH_SETTING(PoolingType, PoolingType, "operation")
  QUENCH_SETTING(BlendFactor, float, "blend_factor")
  QUENCH_SETTING(AverageCountExcludesPadding, bool, "excludes_padding")
};
QUENCH_LAYER(ILRNLayer, ILayer,
  QUENCH_SETTING(WindowSize, quench_abi::Size, "count")
  QUENCH_SETTING(Alpha, float, "alpha")
  QUENCH_SETTING(Beta, float, "beta")
  QUENCH_SETTING(K, float, "lrn_bias"))
QUENCH_LAYER(IFullyConnectedLayer, ILayer,
  QUENCH_SETTING(NbOutputChannels, int32_t, "count")
  QUENCH_SETTING(KernelWeights, Weights, "kernel")
  QUENCH_SETTING(BiasWeights, Weights, "bias"))
QUENCH_LAYER(IMatrixMultiplyLayer, ILayer,
  void setOperation(int32_t input, MatrixOperation op) noexcept {
    set(input == 0 ? "operation" : "second_operation", op);
  }
  MatrixOperation getOperation(int32_t input) const noexcept {
    return get<MatrixOperation>(input == 0 ? "operation" : "second_operation");
  })
QUENCH_LAYER(IEinsumLayer, ILayer, QUENCH_SETTING(Equation, char const*, "equation"))

// Attention. Programs test what these setters give; the build checks the values.

#define QUENCH_TRUE_SETTING(Name, Type, key) \
  bool set##Name(Type value) noexcept { return set(key, value), true; } \
  Type get##Name() const noexcept { return get<Type>(key); }

class IAttention : public ILayer {
 public:
  using ILayer::ILayer;
  QUENCH_TRUE_SETTING(Name, char const*, "name")
  QUENCH_TRUE_SETTING(Metadata, char const*, "metadata")
  QUENCH_TRUE_SETTING(NormalizationOperation, AttentionNormalizationOp, "operation")
  QUENCH_TRUE_SETTING(CausalKind, CausalMaskKind, "mode")
  QUENCH_TRUE_SETTING(Causal, bool, "mode")
  QUENCH_TRUE_SETTING(Decomposable, bool, "decomposable")
  bool setInput(int32_t index, ITensor& tensor) noexcept {
    return ILayer::setInput(index, tensor), getInput(index) != nullptr && getInput(index) == &tensor;
  }
  bool setMask(ITensor& mask) noexcept { return setInput(3, mask); }
  ITensor* getMask() const noexcept { return getInput(3); }
};
QUENCH_LAYER(IRotaryEmbeddingLayer, ILayer,
  QUENCH_SETTING(Interleaved, bool, "interleaved")
  QUENCH_TRUE_SETTING(RotaryEmbeddingDim, int32_t, "count"))
QUENCH_LAYER(IKVCacheUpdateLayer, ILayer, QUENCH_TRUE_SETTING(CacheMode, KVCacheMode, "mode"))

// Along axes

QUENCH_LAYER(IReduceLayer, ILayer,
  QUENCH_SETTING(Operation, ReduceOperation, "operation")
  QUENCH_SETTING(ReduceAxes, uint32_t, "axis_mask")
  QUENCH_SETTING(KeepDimensions, bool, "keeps_axes"))
QUENCH_LAYER(ISoftMaxLayer, ILayer, QUENCH_SETTING(Axes, uint32_t, "axis_mask"))
QUENCH_LAYER(INormalizationLayer, ILayer,
  QUENCH_SETTING(Axes, uint32_t, "axis_mask")
  QUENCH_SETTING(Epsilon, float, "epsilon")
  QUENCH_SETTING(NbGroups, quench_abi::Size, "groups")
  void setComputePrecision(DataType) noexcept {}
  DataType getComputePrecision() const noexcept { return DataType::kFLOAT; })
QUENCH_LAYER(ICumulativeLayer, ILayer,
  QUENCH_SETTING(Operation, CumulativeOperation, "operation")
  QUENCH_SETTING(Exclusive, bool, "exclusive")
  QUENCH_SETTING(Reverse, bool, "reverse"))
QUENCH_LAYER(ITopKLayer, ILayer,
  QUENCH_SETTING(Operation, TopKOperation, "operation")
  QUENCH_SETTING(K, int32_t, "count")
  QUENCH_SETTING(ReduceAxes, uint32_t, "axis_mask")
  QUENCH_SETTING(IndicesType, DataType, "to_type"))
QUENCH_LAYER(INMSLayer, ILayer,
  QUENCH_SETTING(BoundingBoxFormat, BoundingBoxFormat, "mode")
  QUENCH_SETTING(TopKBoxLimit, int32_t, "count")
  QUENCH_SETTING(IndicesType, DataType, "to_type"))

// Shapes

QUENCH_LAYER(IConstantLayer, ILayer,
  QUENCH_SETTING(Dimensions, Dims, "shape")
  QUENCH_SETTING(Weights, Weights, "kernel"))
QUENCH_LAYER(IFillLayer, ILayer,
  QUENCH_SETTING(Dimensions, Dims, "shape")
  QUENCH_SETTING(Operation, FillOperation, "operation")
  QUENCH_SETTING(Alpha, double, "alpha")
  QUENCH_SETTING(Beta, double, "beta")
  QUENCH_SETTING(AlphaInt64, int64_t, "alpha")
  QUENCH_SETTING(BetaInt64, int64_t, "beta")
  QUENCH_SETTING(ToType, DataType, "to_type")
  bool isAlphaBetaInt64() const noexcept { return read("alpha").isInteger; })
QUENCH_LAYER(IShapeLayer, ILayer, )
QUENCH_LAYER(IAssertionLayer, ILayer, QUENCH_SETTING(Message, char const*, "message"))
QUENCH_LAYER(IShuffleLayer, ILayer,
  QUENCH_SETTING(FirstTranspose, Permutation, "first_transpose")
  QUENCH_SETTING(ReshapeDimensions, Dims, "shape")
  QUENCH_SETTING(SecondTranspose, Permutation, "second_transpose")
  QUENCH_SETTING(ZeroIsPlaceholder, bool, "zero_is_placeholder"))
QUENCH_LAYER(ISqueezeLayer, ILayer, )
QUENCH_LAYER(IUnsqueezeLayer, ILayer, )
QUENCH_LAYER(IConcatenationLayer, ILayer, QUENCH_SETTING(Axis, int32_t, "axis"))
QUENCH_LAYER(IPaddingLayer, ILayer,
  QUENCH_WINDOW_SETTING(PrePadding, "pre_padding")
  QUENCH_WINDOW_SETTING(PostPadding, "post_padding"))

class IResizeLayer : public ILayer {
 public:
  using ILayer::ILayer;
  QUENCH_SETTING(OutputDimensions, Dims, "shape")
  QUENCH_SETTING(ResizeMode, InterpolationMode, "interpolation")
  QUENCH_SETTING(CoordinateTransformation, ResizeCoordinateTransformation, "coordinate_transformation")
  QUENCH_SETTING(SelectorForSinglePixel, ResizeSelector, "single_pixel_selector")
  QUENCH_SETTING(NearestRounding, ResizeRoundMode, "nearest_rounding")
  QUENCH_SETTING(ExcludeOutside, bool, "excludes_outside")
  QUENCH_SETTING(CubicCoeff, float, "cubic_coefficient")
  void setScales(float const* scales, int32_t count) noexcept {
    set("scales", Weights{DataType::kFLOAT, scales, count});
  }
  int32_t getScales(int32_t capacity, float* scales) const noexcept {
    Weights const all = get<Weights>("scales");
    if (all.count == 0 || (scales != nullptr && capacity < all.count)) return -1;
    for (int64_t i = 0; scales != nullptr && i < all.count; ++i) {
      scales[i] = static_cast<float const*>(all.values)[i];
    }
    return static_cast<int32_t>(all.count);
  }
  void setAlignCorners(bool aligns) noexcept {
    setCoordinateTransformation(aligns ? ResizeCoordinateTransformation::kALIGN_CORNERS
                                       : ResizeCoordinateTransformation::kASYMMETRIC);
  }
  bool getAlignCorners() const noexcept {
    return getCoordinateTransformation() == ResizeCoordinateTransformation::kALIGN_CORNERS;
  }
};

// By position

QUENCH_LAYER(ISliceLayer, ILayer,
  QUENCH_SETTING(Start, Dims, "start")
  QUENCH_SETTING(Size, Dims, "shape")
  QUENCH_SETTING(Stride, Dims, "strides")
  QUENCH_SETTING(Axes, Dims, "slice_axes")
  QUENCH_SETTING(Mode, SampleMode, "mode"))
QUENCH_LAYER(IGatherLayer, ILayer,
  QUENCH_SETTING(GatherAxis, int32_t, "axis")
  QUENCH_SETTING(NbElementWiseDims, int32_t, "elementwise_axes")
  QUENCH_SETTING(Mode, GatherMode, "mode"))
QUENCH_LAYER(IScatterLayer, ILayer,
  QUENCH_SETTING(Axis, int32_t, "axis")
  QUENCH_SETTING(Mode, ScatterMode, "mode"))
QUENCH_LAYER(IOneHotLayer, ILayer, QUENCH_SETTING(Axis, int32_t, "axis"))
QUENCH_LAYER(INonZeroLayer, ILayer, QUENCH_SETTING(IndicesType, DataType, "to_type"))
QUENCH_LAYER(IGridSampleLayer, ILayer,
  QUENCH_SETTING(InterpolationMode, InterpolationMode, "interpolation")
  QUENCH_SETTING(AlignCorners, bool, "aligns_corners")
  QUENCH_SETTING(SampleMode, SampleMode, "mode"))

QUENCH_LAYER(IPluginV2Layer, ILayer, )
QUENCH_LAYER(IPluginV3Layer, ILayer, )

// The boundaries of loops and conditionals

QUENCH_LAYER(ILoopBoundaryLayer, ILayer, ILoop* getLoop() const noexcept { return mLayer.loop(); })
QUENCH_LAYER(IRecurrenceLayer, ILoopBoundaryLayer, )
QUENCH_LAYER(ITripLimitLayer, ILoopBoundaryLayer,
  TripLimit getTripLimit() const noexcept { return get<TripLimit>("operation"); })
QUENCH_LAYER(IIteratorLayer, ILoopBoundaryLayer,
  QUENCH_SETTING(Axis, int32_t, "axis")
  QUENCH_SETTING(Reverse, bool, "reverse"))
QUENCH_LAYER(ILoopOutputLayer, ILoopBoundaryLayer,
  QUENCH_SETTING(Axis, int32_t, "axis")
  LoopOutput getLoopOutput() const noexcept { return get<LoopOutput>("operation"); })
QUENCH_LAYER(IIfConditionalBoundaryLayer, ILayer,
  IIfConditional* getConditional() const noexcept { return mLayer.conditional(); })
QUENCH_LAYER(IConditionLayer, IIfConditionalBoundaryLayer, )
QUENCH_LAYER(IIfConditionalInputLayer, IIfConditionalBoundaryLayer, )
QUENCH_LAYER(IIfConditionalOutputLayer, IIfConditionalBoundaryLayer, )

/// Applies X to each type of layer that can be added, and its class.
#define QUENCH_FOR_EACH_LAYER(X) \
  X(kACTIVATION, IActivationLayer) X(kCAST, ICastLayer) X(kCONCATENATION, IConcatenationLayer) \
  X(kCONDITION, IConditionLayer) X(kCONDITIONAL_INPUT, IIfConditionalInputLayer) \
  X(kCONDITIONAL_OUTPUT, IIfConditionalOutputLayer) X(kCONSTANT, IConstantLayer) \
  X(kCONVOLUTION, IConvolutionLayer) X(kCUMULATIVE, ICumulativeLayer) \
  X(kDECONVOLUTION, IDeconvolutionLayer) X(kDEQUANTIZE, IDequantizeLayer) X(kEINSUM, IEinsumLayer) \
  X(kELEMENTWISE, IElementWiseLayer) X(kFILL, IFillLayer) X(kFULLY_CONNECTED, IFullyConnectedLayer) \
  X(kGATHER, IGatherLayer) X(kGRID_SAMPLE, IGridSampleLayer) X(kIDENTITY, IIdentityLayer) \
  X(kITERATOR, IIteratorLayer) X(kLOOP_OUTPUT, ILoopOutputLayer) X(kLRN, ILRNLayer) \
  X(kMATRIX_MULTIPLY, IMatrixMultiplyLayer) X(kNMS, INMSLayer) X(kNON_ZERO, INonZeroLayer) \
  X(kNORMALIZATION, INormalizationLayer) X(kONE_HOT, IOneHotLayer) X(kPADDING, IPaddingLayer) \
  X(kPARAMETRIC_RELU, IParametricReLULayer) X(kPLUGIN_V2, IPluginV2Layer) \
  X(kPLUGIN_V3, IPluginV3Layer) X(kPOOLING, IPoolingLayer) X(kQUANTIZE, IQuantizeLayer) \
  X(kRECURRENCE, IRecurrenceLayer) X(kREDUCE, IReduceLayer) X(kRESIZE, IResizeLayer) \
  X(kSCALE, IScaleLayer) X(kSCATTER, IScatterLayer) X(kSELECT, ISelectLayer) X(kSHAPE, IShapeLayer) \
  X(kSHUFFLE, IShuffleLayer) X(kSLICE, ISliceLayer) X(kSOFTMAX, ISoftMaxLayer) \
  X(kSQUEEZE, ISqueezeLayer) X(kTOPK, ITopKLayer) X(kTRIP_LIMIT, ITripLimitLayer) \
  X(kUNARY, IUnaryLayer) X(kUNSQUEEZE, IUnsqueezeLayer) X(kASSERTION, IAssertionLayer) \
  X(kATTENTION_OUTPUT, IAttention) X(kKVCACHE_UPDATE, IKVCacheUpdateLayer) \
  X(kROTARY_EMBEDDING, IRotaryEmbeddingLayer)
// clang-format on

namespace quench_abi {

template <typename Class>
struct TypeOf;
#define QUENCH_TYPE_OF(member, Class) \
  template <>                         \
  struct TypeOf<Class> : std::integral_constant<LayerType, LayerType::member> {};
QUENCH_FOR_EACH_LAYER(QUENCH_TYPE_OF)

/// What layers are added to: a network, a loop or a conditional.
class Scope {
 public:
  virtual void setName(char const* name) noexcept = 0;
  virtual char const* getName() const noexcept = 0;
  virtual ILayer* addLayer(LayerType type, ITensor* const* inputs, int32_t nbInputs,
                           Setting const* settings, int32_t nbSettings) noexcept = 0;

 protected:
  ~Scope() = default;

  template <typename Class>
  Class* add(ITensor* const* inputs, int32_t count, std::initializer_list<Setting> settings) {
    return static_cast<Class*>(addLayer(TypeOf<Class>::value, inputs, count, settings.begin(),
                                        static_cast<int32_t>(settings.size())));
  }
  template <typename Class>
  Class* add(std::initializer_list<ITensor*> inputs, std::initializer_list<Setting> settings = {}) {
    return add<Class>(inputs.begin(), static_cast<int32_t>(inputs.size()), settings);
  }
};

}  // namespace quench_abi

class ILoop : public quench_abi::Scope {
 public:
  IRecurrenceLayer* addRecurrence(ITensor& first) noexcept {
    return add<IRecurrenceLayer>({&first});
  }
  ITripLimitLayer* addTripLimit(ITensor& limit, TripLimit kind) noexcept {
    return add<ITripLimitLayer>({&limit}, {{"operation", kind}});
  }
  IIteratorLayer* addIterator(ITensor& x, int32_t axis = 0, bool reverse = false) noexcept {
    return add<IIteratorLayer>({&x}, {{"axis", axis}, {"reverse", reverse}});
  }
  ILoopOutputLayer* addLoopOutput(ITensor& x, LoopOutput kind, int32_t axis = 0) noexcept {
    return add<ILoopOutputLayer>({&x}, {{"operation", kind}, {"axis", axis}});
  }
};

class IIfConditional : public quench_abi::Scope {
 public:
  IConditionLayer* setCondition(ITensor& x) noexcept { return add<IConditionLayer>({&x}); }
  IIfConditionalInputLayer* addInput(ITensor& x) noexcept {
    return add<IIfConditionalInputLayer>({&x});
  }
  IIfConditionalOutputLayer* addOutput(ITensor& ifTrue, ITensor& ifFalse) noexcept {
    return add<IIfConditionalOutputLayer>({&ifTrue, &ifFalse});
  }
};

}  // namespace nvinfer1
