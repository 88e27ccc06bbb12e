"""ONNX's standard backend interface. It needs the `onnx` package.

outputs = quenchrt.backend.prepare(model, "CPU").run([x])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.backend import base

from . import Engine, Error, build

Array = NDArray[Any]

_MOST_ENGINES = 16


class BackendRep(base.BackendRep):
    """A model that is ready to run.

    An engine must know the axes and the slices' steps in its model when it is built. Where an
    input gives one, this builds an engine for each value of that input, when the value first comes.
    """

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        self._model = model
        self._options = options
        initialized = {tensor.name for tensor in model.graph.initializer}
        self._names = [entry.name for entry in model.graph.input if entry.name not in initialized]
        self._optional = initialized & {entry.name for entry in model.graph.input}
        self._fixed: list[str] = []
        self._engines: dict[tuple[object, ...], Engine] = {}
        self._try_to_build({})

    @property
    def fixed_inputs(self) -> list[str]:
        """The inputs that have been found to need an engine for each value."""
        return list(self._fixed)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in the model's order. The result can be indexed both ways."""
        feeds = self._to_feeds(inputs)
        engine = None
        while engine is None:
            fixed = {name: feeds[name] for name in self._fixed}
            engine = self._engines.get(_key(fixed)) or self._try_to_build(fixed)
        given = {info.name: _as(feeds[info.name], info.dtype) for info in engine.inputs}
        results = engine.run(given | {name: feeds[name] for name in self._optional & feeds.keys()})
        outputs = self._model.graph.output
        arrays = [_as(results[entry.name], _declared_dtype(entry)) for entry in outputs]
        return base.namedtupledict("Outputs", [entry.name for entry in outputs])(*arrays)

    def _to_feeds(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(arrays) != len(self._names):
                raise Error(f"the model takes {len(self._names)} inputs, not {len(arrays)}")
            inputs = dict(zip(self._names, arrays, strict=True))
        if set(inputs) - self._optional != set(self._names):
            raise Error(f"the model takes the inputs {self._names}, not {list(inputs)}")
        return {name: np.asarray(value) for name, value in inputs.items()}

    def _try_to_build(self, fixed: Mapping[str, Array]) -> Engine | None:
        """Gives nothing if more inputs must be fixed, and notes which."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in fixed.items()
        )
        try:
            engine = build(model.SerializeToString(), **self._options)
        except Error as error:
            listed = error.tensors if error.kind == "needs_constant_input" else ()
            needed = [name for name in self._names if name in listed and name not in fixed]
            if not needed:
                raise
            self._fixed += needed
            return None
        if len(self._engines) >= _MOST_ENGINES:
            del self._engines[next(iter(self._engines))]
        return self._engines.setdefault(_key(fixed), engine)


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """The keywords are those of `quenchrt.build`, but the precision is "fp32" by default."""
        return BackendRep(model, **{"precision": "fp32", "device": device.lower(), **kwargs})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` chooses the operator set. The other keywords are as for `prepare`."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [
                onnx.helper.make_tensor_value_info(
                    name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
                )
                for name, array in arrays.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opset = onnx.helper.make_opsetid(
            "", kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        )
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Of "CPU", "CUDA" and "CUDA:1"."""
        try:
            cls.run_node(
                onnx.helper.make_node("Identity", ["x"], ["y"]),
                [np.float32(0)],
                device,
                opset_version=13,
            )
        except Error:
            return False
        return True


def _key(fixed: Mapping[str, Array]) -> tuple[object, ...]:
    return tuple((name, array.dtype, array.shape, array.tobytes()) for name, array in fixed.items())


def _declared_dtype(entry: onnx.ValueInfoProto) -> np.dtype[Any] | None:
    number = entry.type.tensor_type.elem_type
    return onnx.helper.tensor_dtype_to_np_dtype(number) if number else None


def _as(array: Array, dtype: np.dtype[Any] | None) -> Array:
    """An engine takes and gives the 8-bit floats and the 4-bit types as bytes."""
    if dtype is None:
        return array
    pair = (array.dtype, dtype)
    is_narrow = any(
        one.itemsize == 1 and not issubclass(one.type, np.integer | np.bool_) for one in pair
    )
    return array.view(dtype) if is_narrow and array.itemsize == dtype.itemsize else array


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
is_compatible = Backend.is_compatible
