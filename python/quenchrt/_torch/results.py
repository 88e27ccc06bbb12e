"""Gives a call's tensors the nesting that the traced code gave its own."""

import io
import pickle
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch

_COMPUTED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_SHARED = (type, FunctionType, torch.nn.Module)


class Template:
    """A result with holes. It is a pickle, so that any class will do: a dataclass, a named tuple,
    or a cache of keys and values that pytree has never heard of."""

    def __init__(self, result: Any, inputs: Sequence[Any]) -> None:
        self._pickle = io.BytesIO()
        self._shared: list[Any] = []
        self.outputs: list[Any] = []
        """What the engine must compute. The caller takes these away, as they belong to a trace."""
        self._input_count = len(inputs)
        self._holes = {id(value): hole for hole, value in enumerate(inputs)}
        _Pickler(self._pickle, self).dump(result)

        keys = result.items() if isinstance(result, Mapping) else ()
        named = {id(value): key for key, value in keys if isinstance(key, str) and key}
        self.names = [
            named.get(id(value), f"output_{i}" if len(self.outputs) > 1 else "output")
            for i, value in enumerate(self.outputs)
        ]
        self._is_one = len(self.outputs) == 1 and result is self.outputs[0]
        self._is_tuple = type(result) is tuple and [*map(id, result)] == [*map(id, self.outputs)]

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        if self._is_one:
            return outputs[0]
        if self._is_tuple:
            return tuple(outputs)
        unpickler = _Unpickler(io.BytesIO(self._pickle.getvalue()))
        unpickler.values = [*inputs, *outputs, *reversed(self._shared)]
        return unpickler.load()

    def hole_for(self, value: Any) -> int | None:
        if isinstance(value, _SHARED):
            self._shared.append(value)
            return -len(self._shared)
        if not isinstance(value, _COMPUTED):
            return None
        if id(value) not in self._holes:
            self._holes[id(value)] = self._input_count + len(self.outputs)
            self.outputs.append(value)
        return self._holes[id(value)]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, template: Template) -> None:
        super().__init__(file)
        self._template = template

    def persistent_id(self, value: Any) -> int | None:
        return self._template.hole_for(value)


class _Unpickler(pickle.Unpickler):
    values: list[Any]

    def persistent_load(self, hole: int) -> Any:
        return self.values[hole]
