"""An engine's inputs and outputs, as its profiles narrow them."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import _native
from .._native import Error
from ._basics import DATA_TYPES, Corners, Shape
from ._enums import DataType


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    index: int
    is_input: bool
    dtype: DataType
    shape: Shape
    """-1 on an axis whose size varies within the profiles."""
    is_shape_input: bool
    depends_on_data: bool
    bounds: tuple[Corners | None, ...]
    """For each profile. None where it does not list this input."""

    def first_shape(self, profile: int) -> Shape | None:
        """An input's shape before it is set, if the profile leaves no choice."""
        bounds = self.bounds[profile]
        if bounds is not None and bounds[0] == bounds[2]:
            return bounds[0]
        return None if -1 in self.shape else self.shape


def describe(
    inputs: Sequence["_native._Binding"],
    outputs: Sequence["_native._Binding"],
    profiles: Sequence["_native._Profile"],
) -> list[Tensor]:
    tensors: list[Tensor] = []
    for index, (name, dtype, sizes, *kinds) in enumerate([*inputs, *outputs]):
        if dtype not in DATA_TYPES:
            raise Error(
                f'"{name}" is {dtype}, which TensorRT lacks. Build it through this interface'
            )
        is_input = index < len(inputs)
        bounds = tuple(_corners(each[index]) if is_input else None for each in profiles) or (None,)
        shape = _narrow(tuple(sizes), bounds)
        tensors.append(
            Tensor(name, index, is_input, DATA_TYPES[dtype], shape, kinds[0], kinds[1], bounds)
        )
    return tensors


def _corners(shapes: Sequence[Sequence[int]] | None) -> Corners | None:
    return None if shapes is None else (tuple(shapes[0]), tuple(shapes[1]), tuple(shapes[2]))


def _narrow(shape: Shape, bounds: Sequence[Corners | None]) -> Shape:
    if None in bounds:
        return shape
    corners = [corner for each in bounds for corner in each or ()]
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*corners, strict=True))
