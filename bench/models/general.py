"""Well-known models from other libraries, to show that speed is not specific to ours.

The libraries are slow to import and optional, so each is imported only by the model that uses it.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.models.layers import Chain, Layer
from bench.workload import Input, Range, Workload, picture


def _vision(name: str) -> Any:
    return import_module(f"torchvision.models.{name}")


def _batches(small: bool, largest: int) -> dict[str, Range]:
    return {"batch": Range(1, 1, 3 if small else largest)}


def _classifier(
    architecture: Callable[[], nn.Module], small: bool, gains: Mapping[str, float]
) -> Workload:
    side = 64 if small else 224
    images = Input("images", ("batch", 3, side, side), picture)
    return Workload(architecture, (images,), ("logits",), _batches(small, 32), gains=gains)


_RESNET_GAINS = {"*.bn3.weight": 0.25, "*.downsample.0.weight": 0.8}


def resnet50(small: bool) -> Workload:
    def architecture() -> Any:
        resnet = _vision("resnet")
        if small:
            return resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], 10, width_per_group=8)
        return resnet.resnet50()

    return _classifier(architecture, small, _RESNET_GAINS)


VIT_GAINS = {"*.attn.proj.weight": 0.5, "*.fc2.weight": 0.5}


def timm_vit(name: str, small: bool) -> Any:
    """torchvision's ViT hides its attention from `torch.compile`, which would flatter Quench."""
    sizes = {"img_size": 64, "embed_dim": 64, "depth": 2, "num_heads": 4} if small else {}
    return import_module("timm").create_model(name, **sizes)


def vit(small: bool) -> Workload:
    return _classifier(lambda: timm_vit("vit_base_patch16_224", small), small, VIT_GAINS)


def swin(small: bool) -> Workload:
    def architecture() -> Any:
        models = _vision("swin_transformer")
        if small:
            return models.SwinTransformer([4, 4], 24, [2, 1], [2, 4], [7, 7])
        return models.swin_t()

    return _classifier(architecture, small, {"*.proj.weight": 0.5, "*_bias_table": 50})


def convnext(small: bool) -> Workload:
    def architecture() -> Any:
        models = _vision("convnext")
        if small:
            return models.ConvNeXt(
                [models.CNBlockConfig(16, 32, 1), models.CNBlockConfig(32, None, 2)]
            )
        return models.convnext_tiny()

    return _classifier(architecture, small, {"*.layer_scale": 4e5})


def mobilenet(small: bool) -> Workload:
    def architecture() -> Any:
        models = _vision("mobilenetv3")
        return models.mobilenet_v3_small(width_mult=0.5) if small else models.mobilenet_v3_large()

    return _classifier(architecture, small, {"*.block.[23].1.weight": 0.7})


class DeepLab(Layer):
    """DeepLabV3 on ResNet-50: dilated convolutions, and a bilinear Resize of the scores."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        resnet, segmentation = _vision("resnet"), _vision("segmentation.deeplabv3")
        backbone = resnet.ResNet(
            resnet.Bottleneck,
            [1, 1, 2, 1] if small else [3, 4, 6, 3],
            width_per_group=8 if small else 64,
            replace_stride_with_dilation=[False, True, True],
        )
        head = segmentation.DeepLabHead(2048, 21)
        if small:
            head = Chain(nn.Conv2d(2048, 16, 1), segmentation.ASPP(16, (2, 6, 12), 21))
        self.backbone = Chain(*list(backbone.children())[:-2])
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        scores = self.head(self.backbone(images))
        return F.interpolate(scores, images.shape[2:], mode="bilinear")


def deeplab(small: bool) -> Workload:
    side = 64 if small else 384
    images = Input("images", ("batch", 3, side, side), picture)
    return Workload(
        lambda: DeepLab(small), (images,), ("scores",), _batches(small, 8), gains=_RESNET_GAINS
    )


class Tagger(Layer):
    """Two bidirectional LSTM layers, and scores for each step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)
        self.scores = nn.Linear(2 * width, 32)

    def forward(self, features: Tensor) -> Tensor:
        scores: Tensor = self.scores(self.lstm(features)[0])
        return scores


def lstm(small: bool) -> Workload:
    width = 16 if small else 256
    features = Input("features", ("batch", 20 if small else 200, width))
    return Workload(lambda: Tagger(width), (features,), ("scores",), _batches(small, 32))


class WhisperEncoder(Layer):
    """The encoder of Whisper base."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        whisper = import_module("transformers.models.whisper.modeling_whisper")
        width = 64 if small else 512
        config = whisper.WhisperConfig(
            d_model=width,
            encoder_layers=2 if small else 6,
            encoder_attention_heads=8,
            encoder_ffn_dim=4 * width,
            max_source_positions=50 if small else 1500,
            attn_implementation="sdpa",
        )
        self.encoder = whisper.WhisperEncoder(config)

    def forward(self, mels: Tensor) -> Tensor:
        hidden: Tensor = self.encoder(mels).last_hidden_state
        return hidden


def whisper(small: bool) -> Workload:
    mels = Input("mels", ("batch", 80, 100 if small else 3000))
    return Workload(lambda: WhisperEncoder(small), (mels,), ("hidden",), _batches(small, 8))


class Raft(Layer):
    """Optical flow after the last update."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        models = _vision("optical_flow")
        self.raft = models.raft_small() if small else models.raft_large()
        self.updates = 2 if small else 12

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        # Its coordinates are always float32, so in half precision it needs autocast.
        half = first.dtype == torch.float16
        with torch.autocast(first.device.type, torch.float16) if half else nullcontext():
            flow: Tensor = self.raft(first, second, self.updates)[-1]
        return flow


def raft(small: bool) -> Workload:
    axes = ("batch", 3, *((128, 128) if small else (368, 496)))
    return Workload(
        lambda: Raft(small),
        (Input("first", axes, picture), Input("second", axes, picture)),
        ("flow",),
        _batches(small, 4),
        gains={
            "*.convnormrelu2.1.weight": 0.3,
            "*feature_encoder.conv.weight": 0.2,
            "*context_encoder.conv.weight": 0.3,
            "*.flow_head.conv2.weight": 0.2,
        },
        makes_constants_on_cpu=True,
    )
