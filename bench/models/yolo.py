"""A detector with the layers and sizes of YOLO11s, as deployed: batch norms are folded away."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import Chain, Layer, Skip, conv
from bench.workload import Input, Workload, picture

_STRIDES = (8, 16, 32)
_BINS = 16
"""The distance to each side of a box is a distribution over this many cells."""


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> Chain:
    return Chain(conv(inputs, outputs, kernel, stride, groups=groups), nn.SiLU())


def _pair(width: int, inner: int) -> Skip:
    return Skip(_unit(width, inner, 3), _unit(inner, width, 3))


class TwoPaths(Layer):
    """Joins a path through two residual pairs with one that goes around them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.through = Chain(_unit(width, half, 1), _pair(half, half), _pair(half, half))
        self.around = _unit(width, half, 1)
        self.join = _unit(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.join(torch.cat([self.through(x), self.around(x)], 1))


class Stage(Layer):
    """Makes two parts, refines one of them, and joins all three."""

    def __init__(self, inputs: int, part: int, outputs: int, deep: bool = False) -> None:
        super().__init__()
        self.parts = _unit(inputs, 2 * part, 1)
        self.refine = TwoPaths(part) if deep else _pair(part, part // 2)
        self.join = _unit(3 * part, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        kept, refined = self.parts(x).chunk(2, 1)
        return self.join(torch.cat([kept, refined, self.refine(refined)], 1))


class PoolPyramid(Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow = _unit(width, width // 2, 1)
        self.join = _unit(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.narrow(x)]
        for _ in range(3):
            levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
        return self.join(torch.cat(levels, 1))


class PixelAttention(Layer):
    """Four channels-first heads, whose keys are half as wide as their values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.key_size = width // 8
        self.project = conv(width, 2 * width, 1)
        self.position = conv(width, width, 3, groups=width)
        self.out = Chain(conv(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        size = self.key_size
        heads = self.project(x).reshape(x.shape[0], 4, 4 * size, -1)
        query, key, value = heads.split([size, size, 2 * size], 2)
        weights = ((query * size**-0.5).transpose(2, 3) @ key).softmax(-1)
        mixed = (value @ weights.transpose(2, 3)).reshape(x.shape)
        return self.out(mixed + self.position(value.reshape(x.shape)))


class AttentionStage(Layer):
    """Passes half of the channels through a transformer layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.parts = _unit(width, width, 1)
        self.refine = Chain(
            Skip(PixelAttention(half)), Skip(_unit(half, width, 1), conv(width, half, 1))
        )
        self.join = _unit(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        kept, refined = self.parts(x).chunk(2, 1)
        return self.join(torch.cat([kept, self.refine(refined)], 1))


class Head(Layer):
    """For each cell of each level: a box's centre and size in pixels, then its class scores."""

    centres: Tensor
    strides: Tensor
    bins: Tensor

    def __init__(self, widths: tuple[int, ...], classes: int, side: int) -> None:
        super().__init__()
        box, score = widths[0] // 2, widths[0]
        self.boxes = nn.ModuleList(
            Chain(_unit(width, box, 3), _unit(box, box, 3), conv(box, 4 * _BINS, 1))
            for width in widths
        )
        self.scores = nn.ModuleList(
            Chain(
                _unit(width, width, 3, groups=width),
                _unit(width, score, 1),
                _unit(score, score, 3, groups=score),
                _unit(score, score, 1),
                conv(score, classes, 1),
            )
            for width in widths
        )
        cells = torch.tensor(
            [
                (column + 0.5, row + 0.5, stride)
                for stride in _STRIDES
                for row in range(side // stride)
                for column in range(side // stride)
            ]
        ).T
        self.register_buffer("centres", cells[:2].contiguous())
        self.register_buffer("strides", cells[2:].contiguous())
        self.register_buffer("bins", torch.arange(float(_BINS)).reshape(1, _BINS, 1, 1))

    def forward(self, *levels: Tensor) -> Tensor:
        sides, scores = (
            torch.cat([f(x).flatten(2) for f, x in zip(branch, levels, strict=True)], 2)
            for branch in (self.boxes, self.scores)
        )
        likelihood = sides.reshape(sides.shape[0], 4, _BINS, -1).transpose(1, 2).softmax(1)
        before, after = F.conv2d(likelihood, self.bins).flatten(1, 2).chunk(2, 1)
        low, high = self.centres - before, self.centres + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * self.strides
        return torch.cat([boxes, scores.sigmoid()], 1)


class Detector(Layer):
    def __init__(self, w: int, classes: int, side: int) -> None:
        super().__init__()
        self.to8 = Chain(
            _unit(3, w, 3, 2),
            _unit(w, 2 * w, 3, 2),
            Stage(2 * w, w, 4 * w),
            _unit(4 * w, 4 * w, 3, 2),
            Stage(4 * w, 2 * w, 8 * w),
        )
        self.to16 = Chain(_unit(8 * w, 8 * w, 3, 2), Stage(8 * w, 4 * w, 8 * w, deep=True))
        self.to32 = Chain(
            _unit(8 * w, 16 * w, 3, 2),
            Stage(16 * w, 8 * w, 16 * w, deep=True),
            PoolPyramid(16 * w),
            AttentionStage(16 * w),
        )
        self.up16 = Stage(24 * w, 4 * w, 8 * w)
        self.up8 = Stage(16 * w, 2 * w, 4 * w)
        self.shrink8 = _unit(4 * w, 4 * w, 3, 2)
        self.down16 = Stage(12 * w, 4 * w, 8 * w)
        self.shrink16 = _unit(8 * w, 8 * w, 3, 2)
        self.down32 = Stage(24 * w, 8 * w, 16 * w, deep=True)
        self.head = Head((4 * w, 8 * w, 16 * w), classes, side)

    def forward(self, images: Tensor) -> Tensor:
        at8 = self.to8(images)
        at16 = self.to16(at8)
        at32 = self.to32(at16)
        at16 = self.up16(torch.cat([F.interpolate(at32, scale_factor=2.0), at16], 1))
        at8 = self.up8(torch.cat([F.interpolate(at16, scale_factor=2.0), at8], 1))
        at16 = self.down16(torch.cat([self.shrink8(at8), at16], 1))
        at32 = self.down32(torch.cat([self.shrink16(at16), at32], 1))
        return self.head(at8, at16, at32)


def workload(small: bool, batch: int) -> Workload:
    width, classes, side = (4, 5, 64) if small else (32, 80, 640)
    return Workload(
        lambda: Detector(width, classes, side),
        (Input("images", (min(batch, 2) if small else batch, 3, side, side), picture),),
        ("detections",),
        gains={"*.project.weight": 0.5},
        slow_to_trace=True,
    )
