#include "tensorrt/layer_type.h"

#include <string>

namespace quench::tensorrt {
namespace {

struct LayerTypeRow {
  LayerType type;
  std::string_view operators;
};

constexpr LayerTypeRow layer_types[] = {
    {LayerType::activation,
     "Celu Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Sigmoid Softplus Softsign "
     "Swish Tanh ThresholdedRelu"},
    {LayerType::cast, "Cast CastLike"},
    {LayerType::concatenation, "Concat"},
    {LayerType::conditional_output, "If"},
    {LayerType::constant, "Constant"},
    {LayerType::convolution, "Conv"},
    {LayerType::cumulative, "CumSum"},
    {LayerType::deconvolution, "ConvTranspose"},
    {LayerType::dequantize, "DequantizeLinear"},
    {LayerType::einsum, "Einsum"},
    {LayerType::elementwise,
     "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub "
     "Sum Xor"},
    {LayerType::fill,
     "ConstantOfShape RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range"},
    {LayerType::gather, "Gather GatherElements GatherND"},
    {LayerType::grid_sample, "GridSample"},
    {LayerType::identity, "Dropout Identity"},
    {LayerType::loop_output, "GRU Loop LSTM RNN Scan"},
    {LayerType::lrn, "LRN"},
    {LayerType::matrix_multiply, "Gemm MatMul"},
    {LayerType::nms, "NonMaxSuppression"},
    {LayerType::non_zero, "NonZero"},
    {LayerType::normalization,
     "GroupNormalization InstanceNormalization LayerNormalization RMSNormalization"},
    {LayerType::one_hot, "OneHot"},
    {LayerType::parametric_relu, "PRelu"},
    {LayerType::pooling, "AveragePool LpPool MaxPool"},
    {LayerType::quantize, "QuantizeLinear"},
    {LayerType::reduce,
     "GlobalAveragePool GlobalLpPool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
     "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"},
    {LayerType::resize, "Resize Upsample"},
    {LayerType::reverse_sequence, "ReverseSequence"},
    {LayerType::scale, "BatchNormalization"},
    {LayerType::scatter, "Scatter ScatterElements ScatterND"},
    {LayerType::select, "Trilu Where"},
    {LayerType::shape, "Shape Size"},
    {LayerType::shuffle, "DepthToSpace Flatten Reshape SpaceToDepth Transpose"},
    {LayerType::slice, "Expand Pad Slice Split Tile"},
    {LayerType::softmax, "LogSoftmax Softmax"},
    {LayerType::squeeze, "Squeeze"},
    {LayerType::topk, "ArgMax ArgMin TopK"},
    {LayerType::unary,
     "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsInf IsNaN Log Neg Not "
     "Reciprocal Round Sign Sin Sinh Sqrt Tan"},
    {LayerType::unsqueeze, "Unsqueeze"},
};

}  // namespace

LayerType layer_type(std::string_view op_type) {
  const auto spaced = [](std::string_view text) { return ' ' + std::string(text) + ' '; };
  const std::string word = spaced(op_type);
  for (const auto& [type, operators] : layer_types) {
    if (spaced(operators).find(word) != std::string::npos) return type;
  }
  return LayerType::plugin_v3;
}

}  // namespace quench::tensorrt
