"""New weights for an engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._arguments import expect
from ._frameworks import Framework, framework_of, to_numpy
from ._models import opened
from ._native import Error

_PACKED_TYPES = ("int4", "uint4", "float4_e2m1fn")


@dataclass(frozen=True)
class RefitReport:
    """Whether the new values broke something that the build assumed of the old ones, and what."""

    rebuilt: bool
    reason: str


def refit(engine: _native.Engine, weights: Any) -> RefitReport:
    if isinstance(weights, Mapping):
        reason = _refit_arrays(engine, weights)
    else:
        with opened(weights) as model:
            reason = _native.refit_model(engine, model)
    return RefitReport(reason is not None, reason or "")


def _refit_arrays(engine: _native.Engine, weights: Mapping[str, Any]) -> str | None:
    given = []
    kept = []  # Until the refit has read them.
    gpus: list[Framework] = []
    for name, value in weights.items():
        framework, array = _as_array(expect(name, str, "a weight's name"), value)
        if framework.gpu not in (None, engine.cuda_ordinal):
            raise Error(
                f'weight "{name}" is on cuda:{framework.gpu}, but the engine is on '
                f"{engine.device}. Move it there, or to the host"
            )
        if framework.gpu is not None and framework not in gpus:
            gpus.append(framework)
        dtype = str(array.dtype).removeprefix("torch.")
        kept.append(_packed(array) if dtype in _PACKED_TYPES else _row_major(array))
        given.append((name, dtype, list(array.shape), framework.address(kept[-1])))
    for other in gpus[1:]:
        other.wait()
    return _native.refit_arrays(engine, given, gpus[0].stream() if gpus else None)


def _as_array(name: str, value: Any) -> tuple[Framework, Any]:
    framework = framework_of(value)
    if framework.array_type is np.ndarray:
        try:
            array = to_numpy(value)
        except (TypeError, ValueError) as error:
            raise Error(f'weight "{name}" is not an array: {error}') from error
        if array.dtype.kind in "OSUmM":
            raise Error(f'weight "{name}" is not an array of numbers')
        is_native = array.dtype.isnative
        return framework, array if is_native else array.astype(array.dtype.newbyteorder())
    if not isinstance(value, framework.array_type):
        return framework, framework.view(value, f'weight "{name}"')
    return framework, value


def _row_major(array: Any) -> Any:
    if hasattr(array, "detach"):  # It is torch's.
        return array.detach().resolve_neg().contiguous()
    return array if array.flags.c_contiguous else array.copy(order="C")


def _packed(array: Any) -> Any:
    """ONNX keeps two 4-bit elements in a byte, and NumPy one."""
    halves = np.append(array.reshape(-1).view(np.uint8) & 0xF, np.uint8(0))
    return halves[:-1:2] | halves[1::2] << 4
