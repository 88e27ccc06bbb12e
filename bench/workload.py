"""What the benchmarks need to know about a model: its inputs, their ranges and its weights."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Shape = tuple[int, ...]
Sizes = Mapping[str, int]
"""A value for each dynamic axis, such as `{"batch": 8}`."""
Feeds = dict[str, Tensor]
Fill = Callable[[Shape, torch.Generator], Tensor]


class Range(NamedTuple):
    min: int
    opt: int
    max: int


def normal(shape: Shape, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator)


def picture(shape: Shape, generator: torch.Generator) -> Tensor:
    """Noise over large blotches, of unit variance. Pooling would make all plain noise alike."""
    blotches = F.interpolate(normal((*shape[:2], 3, 3), generator), shape[2:], mode="bilinear")
    return 1.25 * blotches + 0.5 * normal(shape, generator)


def pixels(shape: Shape, generator: torch.Generator) -> Tensor:
    return (128 + 56 * picture(shape, generator)).clamp(0, 255).round()


def tokens(vocabulary: int) -> Fill:
    return lambda shape, generator: torch.randint(vocabulary, shape, generator=generator)


def padding_mask(dtype: torch.dtype) -> Fill:
    """Ones, but for the final eighth of the last sequence in the batch."""

    def fill(shape: Shape, _: torch.Generator) -> Tensor:
        mask = torch.ones(shape, dtype=dtype)
        mask[-1, ..., shape[-1] - shape[-1] // 8 :] = 0
        return mask

    return fill


@dataclass(frozen=True)
class Input:
    name: str
    axes: tuple[int | str, ...]
    fill: Fill = normal
    needs_float32: bool = False
    """Whether it stays float32 when PyTorch runs the model in half precision."""

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.axes)


@dataclass(frozen=True)
class Workload:
    architecture: Callable[[], nn.Module]
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    ranges: Mapping[str, Range] = field(default_factory=dict)
    precision: str = "fp16"
    opset: int = 17
    gains: Mapping[str, float] = field(default_factory=dict)
    """Factors for the random parameters whose names match a pattern. They keep activations near
    unit size and stop rounding errors from growing, as training would."""
    half_parts: tuple[str, ...] = ()
    """Submodules that the exported file itself holds in FP16."""
    exported_in_half: bool = False
    """Whether all of the file is FP16, with its inputs and outputs."""
    slow_to_trace: bool = False
    """Whether it is exported on the GPU, where there is one. Tracing runs the model."""
    makes_constants_on_cpu: bool = False
    """Whether its forward pass does, wherever its inputs are."""

    def module(self) -> nn.Module:
        """The model as it is exported, with the same weights in every process."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = self.architecture().eval().requires_grad_(False)
            for layer in module.modules():
                _randomize(layer)
        for name, parameter in module.named_parameters():
            for pattern, gain in self.gains.items():
                if fnmatchcase(name, pattern):
                    parameter.mul_(gain)
        for name in self.half_parts:
            module.get_submodule(name).half()
        return module.half() if self.exported_in_half else module

    def feeds(self, sizes: Sizes, seed: int = 0) -> Feeds:
        generator = torch.Generator().manual_seed(seed)
        feeds = {entry.name: entry.fill(entry.shape(sizes), generator) for entry in self.inputs}
        return self.converted(feeds, torch.float16) if self.exported_in_half else feeds

    def converted(self, feeds: Feeds, dtype: torch.dtype) -> Feeds:
        """The feeds for the module after its conversion to that type."""
        kept = {entry.name for entry in self.inputs if entry.needs_float32}
        return {
            name: feed.to(dtype) if feed.is_floating_point() and name not in kept else feed
            for name, feed in feeds.items()
        }

    def profile(self, ranges: Mapping[str, Range]) -> dict[str, tuple[Shape, Shape, Shape]]:
        """The min, opt and max shape of each input, as `quenchrt.build` takes them."""
        low, opt, high = ({axis: span[i] for axis, span in ranges.items()} for i in range(3))
        return {
            entry.name: (entry.shape(low), entry.shape(opt), entry.shape(high))
            for entry in self.inputs
        }

    def opt_sizes(self) -> Sizes:
        return {axis: span.opt for axis, span in self.ranges.items()}

    def sweep_sizes(self) -> list[Sizes]:
        """The min, opt and max sizes, and odd ones in the two gaps between them."""
        points = {
            axis: (low, _odd_between(low, opt), opt, _odd_between(opt, high), high)
            for axis, (low, opt, high) in self.ranges.items()
        }
        sweep: list[Sizes] = [{axis: at[i] for axis, at in points.items()} for i in range(5)]
        return [sizes for i, sizes in enumerate(sweep) if sizes not in sweep[:i]]


def _odd_between(low: int, high: int) -> int:
    return min((2 * low + high) // 3 | 1, high)


_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_DECONVOLUTIONS = (nn.ConvTranspose2d, nn.ConvTranspose3d)
_BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
_NORMS = (*_BATCH_NORMS, nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm2d)


def _randomize(layer: nn.Module) -> None:
    """Weights that preserve variance (a rectifier is taken to follow each convolution), and
    norms far enough from the identity that a mistake in folding them shows."""
    if isinstance(layer, nn.Linear):
        layer.weight.normal_(std=layer.in_features**-0.5)
    elif isinstance(layer, _CONVOLUTIONS):
        layer.weight.normal_(std=math.sqrt(2 / layer.weight[0].numel()))
    elif isinstance(layer, _DECONVOLUTIONS):
        taps = math.prod(layer.kernel_size) / math.prod(layer.stride)
        layer.weight.normal_(std=math.sqrt(2 / (layer.in_channels * taps)))
    elif isinstance(layer, _NORMS) and layer.weight is not None:
        layer.weight.uniform_(0.6, 1.3)
    else:
        return
    if layer.bias is not None:
        layer.bias.normal_(std=0.1)
    if isinstance(layer, _BATCH_NORMS):
        assert layer.running_mean is not None and layer.running_var is not None
        layer.running_mean.normal_(std=0.1)
        layer.running_var.uniform_(0.6, 1.5)
