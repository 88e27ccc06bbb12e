"""A tensor of a network."""

from typing import TYPE_CHECKING

from .. import _native
from ._basics import Dims, ShapeLike, to_dims, to_shape
from ._enums import DataType, TensorLocation
from ._release import GoneIn11

if TYPE_CHECKING:
    from ._network import INetworkDefinition


@GoneIn11("dynamic_range", "set_dynamic_range", "get_dynamic_range", "reset_dynamic_range")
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
        self._network._native.set_dtype(self._id, int(DataType(dtype)))

    @property
    def shape(self) -> Dims:
        """Invalid, with an error in the log, if a layer before it is at fault."""
        with self._network._log.catching():
            return to_dims(self._network._native.shape_of(self._id))
        return to_dims(None)

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        with self._network._log.catching():
            self._network._native.set_shape(self._id, to_shape(shape))

    def get_dimension_name(self, index: int) -> str | None:
        return self._native.axis_names.get(index)

    def set_dimension_name(self, index: int, name: str | None) -> None:
        if not self.is_network_input or not 0 <= index < self.shape.__len__():
            self._network._log.error(f"{self.name!r} is not an input with an axis {index}")
            return
        names = {**self._native.axis_names, index: name}
        self._native.axis_names = {axis: label for axis, label in names.items() if label}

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

    @location.setter
    def location(self, location: TensorLocation) -> None:
        """No effect: it follows from how the tensor is used."""
        TensorLocation(location)

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}>"
