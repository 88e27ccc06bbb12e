"""The interface of tiny-tensorrt's `pytrt`, on Quench. Failures raise quenchrt.Error."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import Engine, Error, TensorInfo, _native, load
from ._arguments import PathLike
from ._samples import to_samples

__all__ = ["Trt"]

_PRECISIONS = {0: "tf32", 1: "fp16", 2: "int8"}


class Trt:
    """One engine, with its latest inputs and outputs. Bindings are numbered inputs first."""

    def __init__(self) -> None:
        self._device = "auto"
        self._engine: Engine | None = None
        self._feeds: dict[str, NDArray[Any]] = {}
        self._outputs: dict[str, NDArray[Any]] = {}

    def SetDevice(self, device: int) -> None:
        self._device = "auto" if device == 0 else f"cuda:{device}"

    def CreateEngine(
        self,
        onnx_model: PathLike,
        engine_file: PathLike,
        extra_outputs: Sequence[str] = (),
        max_batch_size: int = 1,
        mode: int = 0,
        calibration: Sequence[Sequence[float]] = (),
    ) -> None:
        """Loads the engine file if it can, and otherwise builds the model and saves it there.

        Mode 0 is FP32, 1 is FP16 and 2 is INT8. For INT8, each item of `calibration` is the
        elements of the input, in order.
        """
        self._feeds, self._outputs = {}, {}
        self._engine = None
        if os.path.exists(engine_file) or not onnx_model:
            try:
                self._engine = load(engine_file, self._device)
                return
            except Error as error:
                if not onnx_model:
                    raise
                if _holds_a_plan(engine_file):
                    warnings.warn(f"building the engine again: {error}", stacklevel=2)
                else:
                    warnings.warn(
                        f'"{engine_file}" is not an engine file, so it is neither used nor '
                        "replaced. Remove it, or give the engine a path of its own",
                        stacklevel=2,
                    )
                    engine_file = ""
        self._engine = self._build(
            Path(onnx_model), extra_outputs, max_batch_size, mode, calibration
        )
        if engine_file:
            self._engine.save(engine_file)

    def BuildEngine(
        self, onnx_model: PathLike, engine_file: PathLike, max_batch_size: int = 1, mode: int = 0
    ) -> None:
        self.CreateEngine(onnx_model, engine_file, (), max_batch_size, mode)

    def DoInference(self, array: ArrayLike) -> None:
        self.CopyFromHostToDevice(array, 0)
        self.Forward()

    def CopyFromHostToDevice(self, array: ArrayLike, index: int) -> None:
        """Takes the elements in order, whatever the array's shape."""
        inputs = self._ready().inputs
        if not 0 <= index < len(inputs):
            raise Error(f"binding {index} is not an input: the engine has {len(inputs)}")
        self._feeds[inputs[index].name] = _pour(np.asarray(array), inputs[index])

    def Forward(self) -> bool:
        """An input that was never given is zeros."""
        engine = self._ready()
        for port in engine.inputs:
            if port.name not in self._feeds and all(isinstance(n, int) for n in port.shape):
                self._feeds[port.name] = np.zeros([int(n) for n in port.shape], port.dtype)
        self._outputs = engine.run(self._feeds)
        return True

    def GetOutput(self, name: str) -> NDArray[np.float32]:
        names = [port.name for port in self._ready().outputs]
        if name not in names:
            raise Error(f'the engine has no output "{name}". Its outputs are {names}')
        if not self._outputs:
            raise Error("there are no outputs yet. Call DoInference or Forward first")
        return self._outputs[name].astype(np.float32)

    def CopyFromDeviceToHost(self, index: int) -> NDArray[np.float32]:
        engine = self._ready()
        first, count = len(engine.inputs), len(engine.outputs)
        if not first <= index < first + count:
            raise Error(
                f"binding {index} is not an output: those are {first} to {first + count - 1}"
            )
        return self.GetOutput(engine.outputs[index - first].name)

    def _ready(self) -> Engine:
        if self._engine is None:
            raise Error("there is no engine yet. Call CreateEngine first")
        return self._engine

    def _build(
        self,
        path: Path,
        extra_outputs: Sequence[str],
        max_batch: int,
        mode: int,
        calibration: Sequence[Sequence[float]],
    ) -> Engine:
        if mode not in _PRECISIONS:
            raise Error(f"there is no mode {mode}. Use 0 (FP32), 1 (FP16) or 2 (INT8)")
        model = _native.Model.read(path)
        outputs = dict.fromkeys(
            [key for key, _, _ in model.outputs()] + [*map(str.encode, extra_outputs)]
        )
        model.set_outputs(list(outputs))
        options = _native.Options()
        options.device, options.precision = self._device, _PRECISIONS[mode]
        profile = {
            key.decode(): _native.ShapeRange(*([n, *shape[1:]] for n in (1, max_batch, max_batch)))
            for key, _, shape in model.inputs()
            if shape and shape[0] < 0 and -1 not in shape[1:]
        }
        options.profiles = [profile] if profile else []
        if mode == 2 and len(calibration) > 0:
            key, dtype, shape = model.inputs()[0]
            sizes = tuple(size if size >= 0 else "?" for size in shape or ())
            port = TensorInfo(key.decode(), np.dtype(dtype), sizes)
            feeds = ({port.name: _pour(np.asarray(item), port)} for item in calibration)
            options.samples = to_samples(feeds, model)
        return Engine(_native.build_model(model, options))


def _holds_a_plan(path: PathLike) -> bool:
    """Whether it starts as Quench's or TensorRT's plans do, though it may be cut short."""
    try:
        with open(path, "rb") as file:
            start = file.read(8)
    except OSError:
        return False
    return b"QUENCHPL".startswith(start) or start.startswith((b"ftrt", b"ptrt"))


def _pour(array: NDArray[Any], port: TensorInfo) -> NDArray[Any]:
    """The array's elements in the input's shape. A fixed batch that is not full ends in zeros."""
    shape = [size if isinstance(size, int) else -1 for size in port.shape]
    if shape.count(-1) > 1:
        return array.astype(port.dtype)
    item = math.prod(size for size in shape[0 if -1 in shape else 1 :] if size != -1)
    if item == 0 or array.size % item != 0 or 0 <= math.prod(shape) < array.size:
        raise Error(
            f'input "{port.name}" has the shape {port.shape}, which an array of the shape '
            f"{array.shape} does not fill. Resize it"
        )
    if -1 in shape:
        return array.astype(port.dtype).reshape(shape)
    poured = np.zeros(math.prod(shape), port.dtype)
    poured[: array.size] = array.ravel()
    return poured.reshape(shape)
