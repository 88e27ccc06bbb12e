"""The interfaces that scripts implement."""

import traceback
from collections.abc import Sequence
from typing import Any

from .._native import Error
from ._basics import Dims, to_address, to_dims
from ._enums import CalibrationAlgoType
from ._logging import Log


class IOutputAllocator:
    """Gives an output its memory during a run. Override either form of `reallocate_output`."""

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> Any:
        raise NotImplementedError("an IOutputAllocator must define reallocate_output")

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> Any:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        """Called once the output has its memory."""


class IGpuAllocator:
    """Gives the GPU memory of a builder's or a runtime's engines. Override either form of each."""

    def allocate(self, size: int, alignment: int, flags: int) -> Any:
        raise NotImplementedError("an IGpuAllocator must define allocate or allocate_async")

    def deallocate(self, memory: int) -> bool:
        raise NotImplementedError("an IGpuAllocator must define deallocate or deallocate_async")

    def allocate_async(self, size: int, alignment: int, flags: int, stream: int) -> Any:
        return self.allocate(size, alignment, flags)

    def deallocate_async(self, memory: int, stream: int) -> bool:
        return self.deallocate(memory)


class IGpuAsyncAllocator(IGpuAllocator):
    pass


class IAlgorithmSelector:
    """Scripts' annotations name it. A config takes none."""


class IProfiler:
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        raise NotImplementedError("an IProfiler must define report_layer_time")


class Profiler(IProfiler):
    """Prints to stdout."""

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        print(f"{layer_name}: {ms:g}ms")


class IStreamReader:
    """A source of a plan's bytes."""

    def read(self, size: int) -> bytes:
        raise NotImplementedError("an IStreamReader must define read")


class IStreamReaderV2:
    def read(self, num_bytes: int, stream: int) -> bytes:
        raise NotImplementedError("an IStreamReaderV2 must define read")


class IStreamWriter:
    """Takes a plan's bytes, and gives how many it has taken."""

    def write(self, data: bytes) -> int:
        raise NotImplementedError("an IStreamWriter must define write")


class IProgressMonitor:
    """Follows a build. Returning False from `step_complete` cancels it."""

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        raise NotImplementedError("an IProgressMonitor must define phase_start")

    def step_complete(self, phase_name: str, step: int) -> bool:
        raise NotImplementedError("an IProgressMonitor must define step_complete")

    def phase_finish(self, phase_name: str) -> None:
        raise NotImplementedError("an IProgressMonitor must define phase_finish")


class IInt8Calibrator:
    """Gives an INT8 build its batches, as device addresses, or a cache of their scales."""

    def get_algorithm(self) -> CalibrationAlgoType:
        raise NotImplementedError("an IInt8Calibrator must define get_algorithm")

    def get_batch(self, names: Sequence[str]) -> Sequence[int] | None:
        raise NotImplementedError("a calibrator must define get_batch")

    def get_batch_size(self) -> int:
        return 1

    def read_calibration_cache(self) -> Any:
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        """Called once the last batch has run."""


class IInt8LegacyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.LEGACY_CALIBRATION


class IInt8EntropyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8EntropyCalibrator2(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2


class IInt8MinMaxCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.MINMAX_CALIBRATION


# The forms in which the native code calls these.


class ContextCallbacks:
    def __init__(self) -> None:
        self.allocators: dict[str, IOutputAllocator | None] = {}
        self.profiler: IProfiler | None = None

    def allocate(
        self, name: str, memory: int, size: int, alignment: int, stream: int, shape: list[int]
    ) -> int:
        allocator = self.allocators.get(name)
        if allocator is None:
            return memory
        try:
            given = allocator.reallocate_output_async(name, memory, size, alignment, stream)
            allocator.notify_shape(name, to_dims(shape))
        except Exception as error:
            raise Error(f'the allocator of output "{name}" raised {error!r}') from error
        return to_address(given)

    def report_layer_time(self, layer: str, milliseconds: float) -> None:
        if self.profiler is not None:
            self.profiler.report_layer_time(layer, milliseconds)


class GpuAllocatorAdapter:
    def __init__(self, allocator: IGpuAllocator) -> None:
        self._allocator = allocator

    @staticmethod
    def of(allocator: IGpuAllocator | None) -> "GpuAllocatorAdapter | None":
        if allocator is not None and not isinstance(allocator, IGpuAllocator):
            raise TypeError(f"gpu_allocator must be an IGpuAllocator, not {allocator!r}")
        return None if allocator is None else GpuAllocatorAdapter(allocator)

    def allocate(self, size: int, alignment: int, stream: int) -> int:
        try:
            return to_address(self._allocator.allocate_async(size, alignment, 0, stream) or 0)
        except Exception as error:
            raise Error(f"the GPU allocator raised {error!r}") from error

    def deallocate(self, memory: int) -> None:
        self._allocator.deallocate_async(memory, 0)


class CalibratorAdapter:
    def __init__(self, calibrator: IInt8Calibrator, log: Log) -> None:
        self._calibrator, self._log = calibrator, log

    def algorithm(self) -> int:
        return int(self._calibrator.get_algorithm())

    def batch_size(self) -> int:
        return int(self._calibrator.get_batch_size())

    def next_batch(self, names: list[str]) -> list[int]:
        try:
            batch = self._calibrator.get_batch(names)
        except StopIteration:
            return []
        except Exception:
            self._log.error(f"get_batch raised, which ends calibration:\n{traceback.format_exc()}")
            return []
        return [] if batch is None else [to_address(address) for address in batch]

    def read_cache(self) -> bytes:
        cache = self._calibrator.read_calibration_cache()
        if cache is None:
            return b""
        return cache.encode() if isinstance(cache, str) else bytes(cache)

    def write_cache(self, cache: bytes) -> None:
        self._calibrator.write_calibration_cache(memoryview(cache))
