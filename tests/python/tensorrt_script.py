"""The steps that every TensorRT script takes."""

import torch

from quenchrt import tensorrt as trt

ROWS = (1, 32), (8, 32), (64, 32)
"""A profile for the `dense` model. Tests share it, and so share a GPU's tuning."""

_TORCH_TYPES = {
    trt.float32: torch.float32,
    trt.float16: torch.float16,
    trt.int32: torch.int32,
    trt.int64: torch.int64,
    trt.bool: torch.bool,
}


class Journal(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.entries = []

    def log(self, severity, msg):
        self.entries.append((severity, msg))

    def take(self, severity=trt.Logger.ERROR):
        """The messages of that severity since the last call."""
        entries, self.entries = self.entries, []
        return "\n".join(text for level, text in entries if level == severity)


class Script:
    """A builder and its company, in full float32. With a path, that model is parsed."""

    def __init__(self, path=None, flags=0):
        self.logger = Journal()
        self.builder = trt.Builder(self.logger)
        self.network = self.builder.create_network(flags)
        self.parser = trt.OnnxParser(self.network, self.logger)
        self.config = self.builder.create_builder_config()
        self.config.clear_flag(trt.BuilderFlag.TF32)
        if path is not None:
            assert self.parser.parse(path.read_bytes()), self.logger.take()

    def add_profile(self, **ranges):
        profile = self.builder.create_optimization_profile()
        for name, corners in ranges.items():
            profile.set_shape(name, *corners)
        self.config.add_optimization_profile(profile)
        return profile

    def plan(self):
        return self.builder.build_serialized_network(self.network, self.config)

    def engine(self, **ranges):
        """By way of a plan. `ranges` is one more profile."""
        if ranges:
            self.add_profile(**ranges)
        plan = self.plan()
        assert plan is not None, self.logger.take()
        return trt.Runtime(self.logger).deserialize_cuda_engine(plan)


def bind(context, device="cpu", **arrays):
    """Gives each input and output a new tensor, and returns them by name."""
    engine, tensors = context.engine, {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        dtype = _TORCH_TYPES[engine.get_tensor_dtype(name)]
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            tensors[name] = torch.tensor(arrays[name], dtype=dtype, device=device)
            assert context.set_input_shape(name, tensors[name].shape) is True
        else:
            shape = tuple(context.get_tensor_shape(name))
            tensors[name] = torch.zeros(shape, dtype=dtype, device=device)
        assert context.set_tensor_address(name, tensors[name].data_ptr()) is True
    return tensors


def addresses(tensors):
    return [tensor.data_ptr() for tensor in tensors.values()]


def to_numpy(tensors):
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def run(context, device="cpu", **arrays):
    tensors = bind(context, device, **arrays)
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else 0
    assert context.execute_async_v3(stream_handle=stream) is True
    return to_numpy(tensors)
