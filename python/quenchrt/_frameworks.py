"""The kinds of array that an engine takes and gives: NumPy's, torch's and CuPy's.

Any other DLPack producer's array is viewed as one of those. Only for that is torch or CuPy ever
imported here: a caller who has their arrays has imported them.
"""

import importlib
import importlib.util
import math
import sys
from abc import ABC, abstractmethod
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._native import Error, address_of

_DLPACK_GPU_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged.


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
        if isinstance(value, self.array_type):
            return value
        if not _is_foreign(value):
            raise _mixed_kinds(value, name)
        return self.view(value, f'input "{name}"')

    def view(self, value: Any, what: str) -> Any:
        """An array over the memory of another library's, which is ready on the current stream."""
        try:
            return self._from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Error(f"cannot take {what} by DLPack: {error}") from error

    def target(self, value: Any, name: str, dtype: Any) -> Any:
        """Makes an array of one that the caller gives for an output, and checks it."""
        what = f'the array for output "{name}"'
        array = self.view(value, what) if _is_foreign(value) else value
        if not isinstance(array, self.array_type) or framework_of(array) is not self:
            raise Error(f"{what} must be of the same kind as the inputs, and on their device")
        if array.dtype != dtype:
            raise Error(f"{what} is {array.dtype}, but the model gives {dtype}")
        if not self._claim(array):
            raise Error(f"{what} must be contiguous and writable, and must not require a gradient")
        return array

    def empties(self, shapes: list[list[int]], dtypes: list[Any]) -> list[Any]:
        return list(map(self.empty, shapes, dtypes))

    def stream(self) -> int | None:
        """The caller's current CUDA stream; None for host memory."""
        return None

    def wait(self) -> None:  # noqa: B027 (a run on host memory has ended)
        """For the work on the current stream."""

    @abstractmethod
    def _from_dlpack(self, value: Any) -> Any: ...

    @abstractmethod
    def _claim(self, array: Any) -> bool:
        """Readies an array to be written through its address, in row-major order, if it can be."""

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

    def _from_dlpack(self, value: Any) -> Any:
        return np.from_dlpack(value)

    def _claim(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous and array.flags.writeable)

    def export(self, array: Any) -> object:
        if not array.flags.c_contiguous:
            array = array.copy(order="C")
        # NumPy exports only its own types, not those that ml_dtypes adds.
        return array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array

    def empty(self, shape: list[int], dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def address(self, array: Any) -> int:
        return address_of(self.export(array))  # Far quicker than array.ctypes.data.


@lru_cache(maxsize=1024)
def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides that torch gives a contiguous tensor."""
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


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
        # What Inductor's code allocates with, since torch 2.3. It skips the dispatcher.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._empty_strided = getattr(guards, "_empty_strided_cuda", None)

    def dtype(self, name: str) -> Any:
        return getattr(self._torch, name)

    def stream(self) -> int | None:
        return None if self.gpu is None else self._current_stream(self.gpu)

    def wait(self) -> None:
        if self.gpu is not None:
            self._torch.cuda.current_stream(self.gpu).synchronize()

    def _from_dlpack(self, value: Any) -> Any:
        return self._torch.from_dlpack(value)

    def _claim(self, array: Any) -> bool:
        if not array.is_contiguous() or array.is_neg() or array.requires_grad:
            return False
        # So that autograd refuses to use what it saved of the old values.
        self._torch.autograd.graph.increment_version(array)
        return True

    def export(self, array: Any) -> object:
        if array.is_neg():  # A view whose memory has the other sign, which DLPack cannot say.
            array = array.resolve_neg()
        return self._to_dlpack(array.contiguous())

    def empty(self, shape: list[int], dtype: Any) -> Any:
        # torch parses a size given by keyword twice as fast.
        return self._torch.empty(size=shape, dtype=dtype, device=self._device)

    def empties(self, shapes: list[list[int]], dtypes: list[Any]) -> list[Any]:
        if (
            self._empty_strided
            and self.gpu is not None
            and self.gpu == self._torch._C._cuda_getDevice()
        ):
            sizes = list(map(tuple, shapes))
            return list(map(self._empty_strided, sizes, map(_row_major, sizes), dtypes))
        return super().empties(shapes, dtypes)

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

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream(self.gpu).synchronize()

    def _from_dlpack(self, value: Any) -> Any:
        with self._cupy.cuda.Device(self.gpu):
            return self._cupy.from_dlpack(value)

    def _claim(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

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
    if hasattr(value, "__dlpack_device__"):
        device_type, ordinal = value.__dlpack_device__()
        if device_type in _DLPACK_GPU_TYPES:
            return _lender(ordinal)
    return _NUMPY


def _lender(gpu: int) -> Framework:
    """DLPack has no way to allocate, so the outputs for a foreign array come from one of these."""
    for name, framework_on in ("torch", _torch_on), ("cupy", _cupy_on):
        if importlib.util.find_spec(name):
            library = importlib.import_module(name)
            if library.cuda.is_available():
                return framework_on(gpu)
    raise Error(
        "another library's arrays on a GPU need torch or CuPy, for CUDA, to hold the outputs. "
        "Install one, or give arrays on the host"
    )


def _is_foreign(value: Any) -> bool:
    """Whether it is the array of a DLPack producer that has no Framework."""
    is_known = isinstance(value, framework_of(value).array_type)
    return not is_known and hasattr(value, "__dlpack__")


def _mixed_kinds(value: object, name: str) -> Error:
    kind = f"{type(value).__module__}.{type(value).__name__}"
    return Error(
        f'input "{name}" is a {kind}, unlike the first input. '
        "Give all inputs as NumPy arrays, as torch tensors or as CuPy arrays"
    )
