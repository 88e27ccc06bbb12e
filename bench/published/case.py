"""What a published model's check consists of."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]
Axes = Mapping[str, Mapping[int, str]]


@dataclass(frozen=True)
class Case:
    path: Path
    runs: Sequence[Feeds]  # One engine takes them all.
    # Of each float output's relative L2 error. With None it need only be finite.
    tolerance: float | None = 1e-4


@dataclass(frozen=True)
class Source:
    """Where a model's weights come from, and where its export goes."""

    path: Path
    pretrained: bool

    @property
    def is_exported(self) -> bool:
        return self.path.exists()

    def export(self, module: torch.nn.Module, feeds: Feeds, inputs: Axes, outputs: Axes) -> None:
        """`inputs` and `outputs` name every tensor, in order, with its dynamic axes."""
        partial = self.path.with_suffix(".partial")
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module.eval(),
                tuple(torch.from_numpy(feeds[name]) for name in inputs),
                partial,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_axes={**inputs, **outputs},
                opset_version=17,
                dynamo=False,
            )
        partial.rename(self.path)
