"""A compiled model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import _native
from ._arguments import PathLike, Shape, to_dims, to_path
from ._frameworks import Framework, framework_of, numpy_dtype
from ._models import ModelSource
from ._native import Error
from ._refit import RefitReport, refit

if TYPE_CHECKING:
    from . import _sequence

# NumPy and CuPy raise the first two, and torch the last.
_ALLOCATION_ERRORS = (MemoryError, ValueError, RuntimeError)


@dataclass(frozen=True)
class TensorInfo:
    """An input, output or weight. In its shape, a fixed size is an int and a dynamic one a name."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


class _Types(NamedTuple):
    """The element types of an engine's inputs and outputs, in one framework's terms."""

    inputs: dict[str, Any]
    outputs: list[Any]


class Engine:
    """A compiled model, from `build` or `load`. Many threads may run it at once."""

    def __init__(self, native: _native.Engine) -> None:
        self._native = native
        self._inputs = _describe(native.inputs)
        self._outputs = _describe(native.outputs)
        self._input_names = [info.name for info in self._inputs]
        self._output_names = [info.name for info in self._outputs]
        self._optional_inputs = native.optional_inputs
        self._types: dict[Framework, _Types] = {}

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self._inputs)

    @property
    def optional_inputs(self) -> list[str]:
        """The inputs that have a default in the model. The first run that feeds a new set of them
        builds kernels for it."""
        return list(self._optional_inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._outputs)

    @property
    def device(self) -> str:
        """Where the engine runs: "cpu" or "cuda:0"."""
        return self._native.device

    @property
    def precision(self) -> str:
        return self._native.precision

    @property
    def state(self) -> dict[str, str]:
        """For each output that a sequence keeps, the input that it goes to."""
        return self._native.state

    def sequence(self) -> "_sequence.Sequence":
        """Starts a series of steps whose state stays on the device. Many may be open at once."""
        from ._sequence import Sequence

        return Sequence(self)

    @property
    def weights(self) -> dict[str, TensorInfo]:
        """The model's initializers, by name."""
        return {info.name: info for info in _describe(_native.weights_of(self._native))}

    def refit(self, weights: "Mapping[str, Any] | ModelSource") -> RefitReport:
        """Gives weights new values: arrays by name, or all those of a model with the same graph.

        The arrays may be on the host or on the engine's GPU. Nothing is tuned. A run sees all the
        new values or none, and an Error changes nothing.
        """
        return refit(self._native, weights)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """As `run`, with the inputs by position or by name. Gives one array, or a tuple of them.

        `out=` is an array, a sequence or a mapping, unless the model has an input of that name.
        """
        if len(inputs) > len(self._input_names):
            raise Error(f"{len(inputs)} inputs are too many. {self._list_inputs()}")
        feeds = dict(zip(self._input_names, inputs, strict=False))
        out = None
        if named:
            if "out" not in self._input_names and "out" not in self._optional_inputs:
                out = self._name_outputs(named.pop("out", None))
            if twice := feeds.keys() & named.keys():
                raise Error(f'input "{min(twice)}" is given both by position and by name')
            feeds.update(named)
        outputs = tuple(self.run(feeds, out=out).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def run(
        self, feeds: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Gives new arrays by output name, in the model's order, of the same kind as the inputs.

        torch and CuPy arrays on the engine's GPU are not copied: the work is enqueued on the
        caller's current stream, like any other operation on them. Such a call does not wait, so an
        index that is out of range reads zero, and the next call raises the Error.

        The outputs that `out` names are written into its arrays, which are given back.
        """
        call, framework, dtypes, is_foreign = self._begin(feeds)
        if out is not None:
            outputs = self._run_into(out, call, framework, dtypes)
            is_foreign |= not all(isinstance(a, framework.array_type) for a in out.values())
        else:
            outputs = _run_into_new(call, framework, dtypes)
        if is_foreign:  # Its owner knows nothing of our stream, and may read or reuse it at once.
            framework.wait()
        return dict(zip(self._output_names, outputs, strict=True))

    def profile(self, feeds: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Runs the steps one by one. Gives them as `inspect` does, each with its time as "ms", its
        "precision" and its number of "operations"."""
        call, framework, dtypes, _ = self._begin(feeds)
        report = call.profile(partial(_allocate, framework, dtypes, []))
        steps: list[dict[str, Any]] = json.loads(report)["steps"]
        return steps

    def inspect(self, shapes: Mapping[str, Shape] | None = None) -> dict[str, Any]:
        """Gives what `quench inspect --json` prints, at these input shapes or the tuned ones."""
        dims = {name: to_dims(shape, name) for name, shape in (shapes or {}).items()}
        report: dict[str, Any] = json.loads(self._native.inspect(dims))
        return report

    def save(self, path: PathLike) -> None:
        """Writes a plan. A failure leaves an existing file whole."""
        self._native.save(to_path(path, "the plan"))

    def serialize(self) -> bytes:
        """Gives the content of a plan, which `load` takes too."""
        return self._native.serialize()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.serialize(), self.device)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(_spell, side)) for side in (self._inputs, self._outputs))
        return f"<quenchrt.Engine ({inputs}) -> ({outputs}), {self.precision} on {self.device}>"

    def _run_checked(self, framework: Framework, inputs: Sequence[Any]) -> list[Any]:
        """As `run`, for inputs known to be in order, of that kind and of the right types."""
        types = self._types.get(framework) or self._learn(framework)
        arrays = list(map(framework.export, inputs))
        call = _native.PendingCall(self._native, arrays, framework.stream())
        return _run_into_new(call, framework, types.outputs)

    def _begin(
        self, feeds: Mapping[str, Any]
    ) -> tuple[_native.PendingCall, Framework, list[Any], bool]:
        """Checks the feeds. Gives the call, their kind of array, the outputs' types in it, and
        whether any is another library's."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise Error(f"the feeds must map input names to arrays. {self._list_inputs()}")
        framework = framework_of(next(iter(feeds.values()), None))
        types = self._types.get(framework) or self._learn(framework)
        if feeds.keys() != types.inputs.keys():
            return self._taking(feeds)._begin(feeds)

        inputs = []
        is_foreign = False
        for name, dtype in types.inputs.items():
            array: Any = feeds[name]
            if not isinstance(array, framework.array_type) or array.dtype != dtype:
                array, is_foreign = _adopt(framework, array, name, dtype), True
            inputs.append(framework.export(array))

        call = _native.PendingCall(self._native, inputs, framework.stream())
        return call, framework, types.outputs, is_foreign

    def _run_into(
        self, out: object, call: _native.PendingCall, framework: Framework, dtypes: list[Any]
    ) -> list[Any]:
        names = self._output_names
        if not isinstance(out, Mapping) or not out.keys() <= set(names):
            raise Error(f"out must map output names to arrays. {self._list_outputs()}")
        targets = {
            name: framework.target(out[name], name, dtype)
            for name, dtype in zip(names, dtypes, strict=True)
            if name in out
        }
        outputs: list[Any] = []

        def place(output: int, shape: list[int]) -> int:
            name = names[output]
            if name not in targets:
                return _allocate(framework, dtypes, outputs, output, shape)
            outputs.append(out[name])
            return _address_for(framework, targets[name], name, shape)

        if (shapes := call.output_shapes) is not None:
            call.run([place(output, shape) for output, shape in enumerate(shapes)])
        else:
            call.run_allocating(place)
        return outputs

    def _name_outputs(self, out: Any) -> Mapping[str, Any] | None:
        if out is None or isinstance(out, Mapping):
            return out
        arrays = out if isinstance(out, Sequence) else [out]
        if len(arrays) != len(self._outputs):
            raise Error(f"out must have an array for each output. {self._list_outputs()}")
        return dict(zip(self._output_names, arrays, strict=True))

    def _taking(self, feeds: Mapping[str, Any]) -> "Engine":
        """The engine for feeds that have optional inputs beside all the others."""
        optional = [name for name in self._optional_inputs if name in feeds]
        if feeds.keys() != {*optional, *(info.name for info in self._inputs)}:
            raise self._wrong_names([name for name in feeds if name not in optional])
        return Engine(self._native.with_inputs(optional))

    def _learn(self, framework: Framework) -> _Types:
        if framework.gpu not in (None, self._native.cuda_ordinal):
            raise Error(
                f"the inputs are on cuda:{framework.gpu}, but the engine is on {self.device}. "
                "Move them, or build or load the engine for that device"
            )
        inputs = {info.name: framework.dtype(info.dtype.name) for info in self._inputs}
        outputs = [framework.dtype(info.dtype.name) for info in self._outputs]
        return self._types.setdefault(framework, _Types(inputs, outputs))

    def _wrong_names(self, feeds: list[str]) -> Error:
        names = self._input_names
        faults = [f'the model has no input "{name}"' for name in feeds if name not in names]
        faults += [f'input "{name}" is missing' for name in names if name not in feeds]
        return Error(f"{'; '.join(faults)}. {self._list_inputs()}")

    def _list_inputs(self) -> str:
        return f"The inputs are {', '.join(map(_spell, self._inputs)) or 'none'}"

    def _list_outputs(self) -> str:
        return f"The outputs are {', '.join(map(_spell, self._outputs))}"


def _unpickle(plan: bytes, device: str) -> Engine:
    from ._build import load

    try:
        return load(plan, device)
    except Error:
        if device == "cpu":
            raise
        return load(plan)  # This machine, or this worker, need not have that GPU.


def _run_into_new(call: _native.PendingCall, framework: Framework, dtypes: list[Any]) -> list[Any]:
    outputs: list[Any] = []
    if (shapes := call.output_shapes) is None:
        call.run_allocating(partial(_allocate, framework, dtypes, outputs))
        return outputs
    try:
        outputs = framework.empties(shapes, dtypes)
    except _ALLOCATION_ERRORS as error:
        raise _no_room(shapes, error) from error
    call.run(list(map(framework.address, outputs)))
    return outputs


def _adopt(framework: Framework, value: Any, name: str, dtype: Any) -> Any:
    array = framework.adopt(value, name)
    if array.dtype != dtype:
        raise Error(f'input "{name}" is {array.dtype}, but the model takes {dtype}. Convert it')
    return array


def _address_for(framework: Framework, target: Any, name: str, shape: list[int]) -> int:
    if list(target.shape) != shape:
        raise Error(
            f'output "{name}" has the shape {shape}, but the array for it has {list(target.shape)}'
        )
    return framework.address(target)


def _allocate(
    framework: Framework, dtypes: list[Any], outputs: list[Any], output: int, shape: list[int]
) -> int:
    try:
        outputs.append(framework.empty(shape, dtypes[output]))
    except _ALLOCATION_ERRORS as error:
        raise _no_room([shape], error) from error
    return framework.address(outputs[-1])


def _no_room(shapes: list[list[int]], error: Exception) -> Error:
    return Error(
        f"cannot allocate outputs of the shapes {', '.join(map(str, shapes))}: {error}. "
        "Use smaller shapes, or free some memory"
    )


def _describe(ports: list[tuple[str, str, tuple[int | str, ...]]]) -> list[TensorInfo]:
    return [TensorInfo(name, numpy_dtype(dtype), shape) for name, dtype, shape in ports]


def _spell(info: TensorInfo) -> str:
    return f"{info.name}: {info.dtype}[{','.join(map(str, info.shape))}]"
