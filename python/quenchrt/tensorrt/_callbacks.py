"""The interfaces that scripts implement."""

from collections.abc import Sequence
from typing import Any

from .._native import Error
from ._basics import Dims
from ._enums import CalibrationAlgoType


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


class IProgressMonitor:
    """Follows a build. Returning False from `step_complete` cancels it."""

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        raise NotImplementedError("an IProgressMonitor must define phase_start")

    def step_complete(self, phase_name: str, step: int) -> bool:
        raise NotImplementedError("an IProgressMonitor must define step_complete")

    def phase_finish(self, phase_name: str) -> None:
        raise NotImplementedError("an IProgressMonitor must define phase_finish")


class Phases:
    """Turns a build's reports into the nested phases that a monitor expects."""

    _ROOT = "Building engine"

    def __init__(self, monitor: IProgressMonitor) -> None:
        self._monitor = monitor
        self._phase: str | None = None
        self._done = self._total = 0

    def __enter__(self) -> "Phases":
        self._monitor.phase_start(self._ROOT, None, 1)
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            if kind is None:
                self._advance(self._total)
                self._step(self._ROOT, 0)
        finally:
            self._finish_phase()
            self._monitor.phase_finish(self._ROOT)

    def report(self, phase: str, done: int, total: int) -> None:
        """A phase of unknown length is one step."""
        done, total = (done, total) if total > 0 else (0, 1)
        if (phase, total) != (self._phase, self._total) or done < self._done:
            self._advance(self._total)
            self._finish_phase()
            self._phase, self._done, self._total = phase, 0, total
            self._monitor.phase_start(phase, self._ROOT, total)
        self._advance(min(done, total))

    def _advance(self, done: int) -> None:
        while self._phase is not None and self._done < done:
            self._done += 1
            self._step(self._phase, self._done - 1)

    def _step(self, phase: str, step: int) -> None:
        if self._monitor.step_complete(phase, step) is False:
            raise Error("the progress monitor cancelled the build")

    def _finish_phase(self) -> None:
        phase, self._phase = self._phase, None
        if phase is not None:
            self._monitor.phase_finish(phase)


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
