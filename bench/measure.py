"""How time and error are measured, for Quench and for PyTorch alike."""

import math
import statistics
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from bench.workload import Workload

_WARM_UP_SECONDS = 0.1
_TIMING_SECONDS = 0.3
_FEWEST_CALLS = 7


def call_ms(call: Callable[[], object], device: str) -> float:
    """One call on the host's clock, until the device has finished it."""
    start = time.perf_counter()
    call()
    synchronize(device)
    return 1e3 * (time.perf_counter() - start)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def median_ms(call: Callable[[], object], device: str) -> float:
    def repeat(seconds: float, fewest: int) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < fewest or time.perf_counter() < end:
            times.append(call_ms(call, device))
        return times

    repeat(_WARM_UP_SECONDS, 2)
    return statistics.median(repeat(_TIMING_SECONDS, _FEWEST_CALLS))


def relative_error(outputs: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest relative L2 error of any output. Infinite if one is not finite."""
    worst = 0.0
    for output, exact in zip(outputs, expected, strict=True):
        if output.shape != exact.shape:
            raise ValueError(f"an output has shape {output.shape}, but {exact.shape} is expected")
        wide = exact.to(output.device).double()
        error = float((output.double() - wide).norm() / wide.norm())
        worst = max(worst, error if math.isfinite(error) else math.inf)
    return worst


def error_limit(workload: Workload, precision: str, half_error: float) -> float:
    """The relative error allowed to Quench, where PyTorch's own FP16 has `half_error`."""
    if precision == "fp16" or workload.exported_in_half:
        return min(3e-2, 1.5 * half_error)
    if precision == "tf32":
        return 3e-3
    return 1e-3 if workload.half_parts else 1e-4
