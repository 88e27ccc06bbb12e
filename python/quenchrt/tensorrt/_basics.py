"""Shapes, element types and buffers, and what all of TensorRT's objects share."""

import ctypes
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ._enums import DataType

Shape = tuple[int, ...]
ShapeLike = Iterable[SupportsIndex]

_Self = TypeVar("_Self")

NUMPY_NAMES = {
    DataType.FLOAT: "float32",
    DataType.HALF: "float16",
    DataType.INT8: "int8",
    DataType.INT32: "int32",
    DataType.INT64: "int64",
    DataType.BOOL: "bool",
    DataType.UINT8: "uint8",
}


class Scoped:
    """Works in a `with` statement, whose end frees nothing: scripts go on using such objects.

    Subclasses have slots, so that assigning to an option that Quench lacks is an error.
    """

    __slots__ = ()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


class Dims:
    """A shape, with -1 on dynamic axes. It prints and compares as a tuple does."""

    __slots__ = ("_sizes",)
    MAX_DIMS = 8

    def __init__(self, shape: ShapeLike = ()) -> None:
        sizes = list(to_shape(shape))
        if len(sizes) > self.MAX_DIMS:
            raise ValueError(f"Dims holds at most {self.MAX_DIMS} sizes, not {len(sizes)}")
        self._sizes: list[int] | None = sizes

    def __len__(self) -> int:
        """-1 for an invalid shape, on which `len` raises ValueError."""
        return -1 if self._sizes is None else len(self._sizes)

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def __iter__(self) -> Iterator[int]:
        return iter(self._valid())

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Shape: ...
    def __getitem__(self, index: int | slice) -> int | Shape:
        return tuple(self._valid())[index]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if not isinstance(index, slice):
            self._valid()[index] = operator.index(value)
        elif len(self[index]) == len(value):
            self._valid()[index] = to_shape(value)
        else:
            raise IndexError(f"cannot put {len(value)} sizes in the place of {len(self[index])}")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dims):
            return self._sizes == other._sizes
        return self._sizes == list(other) if isinstance(other, tuple | list) else NotImplemented

    def __repr__(self) -> str:
        return "(invalid)" if self._sizes is None else repr(tuple(self._sizes))

    def _valid(self) -> list[int]:
        if self._sizes is None:
            raise ValueError("the shape is invalid (rank -1). The log says why")
        return self._sizes


class _FixedRankDims(Dims):
    __slots__ = ()
    _RANK: int

    def __init__(self, *sizes: Any) -> None:
        """Takes the sizes one by one, or as a sequence. With none, they are zeros."""
        super().__init__(sizes[0] if len(sizes) == 1 else sizes or [0] * self._RANK)
        if len(self) != self._RANK:
            raise ValueError(f"{type(self).__name__} holds {self._RANK} sizes, not {len(self)}")


class Dims2(_FixedRankDims):
    __slots__ = ()
    _RANK = 2


class Dims3(_FixedRankDims):
    __slots__ = ()
    _RANK = 3


class Dims4(_FixedRankDims):
    __slots__ = ()
    _RANK = 4


class DimsHW(Dims2):
    __slots__ = ()
    h = property(lambda self: self[0], lambda self, size: self.__setitem__(0, size))
    w = property(lambda self: self[1], lambda self, size: self.__setitem__(1, size))


class IHostMemory(bytearray, Scoped):
    """A serialized engine or timing cache."""

    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        return f"<IHostMemory of {len(self)} bytes>"

    __str__ = __repr__


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


def nptype(trt_type: DataType) -> type[np.generic]:
    if trt_type not in NUMPY_NAMES:
        raise TypeError(f"NumPy has no type for {trt_type}")
    scalar_type: type[np.generic] = np.dtype(NUMPY_NAMES[trt_type]).type
    return scalar_type


def to_shape(shape: ShapeLike) -> Shape:
    return tuple(map(operator.index, shape))


def to_dims(shape: Iterable[int] | None) -> Dims:
    """Of any rank. None gives the invalid shape."""
    dims = Dims.__new__(Dims)
    dims._sizes = None if shape is None else list(shape)
    return dims


def to_address(value: Any) -> int:
    """Of a pointer or a stream, as any CUDA binding spells one."""
    if isinstance(value, ctypes.c_void_p):
        value = value.value
    return 0 if value is None else int(value)


def to_buffer(value: Any, what: str) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(value, np.uint8)
    except TypeError:
        raise TypeError(f"{what} must be bytes, not {type(value).__name__}") from None


def bit(member: SupportsIndex) -> int:
    return 1 << operator.index(member)
