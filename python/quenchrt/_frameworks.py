"""The kinds of array that an engine takes and gives: NumPy's, torch's and CuPy's.

torch and CuPy are never imported here. A caller who has their arrays has imported them.
"""

import sys
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._native import Error, address_of


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8_", "float4_")) or name in ("int4", "uint4"):
        import ml_dtypes  # noqa: F401 (it teaches NumPy these names)
    return np.dtype(name)


def to_numpy(value: Any) -> NDArray[Any]:
    """Also of an object that offers only DLPack. Raises TypeError or ValueError."""
    if not hasattr(value, "__dlpack__") or hasattr(value, "__array__"):
        return np.asarray(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise ValueError(
            f"NumPy cannot take it by DLPack ({error}). If it is on a GPU, wrap it with "
            "torch.from_dlpack or cupy.from_dlpack"
        ) from error


class Framework(ABC):
    """A kind of array, in host memory or on one GPU."""

    array_type: type[Any]
    gpu: int | None = None

    def dtype(self, name: str) -> Any:
        """The framework's own form of an element type, from NumPy's name for it."""
        return numpy_dtype(name)

    def adopt(self, value: Any, name: str) -> Any:
        """Makes an array of an input that is not yet one, or has another element type."""
        if not isinstance(value, self.array_type):
            raise _mixed_kinds(value, name)
        return value

    def stream(self) -> int | None:
        """The caller's current CUDA stream; None for host memory."""
        return None

    @abstractmethod
    def export(self, array: Any) -> object:
        """For DLPack, in row-major order. Copies only an array that is not."""

    @abstractmethod
    def empty(self, shape: list[int], dtype: Any) -> Any: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...


class NumPy(Framework):
    array_type = np.ndarray

    def adopt(self, value: Any, name: str) -> Any:
        if framework_of(value) is not self:
            raise _mixed_kinds(value, name)
        try:
            array = to_numpy(value)
        except (TypeError, ValueError) as error:
            raise Error(f'input "{name}" is not an array: {error}') from error
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def export(self, array: Any) -> object:
        if not array.flags.c_contiguous:
            array = array.copy(order="C")
        # NumPy exports only its own types, not those that ml_dtypes adds.
        return array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array

    def empty(self, shape: list[int], dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def address(self, array: Any) -> int:
        return address_of(self.export(array))  # Far quicker than array.ctypes.data.


class Torch(Framework):
    def __init__(self, gpu: int | None) -> None:
        self._torch = torch = sys.modules["torch"]
        self.array_type = torch.Tensor
        self.gpu = gpu
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._to_dlpack = torch.utils.dlpack.to_dlpack
        # The public way makes a Stream object, which costs microseconds on every run.
        self._current_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda gpu: torch.cuda.current_stream(gpu).cuda_stream,
        )

    def dtype(self, name: str) -> Any:
        return getattr(self._torch, name)

    def stream(self) -> int | None:
        return None if self.gpu is None else self._current_stream(self.gpu)

    def export(self, array: Any) -> object:
        if array.is_neg():  # A view whose memory has the other sign, which DLPack cannot say.
            array = array.resolve_neg()
        return self._to_dlpack(array.contiguous())

    def empty(self, shape: list[int], dtype: Any) -> Any:
        # torch parses a size given by keyword twice as fast.
        return self._torch.empty(size=shape, dtype=dtype, device=self._device)

    def address(self, array: Any) -> int:
        address: int = array.data_ptr()
        return address


class CuPy(Framework):
    def __init__(self, gpu: int) -> None:
        self._cupy = sys.modules["cupy"]
        self.array_type = self._cupy.ndarray
        self.gpu = gpu

    def stream(self) -> int | None:
        stream: int = self._cupy.cuda.get_current_stream(self.gpu).ptr
        return stream

    def export(self, array: Any) -> object:
        if not array.flags.c_contiguous:
            with array.device:
                array = array.copy(order="C")
        return array.__dlpack__(stream=-1)  # No waiting: the run is on the array's own stream.

    def empty(self, shape: list[int], dtype: Any) -> Any:
        with self._cupy.cuda.Device(self.gpu):
            return self._cupy.empty(shape, dtype)

    def address(self, array: Any) -> int:
        address: int = array.data.ptr
        return address


_NUMPY = NumPy()
_torch_on = cache(Torch)
_cupy_on = cache(CuPy)


def framework_of(value: Any) -> Framework:
    if isinstance(value, np.ndarray):
        return _NUMPY
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _torch_on(value.get_device() if value.is_cuda else None)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return _cupy_on(value.device.id)
    return _NUMPY


def _mixed_kinds(value: object, name: str) -> Error:
    kind = f"{type(value).__module__}.{type(value).__name__}"
    return Error(
        f'input "{name}" is a {kind}, unlike the first input. '
        "Give all inputs as NumPy arrays, as torch tensors or as CuPy arrays"
    )
