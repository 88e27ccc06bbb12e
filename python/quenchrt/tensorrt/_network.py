"""A network, and the calls that add its layers."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakValueDictionary

from .. import _native
from . import _layers
from ._basics import Scoped, ShapeLike, bit, to_shape
from ._control_flow import IIfConditional, ILoop
from ._enums import DataType, NetworkDefinitionCreationFlag
from ._layer import ILayer, Setting
from ._layer_enums import (
    ActivationType,
    AttentionNormalizationOp,
    CausalMaskKind,
    CumulativeOperation,
    ElementWiseOperation,
    FillOperation,
    GatherMode,
    KVCacheMode,
    MatrixOperation,
    PoolingType,
    ReduceOperation,
    ScaleMode,
    ScatterMode,
    TopKOperation,
    UnaryOperation,
)
from ._logging import ErrorRecorder, Log
from ._plugin_adapters import V2Adapter, V3Adapter
from ._plugin_interfaces import IPluginV2, IPluginV3
from ._plugins import NativePlugin
from ._tensor import ITensor
from ._weights import Weights, WeightsLike

if TYPE_CHECKING:
    from ._builder import Builder

_Layer = TypeVar("_Layer", bound=ILayer)


class INetworkDefinition(Scoped):
    """Filled by an OnnxParser, by the `add_` methods, or by one and then the other.

    Those give None, with an error in the log, for a layer that this network cannot have. A layer's
    settings are checked when a shape after it is read, or by the build.
    """

    __slots__ = ("__weakref__", "_layers", "_log", "_native", "_tensors", "_weights", "builder")
    error_recorder = ErrorRecorder()

    def __init__(self, builder: "Builder", log: Log, flags: int) -> None:
        self.builder, self._log = builder, log
        self._native = _native.Network(flags)
        # One object for each, since scripts compare them.
        self._tensors: list[ITensor] = []
        # Scripts assign to a layer's __class__, which must not outlast their use of it.
        self._layers: WeakValueDictionary[int, ILayer] = WeakValueDictionary()
        self._weights: dict[tuple[int, int, int], Weights] = {}

    @property
    def has_implicit_batch_dimension(self) -> bool:
        return self._native.has_implicit_batch()

    @property
    def name(self) -> str:
        return self._native.name

    @name.setter
    def name(self, name: str) -> None:
        self._native.name = name

    @property
    def flags(self) -> int:
        return self._native.flags()

    def get_flag(self, flag: NetworkDefinitionCreationFlag) -> bool:
        return bool(self.flags & bit(flag))

    @property
    def num_inputs(self) -> int:
        return len(self._native.inputs())

    @property
    def num_outputs(self) -> int:
        return len(self._native.outputs())

    @property
    def num_layers(self) -> int:
        return self._native.layer_count()

    def set_weights_name(self, weights: WeightsLike, name: str) -> bool:
        """For a Refitter. The weights are known by their address, as a layer was given them."""
        given = weights if isinstance(weights, Weights) else Weights(weights)
        with self._log.catching():
            _native.set_weights_name(self._native, given._address, given.size, name)
            self._weights.setdefault((int(given.dtype), given._address, given.size), given)
            return True
        return False

    def mark_weights_refittable(self, name: str) -> bool:
        return self._mark_refittable(name, True)

    def unmark_weights_refittable(self, name: str) -> bool:
        return self._mark_refittable(name, False)

    def are_weights_marked_refittable(self, name: str) -> bool:
        return _native.is_marked_refittable(self._native, name)

    def _mark_refittable(self, name: str, is_refittable: bool) -> bool:
        with self._log.catching():
            _native.mark_refittable(self._native, name, is_refittable)
            return True
        return False

    def get_input(self, index: int) -> ITensor | None:
        with self._log.catching():
            return self._tensors[self._native.input_at(index)]
        return None

    def get_output(self, index: int) -> ITensor | None:
        with self._log.catching():
            return self._tensors[self._native.output_at(index)]
        return None

    def get_layer(self, index: int) -> ILayer | None:
        with self._log.catching():
            return self[self._native.layer_at(index)]
        return None

    def __len__(self) -> int:
        return self.num_layers

    def __getitem__(self, index: int) -> ILayer:
        id = range(len(self))[index]
        return self._layers.setdefault(id, ILayer(self, id))

    def __iter__(self) -> Iterator[ILayer]:
        return (self[id] for id in range(len(self)))

    def mark_output(self, tensor: ITensor) -> None:
        with self._log.catching():
            self._native.mark_output(self._id_of(tensor))

    def unmark_output(self, tensor: ITensor) -> None:
        self._native.unmark_output(self._id_of(tensor))

    def mark_output_for_shapes(self, tensor: ITensor) -> bool:
        """It lies in host memory, and `infer_shapes` writes it."""
        with self._log.catching():
            self._native.mark_shape_output(self._id_of(tensor))
            return True
        return False

    def unmark_output_for_shapes(self, tensor: ITensor) -> bool:
        was_marked = tensor.is_network_output and tensor.is_shape_tensor
        if was_marked:
            self.unmark_output(tensor)
        return was_marked

    def remove_tensor(self, tensor: ITensor) -> None:
        with self._log.catching():
            self._native.remove_tensor(self._id_of(tensor))

    def add_input(self, name: str, dtype: DataType, shape: ShapeLike) -> ITensor | None:
        with self._log.catching():
            id = self._native.add_input(name, int(DataType(dtype)), to_shape(shape))
            self._wrap_tensors()
            return self._tensors[id]
        return None

    # Element by element

    def add_activation(
        self, input: ITensor, type: ActivationType
    ) -> _layers.IActivationLayer | None:
        return self._add(_layers.IActivationLayer, [input], type=type)

    def add_unary(self, input: ITensor, op: UnaryOperation) -> _layers.IUnaryLayer | None:
        return self._add(_layers.IUnaryLayer, [input], op=op)

    def add_elementwise(
        self, input1: ITensor, input2: ITensor, op: ElementWiseOperation
    ) -> _layers.IElementWiseLayer | None:
        return self._add(_layers.IElementWiseLayer, [input1, input2], op=op)

    def add_select(
        self, condition: ITensor, then_input: ITensor, else_input: ITensor
    ) -> _layers.ISelectLayer | None:
        return self._add(_layers.ISelectLayer, [condition, then_input, else_input])

    def add_parametric_relu(
        self, input: ITensor, slopes: ITensor
    ) -> _layers.IParametricReLULayer | None:
        return self._add(_layers.IParametricReLULayer, [input, slopes])

    def add_scale(
        self,
        input: ITensor,
        mode: ScaleMode,
        shift: WeightsLike = None,
        scale: WeightsLike = None,
        power: WeightsLike = None,
    ) -> _layers.IScaleLayer | None:
        return self._add(
            _layers.IScaleLayer, [input], mode=mode, shift=shift, scale=scale, power=power
        )

    def add_scale_nd(
        self,
        input: ITensor,
        mode: ScaleMode,
        shift: WeightsLike = None,
        scale: WeightsLike = None,
        power: WeightsLike = None,
        channel_axis: int | None = None,
    ) -> _layers.IScaleLayer | None:
        return self._add(
            _layers.IScaleLayer,
            [input],
            mode=mode,
            shift=shift,
            scale=scale,
            power=power,
            channel_axis=channel_axis,
        )

    def add_identity(self, input: ITensor) -> _layers.IIdentityLayer | None:
        return self._add(_layers.IIdentityLayer, [input])

    def add_cast(self, input: ITensor, to_type: DataType) -> _layers.ICastLayer | None:
        return self._add(_layers.ICastLayer, [input], to_type=to_type)

    def add_quantize(
        self, input: ITensor, scale: ITensor, output_type: DataType | None = None
    ) -> _layers.IQuantizeLayer | None:
        return self._add(_layers.IQuantizeLayer, [input, scale], to_type=output_type)

    def add_dequantize(
        self, input: ITensor, scale: ITensor, output_type: DataType | None = None
    ) -> _layers.IDequantizeLayer | None:
        return self._add(_layers.IDequantizeLayer, [input, scale], to_type=output_type)

    # Windows and products

    def add_convolution_nd(
        self,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: ShapeLike,
        kernel: WeightsLike,
        bias: WeightsLike = None,
    ) -> _layers.IConvolutionLayer | None:
        return self._add(
            _layers.IConvolutionLayer,
            [input],
            num_output_maps=num_output_maps,
            kernel_size_nd=kernel_shape,
            kernel=kernel,
            bias=bias,
        )

    def add_deconvolution_nd(
        self,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: ShapeLike,
        kernel: WeightsLike,
        bias: WeightsLike = None,
    ) -> _layers.IDeconvolutionLayer | None:
        return self._add(
            _layers.IDeconvolutionLayer,
            [input],
            num_output_maps=num_output_maps,
            kernel_size_nd=kernel_shape,
            kernel=kernel,
            bias=bias,
        )

    def add_pooling_nd(
        self, input: ITensor, type: PoolingType, window_size: ShapeLike
    ) -> _layers.IPoolingLayer | None:
        return self._add(_layers.IPoolingLayer, [input], type=type, window_size_nd=window_size)

    def add_lrn(
        self, input: ITensor, window: int, alpha: float, beta: float, k: float
    ) -> _layers.ILRNLayer | None:
        return self._add(
            _layers.ILRNLayer, [input], window_size=window, alpha=alpha, beta=beta, k=k
        )

    def add_fully_connected(
        self, input: ITensor, num_outputs: int, kernel: WeightsLike, bias: WeightsLike = None
    ) -> _layers.IFullyConnectedLayer | None:
        return self._add(
            _layers.IFullyConnectedLayer,
            [input],
            num_output_channels=num_outputs,
            kernel=kernel,
            bias=bias,
        )

    def add_matrix_multiply(
        self, input0: ITensor, op0: MatrixOperation, input1: ITensor, op1: MatrixOperation
    ) -> _layers.IMatrixMultiplyLayer | None:
        return self._add(_layers.IMatrixMultiplyLayer, [input0, input1], op0=op0, op1=op1)

    def add_einsum(self, inputs: Iterable[ITensor], equation: str) -> _layers.IEinsumLayer | None:
        return self._add(_layers.IEinsumLayer, inputs, equation=equation)

    # Attention

    def add_attention_v2(
        self,
        query: ITensor,
        key: ITensor,
        value: ITensor,
        norm_op: AttentionNormalizationOp,
        causal_kind: CausalMaskKind,
    ) -> _layers.IAttention | None:
        return self._add(
            _layers.IAttention, [query, key, value], norm_op=norm_op, causal_kind=causal_kind
        )

    def add_attention(
        self,
        query: ITensor,
        key: ITensor,
        value: ITensor,
        norm_op: AttentionNormalizationOp,
        causal: bool,
    ) -> _layers.IAttention | None:
        return self._add(_layers.IAttention, [query, key, value], norm_op=norm_op, causal=causal)

    def add_rotary_embedding(
        self,
        input: ITensor,
        cos_cache: ITensor,
        sin_cache: ITensor,
        interleaved: bool,
        rotary_embedding_dim: int,
    ) -> _layers.IRotaryEmbeddingLayer | None:
        return self._add(
            _layers.IRotaryEmbeddingLayer,
            [input, cos_cache, sin_cache],
            interleaved=interleaved,
            rotary_embedding_dim=rotary_embedding_dim,
        )

    def add_kv_cache_update(
        self, cache: ITensor, update: ITensor, write_indices: ITensor, cache_mode: KVCacheMode
    ) -> _layers.IKVCacheUpdateLayer | None:
        return self._add(
            _layers.IKVCacheUpdateLayer, [cache, update, write_indices], cache_mode=cache_mode
        )

    # Along axes

    def add_reduce(
        self, input: ITensor, op: ReduceOperation, axes: int, keep_dims: bool
    ) -> _layers.IReduceLayer | None:
        return self._add(_layers.IReduceLayer, [input], op=op, axes=axes, keep_dims=keep_dims)

    def add_softmax(self, input: ITensor) -> _layers.ISoftMaxLayer | None:
        return self._add(_layers.ISoftMaxLayer, [input])

    def add_normalization(
        self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int
    ) -> _layers.INormalizationLayer | None:
        return self._add(_layers.INormalizationLayer, [input, scale, bias], axes=axesMask)

    add_normalization_v2 = add_normalization  # Either takes a scale for each channel or group.

    def add_cumulative(
        self, input: ITensor, axis: ITensor, op: CumulativeOperation, exclusive: bool, reverse: bool
    ) -> _layers.ICumulativeLayer | None:
        return self._add(
            _layers.ICumulativeLayer, [input, axis], op=op, exclusive=exclusive, reverse=reverse
        )

    def add_topk(
        self,
        input: ITensor,
        op: TopKOperation,
        k: int,
        axes: int,
        indices_type: DataType | None = None,
    ) -> _layers.ITopKLayer | None:
        return self._add(
            _layers.ITopKLayer, [input], op=op, k=k, axes=axes, indices_type=indices_type
        )

    def add_nms(
        self,
        boxes: ITensor,
        scores: ITensor,
        max_output_boxes_per_class: ITensor,
        indices_type: DataType | None = None,
    ) -> _layers.INMSLayer | None:
        return self._add(
            _layers.INMSLayer,
            [boxes, scores, max_output_boxes_per_class],
            indices_type=indices_type,
        )

    # Shapes

    def add_constant(self, shape: ShapeLike, weights: WeightsLike) -> _layers.IConstantLayer | None:
        return self._add(_layers.IConstantLayer, [], shape=shape, weights=weights)

    def add_fill(
        self, shape: ShapeLike, op: FillOperation, output_type: DataType | None = None
    ) -> _layers.IFillLayer | None:
        return self._add(_layers.IFillLayer, [], shape=shape, operation=op, to_type=output_type)

    def add_shape(self, input: ITensor) -> _layers.IShapeLayer | None:
        return self._add(_layers.IShapeLayer, [input])

    def add_assertion(self, condition: ITensor, message: str) -> _layers.IAssertionLayer | None:
        return self._add(_layers.IAssertionLayer, [condition], message=message)

    def add_shuffle(self, input: ITensor) -> _layers.IShuffleLayer | None:
        return self._add(_layers.IShuffleLayer, [input])

    def add_squeeze(self, input: ITensor, axes: ITensor) -> _layers.ISqueezeLayer | None:
        return self._add(_layers.ISqueezeLayer, [input, axes])

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> _layers.IUnsqueezeLayer | None:
        return self._add(_layers.IUnsqueezeLayer, [input, axes])

    def add_concatenation(self, inputs: Iterable[ITensor]) -> _layers.IConcatenationLayer | None:
        return self._add(_layers.IConcatenationLayer, inputs)

    def add_padding_nd(
        self, input: ITensor, pre_padding: ShapeLike, post_padding: ShapeLike
    ) -> _layers.IPaddingLayer | None:
        return self._add(
            _layers.IPaddingLayer, [input], pre_padding_nd=pre_padding, post_padding_nd=post_padding
        )

    def add_resize(self, input: ITensor) -> _layers.IResizeLayer | None:
        return self._add(_layers.IResizeLayer, [input])

    # By position

    def add_slice(
        self, input: ITensor, start: ShapeLike, shape: ShapeLike, stride: ShapeLike
    ) -> _layers.ISliceLayer | None:
        return self._add(_layers.ISliceLayer, [input], start=start, shape=shape, stride=stride)

    def add_gather(
        self, input: ITensor, indices: ITensor, axis: int
    ) -> _layers.IGatherLayer | None:
        return self._add(_layers.IGatherLayer, [input, indices], axis=axis)

    def add_gather_v2(
        self, input: ITensor, indices: ITensor, mode: GatherMode
    ) -> _layers.IGatherLayer | None:
        return self._add(_layers.IGatherLayer, [input, indices], mode=mode)

    def add_scatter(
        self, data: ITensor, indices: ITensor, updates: ITensor, mode: ScatterMode
    ) -> _layers.IScatterLayer | None:
        return self._add(_layers.IScatterLayer, [data, indices, updates], mode=mode)

    def add_one_hot(
        self, indices: ITensor, values: ITensor, depth: ITensor, axis: int
    ) -> _layers.IOneHotLayer | None:
        return self._add(_layers.IOneHotLayer, [indices, values, depth], axis=axis)

    def add_non_zero(
        self, input: ITensor, indices_type: DataType | None = None
    ) -> _layers.INonZeroLayer | None:
        return self._add(_layers.INonZeroLayer, [input], indices_type=indices_type)

    def add_grid_sample(self, input: ITensor, grid: ITensor) -> _layers.IGridSampleLayer | None:
        return self._add(_layers.IGridSampleLayer, [input, grid])

    # Plugins

    def add_plugin_v2(
        self, inputs: Iterable[ITensor], plugin: IPluginV2
    ) -> _layers.IPluginV2Layer | None:
        return self._add_plugin(_layers.IPluginV2Layer, inputs, [], plugin)

    def add_plugin_v3(
        self, inputs: Iterable[ITensor], shape_inputs: Iterable[ITensor], plugin: IPluginV3
    ) -> _layers.IPluginV3Layer | None:
        return self._add_plugin(_layers.IPluginV3Layer, inputs, list(shape_inputs), plugin)

    def _add_plugin(
        self,
        kind: type[_Layer],
        inputs: Iterable[ITensor],
        shape_inputs: list[ITensor],
        plugin: IPluginV2 | IPluginV3,
    ) -> _Layer | None:
        if not isinstance(plugin, IPluginV2 | IPluginV3):
            raise TypeError(f"expected a plugin, not {plugin!r}")
        ids = [self._id_of(tensor) for tensor in (*inputs, *shape_inputs)]
        with self._log.catching():
            if isinstance(plugin, NativePlugin):
                id = _native.add_plugin_layer(self._native, ids, len(shape_inputs), plugin._native)
            else:
                adapter = V3Adapter(plugin) if isinstance(plugin, IPluginV3) else V2Adapter(plugin)
                id = _native.add_python_plugin_layer(
                    self._native, int(kind._TYPE), ids, len(shape_inputs), adapter.clone()
                )
            self._wrap_tensors()
            return kind(self, id)
        return None

    # Control flow

    def add_loop(self) -> ILoop | None:
        with self._log.catching():
            return ILoop(self, self._native.add_construct(True))
        return None

    def add_if_conditional(self) -> IIfConditional | None:
        with self._log.catching():
            return IIfConditional(self, self._native.add_construct(False))
        return None

    # Release 8's names for the two-dimensional forms.
    add_convolution = add_convolution_nd
    add_deconvolution = add_deconvolution_nd
    add_pooling = add_pooling_nd
    add_padding = add_padding_nd

    def _add(
        self,
        kind: type[_Layer],
        inputs: Iterable[ITensor],
        construct: int | None = None,
        /,
        **properties: object,
    ) -> _Layer | None:
        """Properties that are None keep their defaults."""
        settings = {}
        for name, value in properties.items():
            if value is not None:
                setting: Setting[object] = getattr(kind, name)
                settings[setting.fields[0]] = setting.to_native(self, value)
        ids = [self._id_of(tensor) for tensor in inputs]
        with self._log.catching():
            id = self._native.add_layer(int(kind._TYPE), ids, settings, construct)
            self._wrap_tensors()
            return kind(self, id)
        return None

    def _id_of(self, tensor: ITensor) -> int:
        if not isinstance(tensor, ITensor) or tensor._network is not self:
            raise TypeError(f"expected a tensor of this network, not {tensor!r}")
        return tensor._id

    def _wrap_tensors(self) -> None:
        for id in range(len(self._tensors), self._native.tensor_count()):
            self._tensors.append(ITensor(self, id))
