"""A parsed model and a script's edits to it, which are applied when it is built."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .. import _native
from .._native import Error
from ._basics import (
    DATA_TYPES,
    NUMPY_NAMES,
    Dims,
    Scoped,
    Shape,
    ShapeLike,
    bit,
    to_dims,
    to_shape,
)
from ._enums import DataType, LayerType, NetworkDefinitionCreationFlag, TensorFormat, TensorLocation
from ._layer_types import layer_type
from ._logging import Log

if TYPE_CHECKING:
    from ._builder import Builder

_Item = TypeVar("_Item")


class _Type(NamedTuple):
    """What the model says of a tensor. None where it does not."""

    dtype: str | None = None
    shape: Sequence[int] | None = None
    is_shape_input: bool = False


class ITensor:
    __slots__ = (
        "__weakref__",
        "_dtype",
        "_key",
        "_network",
        "_shape",
        "allowed_formats",
        "dynamic_range",
        "name",
    )

    def __init__(self, network: "INetworkDefinition", key: bytes) -> None:
        self._network = network
        self._key = key  # Its name in the model, which renaming leaves alone.
        self._dtype: DataType | None = None
        self._shape: Shape | None = None
        self.name = key.decode(errors="backslashreplace")
        self.allowed_formats = bit(TensorFormat.LINEAR)
        self.dynamic_range: tuple[float, float] | None = None

    def set_dynamic_range(self, min: float, max: float) -> bool:
        if not -math.inf < min <= max < math.inf or min == max == 0:
            return self._network._log.error(f'({min}, {max}) is no range for "{self.name}"')
        self.dynamic_range = min, max
        return True

    def get_dynamic_range(self) -> float:
        """The largest magnitude, since ranges are symmetric."""
        return max(map(abs, self.dynamic_range or (0.0,)))

    def reset_dynamic_range(self) -> None:
        self.dynamic_range = None

    @property
    def dtype(self) -> DataType:
        """Setting it changes the type of the binding, if this is an input or an output."""
        return self._dtype or DATA_TYPES[self._network._type_of(self).dtype or "float32"]

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._dtype = DataType(dtype)

    @property
    def shape(self) -> Dims:
        shape = self._shape if self._shape is not None else self._network._type_of(self).shape
        return to_dims(shape)

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        if self.is_network_input:
            self._shape = to_shape(shape)
            self._network._types.clear()
        else:
            self._network._log.error(f'"{self.name}" is not an input, so its shape is deduced')

    @property
    def is_network_input(self) -> bool:
        return self in self._network._inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._network._outputs

    @property
    def is_shape_tensor(self) -> bool:
        return self.is_network_input and self._network._type_of(self).is_shape_input

    @property
    def is_execution_tensor(self) -> bool:
        return not self.is_shape_tensor

    @property
    def location(self) -> TensorLocation:
        return TensorLocation.HOST if self.is_shape_tensor else TensorLocation.DEVICE

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}>"

    def _name_in_engine(self) -> bytes:
        return self.name.encode() if self.is_network_input or self.is_network_output else self._key

    def _port(self) -> tuple[bytes, bytes, str | None, Shape | None]:
        own = self._network._type_of(self).dtype
        dtype = NUMPY_NAMES.get(self._dtype, "") if self._dtype else own
        is_scaled = dtype == "int8" and own in ("float32", "float16", "bfloat16")
        if dtype == "" or is_scaled:
            raise Error(f'"{self.name}" cannot be bound as {self._dtype}. Use FLOAT or HALF')
        if not self.allowed_formats & bit(TensorFormat.LINEAR):
            raise Error(f'the allowed_formats of "{self.name}" lack LINEAR, the only one. Add it')
        return self._key, self.name.encode(), dtype, self._shape


class ILayer:
    """One ONNX node."""

    __slots__ = (
        "__weakref__",
        "_inputs",
        "_name",
        "_network",
        "_op_type",
        "_output_types",
        "_outputs",
        "_precision",
        "name",
    )

    def __init__(
        self,
        network: "INetworkDefinition",
        name: str,
        op_type: str,
        inputs: list[ITensor | None],
        outputs: list[ITensor | None],
    ) -> None:
        self._network = network
        self._name = self.name = name  # The first stays as the model has it.
        self._op_type = op_type
        self._inputs, self._outputs = inputs, outputs
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}

    @property
    def precision(self) -> DataType:
        return DataType.FLOAT if self._precision is None else self._precision

    @precision.setter
    def precision(self, precision: DataType) -> None:
        if self._may_be_constrained():
            self._precision = DataType(precision)

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        """How the layer stores its result. A binding's type is its tensor's `dtype`."""
        if self.get_output(index) is None:
            self._network._log.error(f'layer "{self.name}" has no output {index}')
        elif self._may_be_constrained():
            self._output_types[index] = DataType(dtype)

    def get_output_type(self, index: int) -> DataType:
        output = self.get_output(index)
        return self._output_types.get(index, output.dtype if output else DataType.FLOAT)

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)

    def _may_be_constrained(self) -> bool:
        return not self._network._is_strongly_typed() or self._network._log.error(
            f'layer "{self.name}" is in a strongly typed network, which takes its types from the '
            "model. Use add_cast, or a weakly typed network"
        )

    @property
    def type(self) -> LayerType:
        return layer_type(self._op_type)

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor | None:
        return self._inputs[index] if 0 <= index < len(self._inputs) else None

    def get_output(self, index: int) -> ITensor | None:
        return self._outputs[index] if 0 <= index < len(self._outputs) else None

    def __repr__(self) -> str:
        return f"<ILayer {self.name!r}: {self._op_type}>"


class INetworkDefinition(Scoped):
    """Filled by an OnnxParser."""

    __slots__ = (
        "__weakref__",
        "_declared",
        "_flags",
        "_inputs",
        "_layers",
        "_log",
        "_model",
        "_outputs",
        "_tensors",
        "_types",
        "builder",
        "name",
    )
    has_implicit_batch_dimension = False

    def __init__(self, builder: "Builder", log: Log, flags: int) -> None:
        self.builder = builder
        self.name = "Unnamed Network 0"
        self._log, self._flags = log, flags
        self._model: _native.Model | None = None
        self._tensors: dict[bytes, ITensor] = {}
        self._layers: list[ILayer] = []
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._declared: dict[bytes, _Type] = {}
        self._types: dict[bytes, _Type] = {}  # Deduced as needed.

    @property
    def flags(self) -> int:
        return self._flags

    def get_flag(self, flag: NetworkDefinitionCreationFlag) -> bool:
        return bool(self._flags & bit(flag))

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    @property
    def num_layers(self) -> int:
        return len(self._layers)

    def get_input(self, index: int) -> ITensor | None:
        return self._pick(self._inputs, index, "input")

    def get_output(self, index: int) -> ITensor | None:
        return self._pick(self._outputs, index, "output")

    def get_layer(self, index: int) -> ILayer | None:
        return self._pick(self._layers, index, "layer")

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]

    def __iter__(self) -> Iterator[ILayer]:
        return iter(self._layers[:])

    def mark_output(self, tensor: ITensor) -> None:
        if self._own(tensor).is_network_input:
            self._log.error(f'"{tensor.name}" is an input. Mark the output of add_identity instead')
        elif not tensor.is_network_output:
            self._outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if self._own(tensor).is_network_output:
            self._outputs.remove(tensor)

    def add_identity(self, input: ITensor) -> ILayer:
        return self._add_cast(self._own(input), None)[0]

    def add_cast(self, input: ITensor, to_type: DataType) -> ILayer:
        if to_type not in NUMPY_NAMES:
            raise ValueError(f"cannot cast to {to_type}")
        return self._add_cast(self._own(input), NUMPY_NAMES[to_type])[0]

    def __getattr__(self, name: str) -> object:
        hint = ". Quench builds from ONNX, so add the layer to the model" * name.startswith("add_")
        raise AttributeError(f"INetworkDefinition has no attribute {name!r}{hint}")

    def _is_strongly_typed(self) -> bool:
        return self.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED)

    def _pick(self, items: list[_Item], index: int, kind: str) -> _Item | None:
        if 0 <= index < len(items):
            return items[index]
        hint = "" if self._model else ". No model has been parsed: see parser.get_error"
        self._log.error(f"there is no {kind} {index}: the network has {len(items)}{hint}")
        return None

    def _own(self, tensor: ITensor) -> ITensor:
        if not isinstance(tensor, ITensor) or tensor._network is not self:
            raise TypeError(f"expected a tensor of this network, not {tensor!r}")
        return tensor

    def _tensor(self, key: bytes) -> ITensor:
        if key not in self._tensors:
            self._tensors[key] = ITensor(self, key)
        return self._tensors[key]

    def _parsed(self) -> _native.Model:
        if self._model is None:
            raise Error(
                "the network is empty. Parse a model first; parser.get_error has any faults"
            )
        return self._model

    def _add_cast(self, input: ITensor, dtype: str | None) -> tuple[ILayer, ITensor]:
        op_type = "Cast" if dtype else "Identity"
        name = f"(Unnamed Layer* {len(self._layers)}) [{op_type}]"
        key = f"{name}_output".encode()
        while key in self._tensors:
            key += b"_"
        output = self._tensor(key)
        self._parsed().add_cast(name, input._key, key, dtype)
        self._layers.append(ILayer(self, name, op_type, [input], [output]))
        source = self._type_of(input)
        self._types[key] = _Type(dtype or source.dtype, source.shape)
        return self._layers[-1], output

    def _fill(self, model: _native.Model, types: "dict[bytes, _native._Type]") -> None:
        self._model = model
        self._types = {key: _Type(*facts) for key, facts in types.items()}
        for name, op_type, *sides in model.nodes():
            inputs, outputs = ([self._tensor(k) if k else None for k in keys] for keys in sides)
            first = next(filter(None, outputs), None)
            name = name or f"node_of_{first.name if first else op_type}"
            self._layers.append(ILayer(self, name, op_type, inputs, outputs))
        for key, dtype, shape in model.inputs() + model.outputs():
            self._declared[key] = _Type(dtype, shape)
        self._inputs = [self._tensor(key) for key, _, _ in model.inputs()]
        for key in dict.fromkeys(key for key, _, _ in model.outputs()):
            self._outputs.append(self._as_output(self._tensor(key)))

    def _as_output(self, tensor: ITensor) -> ITensor:
        """Bindings go by name, so an input that is also an output gives its name to a copy."""
        if not tensor.is_network_input:
            return tensor
        _, copy = self._add_cast(tensor, None)
        copy.name, tensor.name = tensor.name, f"__{tensor.name}"
        return copy

    def _type_of(self, tensor: ITensor) -> _Type:
        if tensor._key not in self._types:
            self._deduce_types()
        deduced, declared = self._types[tensor._key], self._declared.get(tensor._key, _Type())
        return deduced._replace(
            dtype=declared.dtype or deduced.dtype,
            shape=declared.shape if deduced.shape is None else deduced.shape,
        )

    def _deduce_types(self) -> None:
        """Of what the outputs need first, since a node that nothing needs may be faulty."""
        inputs = [(x._key, x._key, None, x._shape) for x in self._inputs]
        for wanted in self._outputs, self._tensors.values():
            keys = [x._key for x in wanted if x._key not in self._types]
            if keys:
                model = self._parsed().copy()
                model.set_ports(inputs, [(key, key, None, None) for key in keys])
                self._types |= {key: _Type(*facts) for key, facts in model.survey()[1].items()}
        for key in self._tensors:
            self._types.setdefault(key, _Type())

    def _edited_model(self) -> _native.Model:
        model = self._parsed().copy()
        if not self._outputs:
            raise Error("the network has no outputs. Mark one with mark_output")
        for position, layer in enumerate(self._layers):
            if layer.name != layer._name:
                model.rename_node(position, layer.name)
        model.set_ports([x._port() for x in self._inputs], [y._port() for y in self._outputs])
        return model
