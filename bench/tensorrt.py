"""TensorRT's side: the engine that Quench builds, made and run through `import tensorrt`."""

import os
import sys
import time
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

import torch

from bench.cases import EngineSpec
from bench.measure import median_ms, relative_error, synchronize
from bench.report import Row
from bench.store import Store
from bench.workload import Sizes

_TORCH_TYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


def nvidias_is_installed() -> bool:
    """Without it, `import tensorrt` gives Quench's module."""
    folders = [entry for entry in sys.path if Path(entry).parent.name != "quenchrt"]
    spec = PathFinder.find_spec("tensorrt", folders)
    return spec is not None and spec.loader is not None


class TensorRt:
    """An engine with a profile for each of the spec's cases. Failures are in the worker's log."""

    def __init__(self, module: str, store: Store, spec: EngineSpec) -> None:
        self._module, self._store, self._spec = module, store, spec

    def build(self) -> Row:
        os.environ["QUENCH_DEVICE"] = self._store.device  # In case the module is Quench's.
        trt = import_module(self._module)
        self._workload = self._store.workload(self._spec.workload)
        torch.zeros(1, device=self._store.device)
        self._logger = trt.Logger(trt.Logger.WARNING)

        start = time.perf_counter()
        builder = trt.Builder(self._logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse_from_file(str(self._store.model_path(self._spec.workload))):
            raise RuntimeError(f"cannot parse the model: {parser.get_error(0)}")
        config = builder.create_builder_config()
        if self._spec.precision == "fp16":
            config.set_flag(trt.BuilderFlag.FP16)
        for ranges in self._spec.profiles:
            profile = builder.create_optimization_profile()
            for name, corners in self._workload.profile(ranges).items():
                profile.set_shape(name, *corners)
            config.add_optimization_profile(profile)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise RuntimeError("the build failed")
        seconds = time.perf_counter() - start

        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._context = self._engine.create_execution_context()
        return {"tensorrt_version": trt.__version__, "tensorrt_build_s": seconds}

    def measure(self, profile: int, sizes: Sizes) -> Row:
        device = self._store.device
        self._context.set_optimization_profile_async(profile, 0)
        tensors = self._bind(sizes)
        synchronize(device)
        self._enqueue()
        outputs = [tensors[name] for name in self._workload.outputs]
        error = relative_error(outputs, self._store.reference(self._spec.workload, sizes).outputs)

        call = self._enqueue
        if device == "cuda":  # Its fastest way, and the one that the other columns take.
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._enqueue()
            call = graph.replay
        return {"tensorrt_ms": median_ms(call, device), "tensorrt_error": error}

    def _bind(self, sizes: Sizes) -> dict[str, torch.Tensor]:
        engine, context = self._engine, self._context
        feeds, tensors = self._workload.feeds(sizes), {}
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        for name in sorted(names, key=lambda name: name not in feeds):
            dtype = _TORCH_TYPES[engine.get_tensor_dtype(name).name]
            if name in feeds:
                context.set_input_shape(name, tuple(feeds[name].shape))
                tensor = feeds[name].contiguous()
            else:
                tensor = torch.zeros(tuple(context.get_tensor_shape(name)))
            tensors[name] = tensor.to(self._store.device, dtype)
            context.set_tensor_address(name, tensors[name].data_ptr())
        return tensors

    def _enqueue(self) -> None:
        on_gpu = self._store.device == "cuda"
        stream = torch.cuda.current_stream().cuda_stream if on_gpu else 0
        if not self._context.execute_async_v3(stream):
            raise RuntimeError("the run failed")
