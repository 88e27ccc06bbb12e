"""Sample inputs, in the form that the native module takes."""

import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arguments import PathLike, expect
from ._frameworks import to_numpy
from ._native import Error

Samples = Iterable[Mapping[str, Any]] | PathLike


def to_samples(samples: Samples | None, model: _native.Model) -> list[_native.Sample]:
    if samples is None:
        return []
    if isinstance(samples, str | os.PathLike):
        return _native.read_samples(Path(samples), model)
    if isinstance(samples, Mapping):
        samples = [samples]
    if not isinstance(samples, Iterable):
        raise Error(f"samples must be feeds or a folder, not {type(samples).__name__}")
    names = [name for name, _, _ in model.inputs()]
    wanted = {name.decode(errors="backslashreplace") for name in names}
    wanted.update(f"arr_{place}" for place in range(len(names)))
    copies = [_to_sample(feeds, position, wanted) for position, feeds in enumerate(samples)]
    if not copies:
        raise Error("samples is empty. Give at least one set of inputs")
    return copies


def to_tolerance(tolerance: object) -> float | None:
    if tolerance is not None and not isinstance(tolerance, numbers.Real):
        raise Error(f"tolerance must be a number, not {type(tolerance).__name__}")
    return None if tolerance is None else float(tolerance)


def _to_sample(feeds: object, position: int, wanted: set[str]) -> _native.Sample:
    """Copies the arrays, since a generator may reuse its buffers."""
    sample = _native.Sample()
    # A model with one input takes an array by any name.
    named = feeds if isinstance(feeds, Mapping) else {"": feeds}
    for name, value in named.items():
        try:
            # What the model has no input for may be anything. Only its name is kept, for messages.
            array = _on_host(value if name in wanted or len(named) == 1 else ())
            if array.dtype.hasobject or array.dtype.kind in "SU":
                raise ValueError("it is not an array of numbers")
            content = array.reshape(-1).view(np.uint8)
            sample.add(expect(name, str, "its name"), array.dtype.name, array.shape, content)
        except (Error, TypeError, ValueError) as error:
            raise Error(f"cannot use {name!r} of sample {position}: {error}") from None
    return sample


def _on_host(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # torch, whose bfloat16 NumPy cannot take.
        value = value.detach().cpu().resolve_neg()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    elif hasattr(value, "__cuda_array_interface__"):
        value = value.get()
    array = to_numpy(value)
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
