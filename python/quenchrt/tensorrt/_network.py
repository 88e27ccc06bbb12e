"""A network, its layers and its tensors."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import _native
from .._native import Error
from ._basics import Dims, Scoped, ShapeLike, bit, to_dims, to_shape
from ._enums import DataType, LayerType, NetworkDefinitionCreationFlag, TensorLocation
from ._logging import Log

if TYPE_CHECKING:
    from ._builder import Builder


class ITensor:
    __slots__ = ("__weakref__", "_id", "_network")

    def __init__(self, network: "INetworkDefinition", id: int) -> None:
        self._network, self._id = network, id
        self.name = self.name  # One that is not UTF-8 becomes the text that scripts know it by.

    @property
    def _native(self) -> _native.NetworkTensor:
        return self._network._native.tensor(self._id)

    @property
    def name(self) -> str:
        return self._native.name

    @name.setter
    def name(self, name: str) -> None:
        self._native.name = name

    @property
    def allowed_formats(self) -> int:
        return self._native.allowed_formats

    @allowed_formats.setter
    def allowed_formats(self, formats: int) -> None:
        self._native.allowed_formats = formats

    @property
    def dynamic_range(self) -> tuple[float, float] | None:
        return self._native.dynamic_range

    @dynamic_range.setter
    def dynamic_range(self, bounds: tuple[float, float] | None) -> None:
        self._native.dynamic_range = bounds

    def set_dynamic_range(self, min: float, max: float) -> bool:
        with self._network._log.catching():
            self._native.set_dynamic_range(min, max)
            return True
        return False

    def get_dynamic_range(self) -> float:
        """The largest magnitude, since ranges are symmetric."""
        return self._native.largest_magnitude()

    def reset_dynamic_range(self) -> None:
        self.dynamic_range = None

    @property
    def dtype(self) -> DataType:
        """Setting it changes the type of the binding, if this is an input or an output."""
        return DataType(self._network._native.dtype_of(self._id))

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._native.set_dtype(int(DataType(dtype)))

    @property
    def shape(self) -> Dims:
        return to_dims(self._network._native.shape_of(self._id))

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        with self._network._log.catching():
            self._network._native.set_shape(self._id, to_shape(shape))

    @property
    def is_network_input(self) -> bool:
        return self._network._native.is_input(self._id)

    @property
    def is_network_output(self) -> bool:
        return self._network._native.is_output(self._id)

    @property
    def is_shape_tensor(self) -> bool:
        return self._network._native.is_shape_tensor(self._id)

    @property
    def is_execution_tensor(self) -> bool:
        return not self.is_shape_tensor

    @property
    def location(self) -> TensorLocation:
        return TensorLocation.HOST if self.is_shape_tensor else TensorLocation.DEVICE

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}>"


class ILayer:
    """One ONNX node."""

    __slots__ = ("__weakref__", "_id", "_network")

    def __init__(self, network: "INetworkDefinition", id: int) -> None:
        self._network, self._id = network, id

    @property
    def _native(self) -> _native.Layer:
        return self._network._native.layer(self._id)

    @property
    def name(self) -> str:
        return self._native.name

    @name.setter
    def name(self, name: str) -> None:
        self._native.name = name

    @property
    def precision(self) -> DataType:
        precision = self._native.precision()
        return DataType.FLOAT if precision is None else DataType(precision)

    @precision.setter
    def precision(self, precision: DataType) -> None:
        with self._network._log.catching():
            self._network._native.set_precision(self._id, int(DataType(precision)))

    @property
    def precision_is_set(self) -> bool:
        return self._native.precision() is not None

    def reset_precision(self) -> None:
        self._native.reset_precision()

    def set_output_type(self, index: int, dtype: DataType) -> None:
        """How the layer stores its result. A binding's type is its tensor's `dtype`."""
        with self._network._log.catching():
            self._network._native.set_output_type(self._id, index, int(DataType(dtype)))

    def get_output_type(self, index: int) -> DataType:
        if (chosen := self._native.output_type(index)) is not None:
            return DataType(chosen)
        output = self.get_output(index)
        return output.dtype if output else DataType.FLOAT

    def output_type_is_set(self, index: int) -> bool:
        return self._native.output_type(index) is not None

    def reset_output_type(self, index: int) -> None:
        self._native.reset_output_type(index)

    @property
    def type(self) -> LayerType:
        return LayerType(self._native.type())

    @property
    def num_inputs(self) -> int:
        return len(self._native.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._native.outputs)

    def get_input(self, index: int) -> ITensor | None:
        return self._pick(self._native.inputs, index)

    def get_output(self, index: int) -> ITensor | None:
        return self._pick(self._native.outputs, index)

    def _pick(self, ids: list[int | None], index: int) -> ITensor | None:
        id = ids[index] if 0 <= index < len(ids) else None
        return None if id is None else self._network._tensors[id]

    def __repr__(self) -> str:
        return f"<ILayer {self.name!r}: {self._native.op_type()}>"


class INetworkDefinition(Scoped):
    """Filled by an OnnxParser."""

    __slots__ = ("__weakref__", "_layers", "_log", "_native", "_tensors", "builder")
    has_implicit_batch_dimension = False

    def __init__(self, builder: "Builder", log: Log, flags: int) -> None:
        self.builder, self._log = builder, log
        self._native = _native.Network(flags)
        # One object for each, since scripts compare them.
        self._tensors: list[ITensor] = []
        self._layers: list[ILayer] = []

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
        return len(self._layers)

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
            return self._layers[self._native.layer_at(index)]
        return None

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]

    def __iter__(self) -> Iterator[ILayer]:
        return iter(self._layers[:])

    def mark_output(self, tensor: ITensor) -> None:
        with self._log.catching():
            self._native.mark_output(self._id_of(tensor))

    def unmark_output(self, tensor: ITensor) -> None:
        self._native.unmark_output(self._id_of(tensor))

    def add_identity(self, input: ITensor) -> ILayer:
        return self._added(self._native.add_identity(self._id_of(input)))

    def add_cast(self, input: ITensor, to_type: DataType) -> ILayer:
        try:
            return self._added(self._native.add_cast(self._id_of(input), int(DataType(to_type))))
        except Error as error:
            raise ValueError(str(error)) from None

    def __getattr__(self, name: str) -> object:
        hint = ". Quench builds from ONNX, so add the layer to the model" * name.startswith("add_")
        raise AttributeError(f"INetworkDefinition has no attribute {name!r}{hint}")

    def _id_of(self, tensor: ITensor) -> int:
        if not isinstance(tensor, ITensor) or tensor._network is not self:
            raise TypeError(f"expected a tensor of this network, not {tensor!r}")
        return tensor._id

    def _added(self, layer: int) -> ILayer:
        self._wrap_additions()
        return self._layers[layer]

    def _wrap_additions(self) -> None:
        for id in range(len(self._tensors), self._native.tensor_count()):
            self._tensors.append(ITensor(self, id))
        for id in range(len(self._layers), self._native.layer_count()):
            self._layers.append(ILayer(self, id))
