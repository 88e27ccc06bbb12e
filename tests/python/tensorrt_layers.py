"""Builds a network from layers, and holds its tensors to values from PyTorch."""

import numpy as np
import torch
from tensorrt_script import Script, run

from quenchrt import tensorrt as trt

TYPES = {
    torch.float32: trt.float32,
    torch.float16: trt.float16,
    torch.int32: trt.int32,
    torch.int64: trt.int64,
    torch.bool: trt.bool,
}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def out(layer, **settings):
    """Its first output, after those setters."""
    for name, value in settings.items():
        setattr(layer, name, value)
    return layer.get_output(0)


class Layers(Script):
    """Also stands for its network."""

    def __init__(self, device="cpu", path=None, flags=0):
        super().__init__(path, flags)
        self.config.builder_optimization_level = 0
        self.device, self.feeds, self.ranges, self.expected = device, {}, {}, {}

    def __getattr__(self, name):
        return getattr(self.network, name)

    def input(self, value, dynamic=()):
        """The value is not the profile's `opt`, so nothing can be fixed to it."""
        name = f"x{len(self.feeds)}"
        self.feeds[name] = value.numpy()

        def shape(size_of):
            return [size_of(n) if axis in dynamic else n for axis, n in enumerate(value.shape)]

        if dynamic:
            self.ranges[name] = shape(lambda n: n), shape(lambda n: n + 1), shape(lambda n: n + 3)
        return self.network.add_input(name, TYPES[value.dtype], shape(lambda n: -1))

    def constant(self, value, dtype=None):
        array = np.asarray(torch.as_tensor(value, dtype=dtype))
        return out(self.network.add_constant(array.shape, array))

    def expect(self, tensor, value, shape=None):
        """The network must know the type and the shape already, but for dynamic sizes."""
        known = tuple(tensor.shape) if tensor.shape.__len__() >= 0 else self.logger.take()
        if shape is None:
            sizes = zip(known, value.shape, strict=False)
            shape = [-1 if size == -1 and self.ranges else true for size, true in sizes]
        assert (known, len(known), tensor.dtype) == (tuple(shape), value.ndim, TYPES[value.dtype])
        self.network.mark_output(tensor)
        self.expected[tensor.name] = value.numpy()

    def check(self, tolerance=1e-4):
        engine = self.engine(**self.ranges)
        results = run(engine.create_execution_context(), self.device, **self.feeds)
        assert self.logger.take() == ""
        for name, value in self.expected.items():
            np.testing.assert_allclose(
                results[name], value, tolerance, tolerance, err_msg=name, strict=True
            )
        return engine
