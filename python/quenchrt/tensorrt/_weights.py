"""Weights and permutations, as layers take them."""

import ctypes
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ._basics import NUMPY_NAMES, Dims, nptype, to_address
from ._enums import DataType

_TYPES = {name: dtype for dtype, name in NUMPY_NAMES.items()}
_TYPES |= {"bfloat16": DataType.BF16, "float8_e4m3fn": DataType.FP8}  # Of ml_dtypes.


class Weights:
    """`Weights(array)`, `Weights(type, ptr, count)`, or an empty `Weights(type)`.

    The values are read when the engine is built. An array is kept alive, and a pointer is not.
    """

    __slots__ = ("_address", "_array", "dtype", "size")

    def __init__(
        self, type: Any = DataType.FLOAT, ptr: Any = 0, count: int = 0, *, a: Any = None
    ) -> None:
        self._array: NDArray[Any] | None = None
        if a is None and isinstance(type, DataType):
            self.dtype, self._address, self.size = type, to_address(ptr), operator.index(count)
            return
        given = type if a is None else a
        if not isinstance(given, np.ndarray | np.generic):
            raise TypeError(f"weights must be a NumPy array, not {given.__class__.__name__}")
        if given.dtype.name not in _TYPES or not given.dtype.isnative:
            raise TypeError(f"weights cannot be {given.dtype}. Convert them with astype")
        self._array = np.ascontiguousarray(given).reshape(-1)
        self.dtype = _TYPES[given.dtype.name]
        self._address, self.size = self._array.ctypes.data, self._array.size

    @property
    def nbytes(self) -> int:
        return math.ceil(self.size * self.dtype.itemsize)

    def __len__(self) -> int:
        return self.size

    def numpy(self) -> "NDArray[Any] | Weights":
        """A flat view, or these weights themselves if NumPy lacks their type."""
        if self._array is not None:
            return self._array
        if self.dtype not in NUMPY_NAMES:
            return self
        if self._address == 0:
            return np.empty(0, nptype(self.dtype))
        memory = (ctypes.c_char * self.nbytes).from_address(self._address)
        return np.frombuffer(memoryview(memory), nptype(self.dtype))


WeightsLike = Weights | NDArray[Any] | None


class Permutation:
    """It always has 8 places, of which a layer reads as many as its tensor has axes."""

    __slots__ = ("_order",)

    def __init__(self, order: Iterable[SupportsIndex] = ()) -> None:
        self._order = list(Dims(order))
        self._order += [0] * (Dims.MAX_DIMS - len(self._order))

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[int]:
        return iter(self._order)

    def __getitem__(self, index: int) -> int:
        return self._order[index]

    def __setitem__(self, index: int, axis: int) -> None:
        self._order[operator.index(index)] = operator.index(axis)

    def __repr__(self) -> str:
        return repr(tuple(self._order))
