"""Checks users' arguments, and puts them in the form that the native module takes."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._native import Error, ShapeRange

PathLike = str | os.PathLike[str]
Source = PathLike | bytes | bytearray | memoryview
Shape = Sequence[int]
Profile = Mapping[str, Sequence[Shape] | Shape | int]

_T = TypeVar("_T")


def expect(value: object, kind: type[_T], name: str) -> _T:
    if not isinstance(value, kind):
        raise Error(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def to_count(value: Any, name: str, limit: int = 2**63) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < limit:
        raise Error(f"{name} must be an integer from 0 to {limit - 1}, not {value!r}")
    return operator.index(value)


def to_path(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise Error(f"{name} must be a path, not {type(value).__name__}")
    return Path(value)


def to_source(value: Source, name: str) -> Path | NDArray[np.uint8]:
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(value, np.uint8)
    return to_path(value, f"{name}, unless it is bytes,")


def to_dims(shape: Any, name: str) -> list[int]:
    if not _is_list(shape):
        raise Error(f'a shape of "{name}" must be a sequence of sizes, not {shape!r}')
    return [to_count(size, f'a size of "{name}"') for size in shape]


def to_profiles(shapes: Profile | Sequence[Profile] | None) -> list[dict[str, ShapeRange]]:
    return [
        {name: ShapeRange(*ends) for name, ends in profile.items()} for profile in to_ranges(shapes)
    ]


def to_ranges(shapes: Profile | Sequence[Profile] | None) -> list[dict[str, list[list[int]]]]:
    """For each profile, each input's min, opt and max."""
    if shapes is None:
        return []
    profiles = shapes if isinstance(shapes, Sequence) else [shapes]
    return [_to_profile(profile) for profile in profiles]


def to_state(state: object) -> dict[str, str]:
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise Error('state must map outputs to inputs, as in {"present.*": "past_key_values.*"}')
    return {
        expect(output, str, "an output's name"): expect(fed, str, "an input's name")
        for output, fed in state.items()
    }


def _to_profile(profile: object) -> dict[str, list[list[int]]]:
    if not isinstance(profile, Mapping):
        raise Error("shapes must map input names to (min, opt, max), or be a list of such maps")
    return {
        expect(name, str, "an input's name"): _to_range(shapes, name)
        for name, shapes in profile.items()
    }


def _to_range(shapes: Any, name: str) -> list[list[int]]:
    if isinstance(shapes, int | np.integer):
        shapes = [shapes]
    if not _is_list(shapes) or not any(map(_is_list, shapes)):
        shapes = [shapes] * 3
    if len(shapes) != 3:
        raise Error(f'"{name}" needs one shape or three (min, opt, max), not {len(shapes)}')
    return [to_dims(shape, name) for shape in shapes]


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
