"""What all layers share, and how their properties reach src/tensorrt/layer_settings.h."""

import numbers
import operator
from collections.abc import Callable, Iterable
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from .. import _native
from .._native import Error
from ._basics import Dims, to_dims, to_shape
from ._enums import DataType, LayerType
from ._release import GoneIn11
from ._tensor import ITensor
from ._weights import Permutation, Weights

if TYPE_CHECKING:
    from ._network import INetworkDefinition

_Value = TypeVar("_Value")
_Member = TypeVar("_Member", bound=Enum)


@GoneIn11(
    "precision",
    "precision_is_set",
    "reset_precision",
    "set_output_type",
    "output_type_is_set",
    "reset_output_type",
)
class ILayer:
    """A node of the parsed model, or an added layer."""

    __slots__ = ("__weakref__", "_id", "_network")
    _TYPE: ClassVar[LayerType]  # Of a subclass.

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
    def metadata(self) -> str:
        return self._native.metadata

    @metadata.setter
    def metadata(self, text: str) -> None:
        self._native.metadata = text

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
        self._network._native.reset_output_type(self._id, index)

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

    def set_input(self, index: int, tensor: ITensor) -> None:
        with self._network._log.catching():
            self._network._native.set_input(self._id, index, self._network._id_of(tensor))

    def _pick(self, ids: list[int | None], index: int) -> ITensor | None:
        id = ids[index] if 0 <= index < len(ids) else None
        return None if id is None else self._network._tensors[id]

    def __dir__(self) -> list[str]:
        """Polygraphy prints all that a subclass adds, and a parsed layer has none of that."""
        names = dir(ILayer if self._native.is_parsed() else self.__class__)
        return [name for name in names if not name.startswith("_")]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ILayer) and (other._network, other._id) == (
            self._network,
            self._id,
        )

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        return f"<ILayer {self.name!r}: {LayerType(self._native.type()).name}>"


class Setting(Generic[_Value]):
    """A property that reads the first of some native settings, and writes them all."""

    def __init__(
        self, fields: Iterable[str], read: Callable[[Any], _Value], write: Callable[[Any], object]
    ) -> None:
        self.fields, self._read, self._write = tuple(fields), read, write

    def __get__(self, layer: ILayer | None, owner: object = None) -> _Value:
        if layer is None:
            return self  # type: ignore[return-value]
        try:
            return self.from_native(layer, layer._network._native.get(layer._id, self.fields[0]))
        except Error as error:
            raise AttributeError(str(error)) from None

    def __set__(self, layer: ILayer, value: Any) -> None:
        converted = self.to_native(layer._network, value)
        with layer._network._log.catching():
            for field in self.fields:
                layer._network._native.set(layer._id, field, converted)

    def from_native(self, layer: ILayer, value: Any) -> _Value:
        return self._read(value)

    def to_native(self, network: "INetworkDefinition", value: Any) -> object:
        return self._write(value)


class OwnType(Setting[Any]):
    """An activation's or a pool's `type`, which hides ILayer's. A parsed layer has only that."""

    def __init__(self, kind: type[Enum]) -> None:
        super().__init__(["operation"], kind, lambda value: kind(value).value)

    def __get__(self, layer: ILayer | None, owner: object = None) -> Any:
        if layer is not None and layer._native.is_parsed():
            return LayerType(layer._native.type())
        return super().__get__(layer, owner)


class ResultType(Setting[DataType]):
    """Unless it is set, that of an output."""

    def __init__(self) -> None:
        super().__init__(["to_type"], DataType, lambda value: int(DataType(value)))

    def from_native(self, layer: ILayer, value: Any) -> DataType:
        return layer.get_output_type(0) if value is None else DataType(value)


class WeightsSetting(Setting[Any]):
    """The native layer borrows them, so the network keeps them."""

    def __init__(self, field: str) -> None:
        super().__init__([field], tuple, Weights)

    def from_native(self, layer: ILayer, value: Any) -> Any:
        return layer._network._weights.get(value, Weights()).numpy()

    def to_native(self, network: "INetworkDefinition", value: Any) -> object:
        if not isinstance(value, Weights):
            value = Weights() if value is None else Weights(value)
        key = (int(value.dtype), value._address, value.size)
        if value._array is not None or key not in network._weights:
            network._weights[key] = value
        return key


def _to_int64(value: Any) -> int:
    number = operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{number} does not fit in 64 bits")
    return number


def _to_sizes(shape: Any) -> list[int]:
    return [_to_int64(size) for size in to_shape(shape)]


def integer(field: str) -> Setting[int]:
    return Setting([field], int, _to_int64)


def flag(field: str) -> Setting[bool]:
    return Setting([field], bool, bool)


def real(field: str) -> Setting[float]:
    return Setting([field], float, float)


def number(field: str) -> Setting[int | float]:
    """An integer stays one."""

    def write(value: Any) -> int | float:
        return _to_int64(value) if isinstance(value, numbers.Integral) else float(value)

    return Setting([field], write, write)


def member(field: str, kind: type[_Member]) -> Setting[_Member]:
    return Setting([field], kind, lambda value: kind(value).value)


def dims(*fields: str) -> Setting[Dims]:
    return Setting(fields, to_dims, _to_sizes)


def permutation(field: str) -> Setting[Permutation]:
    return Setting([field], Permutation, lambda order: _to_sizes(Permutation(order)))
