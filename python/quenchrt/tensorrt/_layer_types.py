"""The kind of layer that TensorRT's parser makes of each ONNX operator."""

from ._enums import LayerType

_OPERATORS = {
    LayerType.ACTIVATION: "Celu Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu "
    "Sigmoid Softplus Softsign Swish Tanh ThresholdedRelu",
    LayerType.CAST: "Cast CastLike",
    LayerType.CONCATENATION: "Concat",
    LayerType.CONDITIONAL_OUTPUT: "If",
    LayerType.CONSTANT: "Constant",
    LayerType.CONVOLUTION: "Conv",
    LayerType.CUMULATIVE: "CumSum",
    LayerType.DECONVOLUTION: "ConvTranspose",
    LayerType.DEQUANTIZE: "DequantizeLinear",
    LayerType.EINSUM: "Einsum",
    LayerType.ELEMENTWISE: "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "
    "Mod Mul Or Pow Sub Sum Xor",
    LayerType.FILL: "ConstantOfShape RandomNormal RandomNormalLike RandomUniform RandomUniformLike "
    "Range",
    LayerType.GATHER: "Gather GatherElements GatherND",
    LayerType.GRID_SAMPLE: "GridSample",
    LayerType.IDENTITY: "Dropout Identity",
    LayerType.LOOP_OUTPUT: "GRU Loop LSTM RNN Scan",
    LayerType.LRN: "LRN",
    LayerType.MATRIX_MULTIPLY: "Gemm MatMul",
    LayerType.NMS: "NonMaxSuppression",
    LayerType.NON_ZERO: "NonZero",
    LayerType.NORMALIZATION: "GroupNormalization InstanceNormalization LayerNormalization "
    "RMSNormalization",
    LayerType.ONE_HOT: "OneHot",
    LayerType.PARAMETRIC_RELU: "PRelu",
    LayerType.POOLING: "AveragePool LpPool MaxPool",
    LayerType.QUANTIZE: "QuantizeLinear",
    LayerType.REDUCE: "GlobalAveragePool GlobalLpPool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare",
    LayerType.RESIZE: "Resize Upsample",
    LayerType.REVERSE_SEQUENCE: "ReverseSequence",
    LayerType.SCALE: "BatchNormalization",
    LayerType.SCATTER: "Scatter ScatterElements ScatterND",
    LayerType.SELECT: "Trilu Where",
    LayerType.SHAPE: "Shape Size",
    LayerType.SHUFFLE: "DepthToSpace Flatten Reshape SpaceToDepth Transpose",
    LayerType.SLICE: "Expand Pad Slice Split Tile",
    LayerType.SOFTMAX: "LogSoftmax Softmax",
    LayerType.SQUEEZE: "Squeeze",
    LayerType.TOPK: "ArgMax ArgMin TopK",
    LayerType.UNARY: "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsInf IsNaN "
    "Log Neg Not Reciprocal Round Sign Sin Sinh Sqrt Tan",
    LayerType.UNSQUEEZE: "Unsqueeze",
}
_TYPES = {name: kind for kind, names in _OPERATORS.items() for name in names.split()}


def layer_type(op_type: str) -> LayerType:
    """An operator that has no layer of its own would be a plugin."""
    return _TYPES.get(op_type, LayerType.PLUGIN_V3)
