"""Person re-identification: a ResNet-50 whose last stage keeps its resolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import RESIDUAL_GAINS, Chain, Layer, PixelNorm, bottleneck, conv, conv_norm
from bench.workload import Input, Range, Workload, pixels


class InstanceBatchNorm(Layer):
    """Instance norm on one half of the channels and batch norm on the other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.split = width // 2
        self.instance = nn.InstanceNorm2d(self.split, affine=True)
        self.batch = nn.BatchNorm2d(self.split)

    def forward(self, x: Tensor) -> Tensor:
        first, second = torch.split(x, self.split, 1)
        return torch.cat([self.instance(first), self.batch(second)], 1)


class NonLocal(Layer):
    """Attention of width 1 over all positions, with a division in place of the softmax."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (conv(width, 1, 1) for _ in range(3))
        self.mix = conv_norm(1, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (f(x).flatten(2) for f in (self.query, self.key, self.value))
        weights = q.transpose(1, 2) @ k / k.shape[2]
        mixed = (weights @ v.transpose(1, 2)).transpose(1, 2)
        return x + self.mix(mixed.reshape(x.shape[0], 1, *x.shape[2:]))


class GeneralizedMean(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.power = nn.Parameter(torch.tensor([3.1]))

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x.clamp(min=1e-6).pow(self.power), 1).pow(1 / self.power)


class ReId(Layer):
    def __init__(self, width: int, depths: tuple[int, ...], extras: bool) -> None:
        super().__init__()
        self.stem = Chain(
            PixelNorm(), conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)
        )
        self.blocks = Chain()
        channels = width
        for stage, (depth, stride, non_local) in enumerate(
            zip(depths, (1, 2, 2, 1), (0, 2, 3, 0), strict=True)
        ):
            inner = width << stage
            norm = InstanceBatchNorm if extras and stage < 3 else nn.BatchNorm2d
            for i in range(depth):
                self.blocks.append(bottleneck(channels, inner, 4 * inner, 1 if i else stride, norm))
                channels = 4 * inner
                if extras and i >= depth - non_local:
                    self.blocks.append(NonLocal(channels))
        pool = GeneralizedMean() if extras else nn.AdaptiveAvgPool2d(1)
        self.head = Chain(pool, nn.BatchNorm2d(channels))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)))[..., 0, 0]


def workload(small: bool, extras: bool = False) -> Workload:
    """`extras` adds instance norms, non-local blocks and generalised-mean pooling."""
    return Workload(
        lambda: ReId(8, (2, 1, 2, 1), extras) if small else ReId(64, (3, 4, 6, 3), extras),
        inputs=(Input("images", ("batch", 3, *((64, 32) if small else (256, 128))), pixels),),
        outputs=("features",),
        ranges={"batch": Range(1, 2, 5) if small else Range(1, 16, 32)},
        opset=9,
        gains={**RESIDUAL_GAINS, "*.mix.1.weight": 0.02},
    )
