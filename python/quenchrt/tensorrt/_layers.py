"""A class for each type of layer, with TensorRT's names for its settings."""

from ._enums import DataType, LayerType
from ._layer import (
    ILayer,
    OwnType,
    ResultType,
    Setting,
    WeightsSetting,
    dims,
    flag,
    integer,
    member,
    number,
    permutation,
    real,
)
from ._layer_enums import (
    ActivationType,
    AttentionNormalizationOp,
    BoundingBoxFormat,
    CausalMaskKind,
    CumulativeOperation,
    ElementWiseOperation,
    FillOperation,
    GatherMode,
    InterpolationMode,
    KVCacheMode,
    MatrixOperation,
    PaddingMode,
    PoolingType,
    ReduceOperation,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
    ScaleMode,
    ScatterMode,
    TopKOperation,
    UnaryOperation,
)
from ._release import GoneIn11
from ._tensor import ITensor

# Element by element


class IActivationLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.ACTIVATION
    type = OwnType(ActivationType)
    alpha = real("alpha")
    beta = real("beta")


class IUnaryLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.UNARY
    op = member("operation", UnaryOperation)


class IElementWiseLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.ELEMENTWISE
    op = member("operation", ElementWiseOperation)


class ISelectLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.SELECT


class IParametricReLULayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.PARAMETRIC_RELU


class IScaleLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.SCALE
    mode = member("mode", ScaleMode)
    shift = WeightsSetting("bias")
    scale = WeightsSetting("kernel")
    power = WeightsSetting("power")
    channel_axis = integer("axis")


class IIdentityLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.IDENTITY


class ICastLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.CAST
    to_type = ResultType()


class IQuantizeLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.QUANTIZE
    axis = integer("axis")
    to_type = ResultType()


class IDequantizeLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.DEQUANTIZE
    axis = integer("axis")
    to_type = ResultType()


# Windows and products


class _WindowLayer(ILayer):
    __slots__ = ()
    stride_nd = stride = dims("strides")
    padding_nd = padding = dims("pre_padding", "post_padding")
    pre_padding = dims("pre_padding")
    post_padding = dims("post_padding")
    padding_mode = member("mode", PaddingMode)


class _KernelLayer(_WindowLayer):
    __slots__ = ()
    num_output_maps = integer("count")
    num_groups = integer("groups")
    kernel_size_nd = kernel_size = dims("window")
    dilation_nd = dilation = dims("dilations")
    kernel = WeightsSetting("kernel")
    bias = WeightsSetting("bias")


class IConvolutionLayer(_KernelLayer):
    __slots__ = ()
    _TYPE = LayerType.CONVOLUTION


class IDeconvolutionLayer(_KernelLayer):
    __slots__ = ()
    _TYPE = LayerType.DECONVOLUTION


class IPoolingLayer(_WindowLayer):
    __slots__ = ()
    _TYPE = LayerType.POOLING
    type = OwnType(PoolingType)
    window_size_nd = window_size = dims("window")
    blend_factor = real("blend_factor")
    average_count_excludes_padding = flag("excludes_padding")


class ILRNLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.LRN
    window_size = integer("count")
    alpha = real("alpha")
    beta = real("beta")
    k = real("lrn_bias")


class IFullyConnectedLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.FULLY_CONNECTED
    num_output_channels = integer("count")
    kernel = WeightsSetting("kernel")
    bias = WeightsSetting("bias")


class IMatrixMultiplyLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.MATRIX_MULTIPLY
    op0 = member("operation", MatrixOperation)
    op1 = member("second_operation", MatrixOperation)


class IEinsumLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.EINSUM
    equation = Setting(["equation"], str, str)


# Attention


class IAttention(ILayer):
    __slots__ = ()
    _TYPE = LayerType.ATTENTION_OUTPUT
    norm_op = member("operation", AttentionNormalizationOp)
    causal_kind = member("mode", CausalMaskKind)
    causal = Setting(["mode"], bool, lambda is_causal: int(bool(is_causal)))
    decomposable = flag("decomposable")

    @property
    def mask(self) -> ITensor | None:
        return self.get_input(3)

    @mask.setter
    def mask(self, mask: ITensor) -> None:
        self.set_input(3, mask)


class IRotaryEmbeddingLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.ROTARY_EMBEDDING
    interleaved = flag("interleaved")
    rotary_embedding_dim = integer("count")


class IKVCacheUpdateLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.KV_CACHE_UPDATE
    cache_mode = member("mode", KVCacheMode)


# Along axes


class IReduceLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.REDUCE
    op = member("operation", ReduceOperation)
    axes = integer("axis_mask")
    keep_dims = flag("keeps_axes")


class ISoftMaxLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.SOFTMAX
    axes = integer("axis_mask")


@GoneIn11("compute_precision")
class INormalizationLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.NORMALIZATION
    axes = integer("axis_mask")
    epsilon = real("epsilon")
    num_groups = integer("groups")

    @property
    def compute_precision(self) -> DataType:
        return DataType.FLOAT

    @compute_precision.setter
    def compute_precision(self, dtype: DataType) -> None:
        """No effect: the moments are always float32."""
        DataType(dtype)


class ICumulativeLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.CUMULATIVE
    op = member("operation", CumulativeOperation)
    exclusive = flag("exclusive")
    reverse = flag("reverse")


class ITopKLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.TOPK
    op = member("operation", TopKOperation)
    k = integer("count")
    axes = integer("axis_mask")
    indices_type = ResultType()


class INMSLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.NMS
    bounding_box_format = member("mode", BoundingBoxFormat)
    topk_box_limit = integer("count")
    indices_type = ResultType()


# Shapes


class IConstantLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.CONSTANT
    shape = dims("shape")
    weights = WeightsSetting("kernel")


class IFillLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.FILL
    shape = dims("shape")
    operation = member("operation", FillOperation)
    alpha = number("alpha")
    beta = number("beta")
    to_type = ResultType()

    def is_alpha_beta_int64(self) -> bool:
        return isinstance(self.alpha, int)


class IShapeLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.SHAPE


class IAssertionLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.ASSERTION
    message = Setting(["message"], str, str)


class IShuffleLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.SHUFFLE
    first_transpose = permutation("first_transpose")
    reshape_dims = dims("shape")
    second_transpose = permutation("second_transpose")
    zero_is_placeholder = flag("zero_is_placeholder")


class ISqueezeLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.SQUEEZE


class IUnsqueezeLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.UNSQUEEZE


class IConcatenationLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.CONCATENATION
    axis = integer("axis")


class IPaddingLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.PADDING
    pre_padding_nd = pre_padding = dims("pre_padding")
    post_padding_nd = post_padding = dims("post_padding")


class IResizeLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.RESIZE
    shape = dims("shape")
    scales = Setting(["scales"], list[float], lambda scales: list(map(float, scales)))
    resize_mode = member("interpolation", InterpolationMode)
    coordinate_transformation = member("coordinate_transformation", ResizeCoordinateTransformation)
    selector_for_single_pixel = member("single_pixel_selector", ResizeSelector)
    nearest_rounding = member("nearest_rounding", ResizeRoundMode)
    exclude_outside = flag("excludes_outside")
    cubic_coeff = real("cubic_coefficient")


# By position


class ISliceLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.SLICE
    start = dims("start")
    shape = dims("shape")
    stride = dims("strides")
    axes = dims("slice_axes")
    mode = member("mode", SampleMode)


class IGatherLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.GATHER
    axis = integer("axis")
    num_elementwise_dims = integer("elementwise_axes")
    mode = member("mode", GatherMode)


class IScatterLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.SCATTER
    axis = integer("axis")
    mode = member("mode", ScatterMode)


class IOneHotLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.ONE_HOT
    axis = integer("axis")


class INonZeroLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.NON_ZERO
    indices_type = ResultType()


class IGridSampleLayer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.GRID_SAMPLE
    interpolation_mode = member("interpolation", InterpolationMode)
    align_corners = flag("aligns_corners")
    sample_mode = member("mode", SampleMode)


# Plugins


class IPluginV2Layer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.PLUGIN_V2


class IPluginV3Layer(ILayer):
    __slots__ = ()
    _TYPE = LayerType.PLUGIN_V3
