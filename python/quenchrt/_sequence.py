"""Steps of a model whose state stays on the device between them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._engine import Engine, TensorInfo, _address_for, _adopt, _allocate, _spell
from ._frameworks import framework_of
from ._native import Error


class Sequence:
    """From `Engine.sequence`. One thread at a time may use it.

    Its state starts as zeros, and empty on an axis that grows.
    """

    def __init__(self, engine: Engine) -> None:
        self._native = _native.BoundSequence(engine._native)
        self._engine = engine
        state = engine.state
        self._positions = {info.name: i for i, info in enumerate(engine.inputs)}
        self._inputs = [info for info in engine.inputs if info.name not in state.values()]
        self._outputs = {i: info for i, info in enumerate(engine.outputs) if info.name not in state}
        self._output_names = [info.name for info in self._outputs.values()]

    @property
    def inputs(self) -> list[TensorInfo]:
        """The engine's, but for the state."""
        return list(self._inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        """The engine's, but for the state."""
        return list(self._outputs.values())

    @property
    def memory_bytes(self) -> int:
        """The device memory that the state holds now."""
        return self._native.memory_bytes

    def run(
        self, feeds: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Takes a step, as `Engine.run` would. To feed a state input as well replaces it."""
        if not isinstance(feeds, Mapping) or not feeds.keys() <= self._positions.keys():
            raise self._wrong_feeds(feeds)
        framework = framework_of(next(iter(feeds.values()), None))
        types = self._engine._types.get(framework) or self._engine._learn(framework)
        dtypes = [types.outputs[i] for i in self._outputs]
        targets = {} if out is None else self._targets(out, framework, dtypes)
        is_foreign = any(out and target is not out[name] for name, target in targets.items())

        arrays = []
        for name, given in feeds.items():
            array, dtype = given, types.inputs[name]
            if not isinstance(array, framework.array_type) or array.dtype != dtype:
                array, is_foreign = _adopt(framework, array, name, dtype), True
            arrays.append(framework.export(array))

        outputs: list[Any] = []

        def place(output: int, shape: list[int]) -> int:
            name = self._output_names[output]
            if out is None or name not in out:
                return _allocate(framework, dtypes, outputs, output, shape)
            outputs.append(out[name])
            return _address_for(framework, targets[name], name, shape)

        positions = [self._positions[name] for name in feeds]
        self._native.run(positions, arrays, place, framework.stream())
        if is_foreign:  # Its owner knows nothing of our stream.
            framework.wait()
        return dict(zip(self._output_names, outputs, strict=True))

    def state(self) -> dict[str, NDArray[Any]]:
        """A copy on the host, by input name. It is empty before the first step."""
        dtypes = {info.name: info.dtype for info in self._engine.inputs}
        return {
            name: np.frombuffer(content, dtypes[name]).reshape(shape)
            for name, shape, content in self._native.state()
        }

    def reset(self) -> None:
        """Makes the next step a first one."""
        self._native.reset()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(_spell, side)) for side in (self.inputs, self.outputs))
        return f"<quenchrt.Sequence ({inputs}) -> ({outputs}) on {self._engine.device}>"

    def _targets(self, out: object, framework: Any, dtypes: list[Any]) -> dict[str, Any]:
        names = self._output_names
        if not isinstance(out, Mapping) or not out.keys() <= set(names):
            outputs = ", ".join(map(_spell, self.outputs))
            raise Error(f"out must map output names to arrays. The outputs are {outputs}")
        return {name: framework.target(out[name], name, dtypes[names.index(name)]) for name in out}

    def _wrong_feeds(self, feeds: object) -> Error:
        fault = "the feeds must map input names to arrays"
        if isinstance(feeds, Mapping):
            unknown = next(name for name in feeds if name not in self._positions)
            fault = f'the model has no input "{unknown}"'
        return Error(f"{fault}. The inputs are {', '.join(map(_spell, self._inputs)) or 'none'}")
