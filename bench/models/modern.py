"""The models of the modern set that come from timm and transformers, at fixed shapes.

The libraries are slow to import and optional, so each is imported only by the model that uses it.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from bench.models.general import VIT_GAINS, timm_vit
from bench.models.layers import Layer
from bench.workload import Input, Shape, Workload, picture, tokens


class OneOutput(Layer):
    """A model of transformers, which returns a record, reduced to one field of that."""

    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, *inputs: Tensor) -> Tensor:
        output: Tensor = getattr(self.model(*inputs), self.field)
        return output


def _transformers() -> Any:
    return import_module("transformers")


def _of_images(
    architecture: Callable[[], nn.Module], batch: int, side: int, gains: Mapping[str, float]
) -> Workload:
    images = Input("images", (batch, 3, side, side), picture)
    return Workload(architecture, (images,), ("prediction",), gains=gains, slow_to_trace=True)


def vit(small: bool, name: str, batch: int) -> Workload:
    batch, side = (2, 64) if small else (batch, 224)
    return _of_images(lambda: timm_vit(name, small), batch, side, VIT_GAINS)


def depth_anything(small: bool) -> Workload:
    def architecture() -> nn.Module:
        library = _transformers()
        config = library.DepthAnythingConfig()
        if small:
            backbone = library.Dinov2Config(
                image_size=56,
                hidden_size=32,
                num_hidden_layers=4,
                num_attention_heads=2,
                out_indices=[1, 2, 3, 4],
                reshape_hidden_states=False,
            )
            config = library.DepthAnythingConfig(
                backbone_config=backbone,
                reassemble_hidden_size=32,
                neck_hidden_sizes=[4, 8, 16, 32],
                fusion_hidden_size=16,
                head_hidden_size=8,
            )
        model = library.DepthAnythingForDepthEstimation(config)
        # With random weights, the last rectifier may leave nothing but zeros to compare.
        model.head.activation2 = nn.Identity()
        return OneOutput(model, "predicted_depth")

    gains = {"*.lambda1": 0.4, "*.convolution2.weight": 0.3, "*.projection.weight": 0.6}
    return _of_images(architecture, 1, 56 if small else 518, gains)


def segformer(small: bool) -> Workload:
    """SegFormer-B2 with the 150 classes of ADE20K."""

    def architecture() -> nn.Module:
        library = _transformers()
        config = library.SegformerConfig(
            hidden_sizes=[8, 16, 40, 64] if small else [64, 128, 320, 512],
            depths=[1, 1, 1, 1] if small else [3, 4, 6, 3],
            decoder_hidden_size=16 if small else 768,
            num_labels=5 if small else 150,
        )
        return OneOutput(library.SegformerForSemanticSegmentation(config), "logits")

    return _of_images(architecture, *((2, 64) if small else (4, 512)), gains={})


def _ragged_mask(shape: Shape, generator: torch.Generator) -> Tensor:
    """Each sequence fills from half to all of its row."""
    batch, length = shape
    padding = torch.randint(length // 2 + 1, (batch, 1), generator=generator)
    return (torch.arange(length) + padding < length).long()


def _of_text(model: Callable[[], nn.Module], axes: Shape, gains: Mapping[str, float]) -> Workload:
    return Workload(
        lambda: OneOutput(model(), "last_hidden_state"),
        (Input("input_ids", axes, tokens(1000)), Input("attention_mask", axes, _ragged_mask)),
        ("last_hidden_state",),
        gains=gains,
        slow_to_trace=True,
    )


def padded_bert(small: bool) -> Workload:
    def model() -> Any:
        library = _transformers()
        config = library.BertConfig()
        if small:
            config = library.BertConfig(
                vocab_size=1000,
                hidden_size=48,
                num_hidden_layers=2,
                num_attention_heads=3,
                intermediate_size=96,
            )
        return library.BertModel(config, add_pooling_layer=False)

    return _of_text(model, (3, 16) if small else (64, 256), {"*.output.dense.weight": 0.4})


def t5_encoder(small: bool) -> Workload:
    """The encoder of T5-base."""

    def model() -> Any:
        library = _transformers()
        width, depth, heads = (32, 2, 2) if small else (768, 12, 12)
        config = library.T5Config(d_model=width, d_ff=4 * width, num_layers=depth, num_heads=heads)
        return library.T5EncoderModel(config)

    # T5 leaves the scaling of its scores to the weights.
    gains = {"*.q.weight": 0.125, "*.o.weight": 0.5, "*.wo.weight": 0.5, "*_bias.weight": 10}
    return _of_text(model, (3, 16) if small else (8, 512), gains)
