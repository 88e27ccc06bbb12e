"""The host's time to enqueue one call of the example model, with new pointers each time."""

import statistics
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

from bench.measure import synchronize

_MODEL = Path(__file__).resolve().parent.parent / "examples" / "classifier.onnx"
_BURST = 20
"""Calls between synchronisations: few enough that none waits for room in the queue."""
_BURSTS = 200


def _host_microseconds(call: Callable[[int], object], device: str) -> float:
    times = []
    for _ in range(_BURSTS):
        start = time.perf_counter()
        for i in range(_BURST):
            call(i)
        times.append(1e6 * (time.perf_counter() - start) / _BURST)
        synchronize(device)
    return statistics.median(times)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trt = import_module("quenchrt.tensorrt")
    engine = import_module("quenchrt").build(_MODEL, device=device, effort=0)
    (source,), (result,) = engine.inputs, engine.outputs
    shape = tuple(size if isinstance(size, int) else 1 for size in source.shape)
    inputs = [torch.zeros(shape, device=device) for _ in range(_BURST)]
    outputs = [engine.run({source.name: x})[result.name] for x in inputs]
    loaded = trt.Runtime(trt.Logger()).deserialize_cuda_engine(engine.serialize())
    context = loaded.create_execution_context()

    def through_tensorrt(i: int) -> None:
        context.set_input_shape(source.name, shape)
        context.set_tensor_address(source.name, inputs[i].data_ptr())
        context.set_tensor_address(result.name, outputs[i].data_ptr())
        if not context.execute_async_v3(0):
            raise RuntimeError("the run failed")

    for name, call in {
        "Engine.run": lambda i: engine.run({source.name: inputs[i]}),
        "TensorRT's interface": through_tensorrt,
    }.items():
        print(f"{name}: {_host_microseconds(call, device):.1f} us")


if __name__ == "__main__":
    main()
