"""An image upscaler by four, made of Real-ESRGAN's densely connected blocks."""

import torch
from torch import Tensor, nn

from bench.models.layers import Chain, Layer, conv
from bench.workload import Input, Workload, picture


def _unit(inputs: int, outputs: int) -> Chain:
    return Chain(conv(inputs, outputs, 3), nn.LeakyReLU(0.2))


class DenseBlock(Layer):
    """Each convolution reads the block's input and all that the earlier ones made."""

    def __init__(self, width: int) -> None:
        super().__init__()
        growth = width // 2
        self.growers = nn.ModuleList(_unit(width + i * growth, growth) for i in range(4))
        self.last = Chain(conv(width + 4 * growth, width, 3))

    def forward(self, x: Tensor) -> Tensor:
        made: tuple[Tensor, ...] = (x,)
        for grower in self.growers:
            made = (*made, grower(torch.cat(made, 1)))
        return self.last(torch.cat(made, 1)) * 0.2 + x


def _upscaler(width: int, depth: int) -> Chain:
    return Chain(
        conv(3, width, 3),
        *(DenseBlock(width) for _ in range(depth)),
        *(Chain(nn.Upsample(scale_factor=2), _unit(width, width)) for _ in range(2)),
        conv(width, 3, 3),
    )


def workload(small: bool) -> Workload:
    width, depth, size = (8, 2, (9, 16)) if small else (64, 12, (360, 640))
    return Workload(
        lambda: _upscaler(width, depth),
        (Input("image", (1, 3, *size), picture),),
        ("enlarged",),
        gains={"0.weight": 0.5},
        slow_to_trace=True,
    )
