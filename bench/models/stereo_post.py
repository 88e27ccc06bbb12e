"""Stereo matching, second stage: a 3-D cost filter, then recurrent updates of the disparity."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models import stereo_features
from bench.models.layers import (
    Chain,
    ChannelGate,
    ConvNeXtBlock,
    Layer,
    Residual,
    conv,
    conv_norm,
    mlp,
)
from bench.workload import Input, Shape, Workload, normal, picture

_CORRELATION_GROUPS = 8
_RADIUS = 4
_LEVELS = 2


class Config(NamedTuple):
    features: stereo_features.Config
    disparities: int
    updates: int
    volume: int
    """The channels of the filtered volume."""
    unit: int
    """The 2-D layers' widths are multiples of this, few of them multiples of 8."""


_FULL = Config(stereo_features.FULL, disparities=48, updates=8, volume=28, unit=4)
_SMALL = Config(stereo_features.SMALL, disparities=8, updates=2, volume=12, unit=1)


def _conv3d(inputs: int, outputs: int, kernel: tuple[int, int, int], stride: int = 1) -> Chain:
    padding = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
    layer = nn.Conv3d(inputs, outputs, kernel, stride, padding, bias=False)
    return Chain(layer, nn.BatchNorm3d(outputs))


def _cube(inputs: int, outputs: int, stride: int = 1) -> Chain:
    return Chain(_conv3d(inputs, outputs, (3, 3, 3), stride), nn.LeakyReLU())


def _separable(inputs: int, outputs: int, reach: int) -> Chain:
    """Across the image, then along `reach` disparities."""
    across, along = _conv3d(inputs, outputs, (1, 3, 3)), _conv3d(outputs, outputs, (reach, 1, 1))
    return Chain(across, nn.ReLU(), along, nn.ReLU())


def _enlarge(inputs: int, outputs: int, kernel: int) -> Chain:
    layer = nn.ConvTranspose3d(inputs, outputs, kernel, 2, 1, kernel % 2, bias=False)
    return Chain(layer, nn.BatchNorm3d(outputs), nn.LeakyReLU())


def _conv_relu(inputs: int, outputs: int, kernel: int) -> Chain:
    return Chain(conv(inputs, outputs, kernel), nn.ReLU())


class Gated(Layer):
    """`before`, a gate on the volume computed from 2-D features, then `after`."""

    def __init__(
        self, before: Sequence[Chain], width: int, features: int, after: Sequence[Chain] = ()
    ) -> None:
        super().__init__()
        self.before, self.after = Chain(*before), Chain(*after)
        self.gate = Chain(
            conv_norm(features, features // 2, 1), nn.LeakyReLU(), conv(features // 2, width, 1)
        )

    def forward(self, volume: Tensor, features: Tensor) -> Tensor:
        return self.after(self.before(volume) * self.gate(features).sigmoid()[:, :, None])


class PatchTransformer(Layer):
    """One transformer layer over 4x4x4 patches. Each attends among four slices of its channels."""

    def __init__(self, width: int, disparities: int) -> None:
        super().__init__()
        self.patches = Chain(nn.Conv3d(width, width, 4, 4), nn.BatchNorm3d(width))
        self.positions = nn.Parameter(torch.randn(disparities // 4, width))
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp = mlp(width, 4 * width)

    def forward(self, volume: Tensor) -> Tensor:
        grid = self.patches(volume).permute(0, 3, 4, 2, 1)
        x = grid.flatten(0, 2) + self.positions
        q, k, v = (f(x).reshape(*x.shape[:2], 4, -1) for f in (self.query, self.key, self.value))
        x = self.attention_norm(x + self.out(F.scaled_dot_product_attention(q, k, v).flatten(2)))
        x = self.mlp_norm(x + self.mlp(x)).reshape(grid.shape).permute(0, 4, 3, 1, 2)
        return F.interpolate(x, scale_factor=4, mode="trilinear")


class CostFilter(Layer):
    """Builds the matching volume and passes it through an hourglass of three levels."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        w, views = config.volume, 3 * config.unit
        at4, at8, at16, at32 = config.features.pyramid
        self.disparities = config.disparities
        self.project = conv(at4, views, 1)
        self.stem = Gated([_cube(_CORRELATION_GROUPS + 2 * views, w), _cube(w, w)], w, at4)
        self.down8 = Gated([_cube(w, w, 2), _separable(w, 2 * w, 17)], 2 * w, at8)
        self.down16 = Chain(
            _cube(2 * w, 4 * w, 2), _separable(4 * w, 2 * w, 13), _separable(2 * w, 4 * w, 3)
        )
        self.down32 = Gated([_cube(4 * w, 6 * w, 2), _separable(6 * w, 6 * w, 17)], 6 * w, at32)
        self.enlarge16 = _enlarge(6 * w, 4 * w, 3)
        self.up16 = Gated(
            [], 4 * w, at16, [_cube(4 * w, 4 * w), _separable(4 * w, 4 * w, 9), _cube(4 * w, 4 * w)]
        )
        self.enlarge8 = _enlarge(4 * w, 2 * w, 4)
        self.up8 = Gated([_cube(2 * w, 2 * w)], 2 * w, at8, [_separable(2 * w, 2 * w, 9)])
        self.enlarge4 = _enlarge(2 * w, w, 4)
        self.transformer = PatchTransformer(w, config.disparities)
        self.end = Chain(_cube(w, w), Residual(_cube(w, w), _conv3d(w, w, (3, 3, 3))))

    def forward(self, left: Sequence[Tensor], right: Tensor, correlation: Tensor) -> Tensor:
        ours, theirs = self.project(left[0]), self.project(right)
        columns = theirs.shape[3]
        shifted = [F.pad(theirs, (d, 0))[..., :columns] for d in range(self.disparities)]
        repeated = ours[:, :, None].expand(-1, -1, self.disparities, -1, -1)
        volume = torch.cat([correlation.to(ours.dtype), repeated, torch.stack(shifted, 2)], 1)

        at4 = self.stem(volume, left[0])
        at8 = self.down8(at4, left[1])
        at16 = self.down16(at8)
        at32 = self.down32(at16, left[3])
        at16 = self.up16(self.enlarge16(at32) + at16, left[2])
        at8 = self.up8(self.enlarge8(at16) + at8, left[1])
        return self.end(self.transformer(self.enlarge4(at8)) + at4)


def _interpolate(rows: Tensor, places: Tensor) -> Tensor:
    """Samples [pixels, channels, 1, n] at [pixels, 1, 1, taps], with zeros beyond its ends."""
    size = rows.shape[3]

    def at(index: Tensor) -> Tensor:
        inside = (index >= 0) & (index < size)
        index = index.clamp(0, size - 1).expand(-1, rows.shape[1], -1, -1).long()
        return rows.gather(3, index) * inside.to(rows.dtype)

    below = places.floor()
    fraction = places - below
    return at(below) * (1 - fraction) + at(below + 1) * fraction


class Lookup:
    """Samples the filtered volume and the row correlation around each pixel's disparity."""

    def __init__(self, volume: Tensor, left: Tensor, right: Tensor) -> None:
        _, channels, disparities, height, width = volume.shape
        correlation = torch.einsum("aijk,aijh->ajkh", F.normalize(left), F.normalize(right))
        self.volumes = [volume.permute(0, 3, 4, 1, 2).reshape(-1, channels, 1, disparities)]
        self.correlations = [correlation.reshape(-1, 1, 1, width)]
        for pyramid in (self.volumes, self.correlations):
            for _ in range(_LEVELS - 1):
                pyramid.append(F.avg_pool2d(pyramid[-1], (1, 2)))
        self.taps = torch.arange(-_RADIUS, _RADIUS + 1, device=left.device).to(left.dtype)
        columns = torch.arange(width, device=left.device).to(left.dtype)
        self.columns = columns.repeat(height).reshape(-1, 1, 1, 1)

    def __call__(self, disparity: Tensor) -> Tensor:
        batch, _, height, width = disparity.shape
        flat = disparity.reshape(-1, 1, 1, 1)
        samples = []
        for level in range(_LEVELS):
            shift = flat / 2**level
            match = self.columns / 2**level - shift
            samples.append(_interpolate(self.volumes[level], shift + self.taps))
            samples.append(_interpolate(self.correlations[level], match + self.taps))
        joined = torch.cat([sample.reshape(batch, height, width, -1) for sample in samples], 3)
        return joined.permute(0, 3, 1, 2)


class ConvGru(Layer):
    def __init__(self, state: int, inputs: int, mixed: int, kernel: int) -> None:
        super().__init__()
        self.update, self.reset = (Chain(conv(mixed, state, kernel)) for _ in range(2))
        self.candidate = Chain(conv(state + inputs, state, kernel))

    def forward(self, state: Tensor, x: Tensor, mixed: Tensor) -> Tensor:
        update, reset = self.update(mixed).sigmoid(), self.reset(mixed).sigmoid()
        candidate = self.candidate(torch.cat([reset * state, x], 1)).tanh()
        return (1 - update) * state + update * candidate


class Update(nn.Module):
    """Returns the next state, and a correction to the disparity."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        u = config.unit
        sampled = _LEVELS * (2 * _RADIUS + 1) * (config.volume + 1)
        self.costs = Chain(_conv_relu(sampled, 14 * u, 1), _conv_relu(14 * u, 24 * u, 3))
        self.disparity = Chain(_conv_relu(1, 4 * u, 7), _conv_relu(4 * u, 3 * u, 3))
        self.motion = _conv_relu(27 * u, 12 * u, 3)
        self.inputs = _conv_relu(24 * u + 1, 25 * u, 3)
        self.mix = _conv_relu(40 * u, 42 * u, 3)
        self.near, self.far = (ConvGru(15 * u, 25 * u, 42 * u, kernel) for kernel in (1, 3))
        self.head = Chain(
            _conv_relu(15 * u, 9 * u, 3),
            *(ConvNeXtBlock(9 * u, 7, hidden * u, norm=nn.Identity) for hidden in (53, 61)),
            conv(9 * u, 1, 3),
        )

    def forward(
        self, state: Tensor, context: Tensor, share: Tensor, costs: Tensor, disparity: Tensor
    ) -> tuple[Tensor, Tensor]:
        motion = self.motion(torch.cat([self.costs(costs), self.disparity(disparity)], 1))
        x = self.inputs(torch.cat([context, motion, disparity], 1))
        mixed = self.mix(torch.cat([x, state], 1))
        state = self.near(state, x, mixed) * share + self.far(state, x, mixed) * (1 - share)
        return state, self.head(state)


class NeighbourWeights(Layer):
    """For each pixel at full size, logits over the 3x3 coarse disparities around it."""

    def __init__(self, u: int, stem: int) -> None:
        super().__init__()
        self.enlarge = nn.ConvTranspose2d(4 * u, 3 * u, 4, 2, 1)
        self.logits = Chain(
            conv(3 * u + stem, 6 * u, 3), nn.LeakyReLU(), nn.ConvTranspose2d(6 * u, 9, 4, 2, 1)
        )

    def forward(self, x: Tensor, stem: Tensor) -> Tensor:
        dtype = self.enlarge.weight.dtype
        enlarged = F.leaky_relu(self.enlarge(x.to(dtype)))
        return self.logits(torch.cat([enlarged, stem.to(dtype)], 1)).to(x.dtype)


class StereoPost(Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        u, at4 = config.unit, config.features.finest
        self.config = config
        self.filter = CostFilter(config)
        self.classify = nn.Conv3d(config.volume, 1, 3, padding=1)
        self.state = Chain(conv(at4, 15 * u, 3), nn.Tanh())
        self.context = Chain(_conv_relu(at4, 12 * u, 3), ChannelGate(12 * u))
        self.share = Chain(conv(2, 1, 7), nn.Sigmoid())
        self.update = Update(config)
        self.summary = Chain(_conv_relu(15 * u, 8 * u, 3), _conv_relu(8 * u, 4 * u, 3))
        self.neighbour_weights = NeighbourWeights(u, config.features.stem)

    def forward(
        self,
        left4: Tensor,
        left8: Tensor,
        left16: Tensor,
        left32: Tensor,
        right4: Tensor,
        stem: Tensor,
        correlation: Tensor,
    ) -> Tensor:
        volume = self.filter((left4, left8, left16, left32), right4, correlation)
        candidates = torch.arange(self.config.disparities, device=volume.device).to(volume.dtype)
        likelihood = self.classify(volume).squeeze(1).softmax(1)
        disparity = (likelihood * candidates[:, None, None]).sum(1, keepdim=True)

        state, context = self.state(left4), self.context(left4)
        share = self.share(torch.cat([context.mean(1, True), context.amax(1, True)], 1))
        lookup = Lookup(volume, left4, right4)
        for _ in range(self.config.updates):
            state, correction = self.update(state, context, share, lookup(disparity), disparity)
            disparity = disparity + correction

        weights = self.neighbour_weights(self.summary(state), stem).softmax(1)
        neighbours = F.unfold(4 * disparity, 3, padding=1).reshape(1, 9, *disparity.shape[2:])
        return (F.interpolate(neighbours, scale_factor=4) * weights).sum(1, keepdim=True)


def _half_normal(shape: Shape, generator: torch.Generator) -> Tensor:
    return normal(shape, generator).half()


def workload(small: bool) -> Workload:
    config = _SMALL if small else _FULL
    features = config.features
    height, width = features.size
    channels = (*features.pyramid, features.finest, features.stem)
    maps = (
        Input(name, (1, count, height // scale, width // scale), picture)
        for name, count, scale in zip(
            stereo_features.FEATURE_NAMES, channels, (4, 8, 16, 32, 4, 2), strict=True
        )
    )
    volume = (1, _CORRELATION_GROUPS, config.disparities, height // 4, width // 4)
    return Workload(
        lambda: StereoPost(config),
        inputs=(*maps, Input("gwc_volume", volume, _half_normal)),
        outputs=("disp",),
        gains={
            "filter.end.1.last.1.weight": 0.5,
            "state.0.weight": 0.5,
            # Disparities are far above unit size, and the updates must not amplify their errors.
            "update.disparity.0.0.weight": 0.03,
            "update.inputs.0.weight": 0.3,
            "update.head.3.weight": 0.3,
        },
        half_parts=("neighbour_weights",),
    )
