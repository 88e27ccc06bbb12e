"""Models that are published as PyTorch weights, and are exported here."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchvision
import transformers
from numpy.typing import NDArray

from bench.published.case import Case, Feeds, Source

_TOKENS = {0: "batch", 1: "tokens"}
_IMAGES = {0: "batch", 2: "height", 3: "width"}


class _Wrapped(torch.nn.Module):
    """A model whose inputs and outputs are flat lists of tensors."""

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def _model(source: Source, kind: Any, name: str, **config: Any) -> Any:
    """`config` gives the published model's sizes, for when there is nothing to download."""
    if source.pretrained:
        return kind.from_pretrained(name)
    torch.manual_seed(0)
    return kind(kind.config_class(**config))


def _normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _tokens(*shape: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(3, 20000, shape)


def _mask(batch: int, length: int) -> NDArray[np.int64]:
    """Each row is padded by one token more than the last."""
    return (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)


def whisper(source: Source) -> Case:
    runs: list[Feeds] = [
        {"features": _normal(batch, 80, 3000), "tokens": _tokens(batch, length)}
        for batch, length in ((2, 5), (1, 19))
    ]
    if not source.is_exported:
        model = _model(source, transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")

        def call(model: Any, features: Any, tokens: Any) -> Any:
            # Without a mask the model looks for packed sequences, which cannot be exported.
            mask = torch.ones_like(tokens)
            return model(features, None, tokens, mask, use_cache=False).logits

        inputs = {"features": {0: "batch"}, "tokens": _TOKENS}
        source.export(_Wrapped(model, call), runs[0], inputs, {"logits": _TOKENS})
    return Case(source.path, runs)


def distilgpt2(source: Source) -> Case:
    """With a cache of keys and values, which the first call of a generation leaves empty."""
    layers = 6
    cached = [f"{kind}{layer}" for layer in range(layers) for kind in ("keys", "values")]
    runs = [
        {"tokens": _tokens(batch, new), "mask": _mask(batch, past + new)}
        | {name: _normal(batch, 12, past, 64) for name in cached}
        for batch, past, new in ((2, 5, 3), (1, 0, 9), (1, 9, 1))
    ]
    if not source.is_exported:
        model = _model(
            source, transformers.GPT2LMHeadModel, "distilbert/distilgpt2", n_layer=layers
        )

        def call(model: Any, tokens: Any, mask: Any, *past: Any) -> Any:
            cache = transformers.DynamicCache()
            for layer in range(layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = model(tokens, attention_mask=mask, past_key_values=cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

        inputs = {"tokens": _TOKENS, "mask": {0: "batch", 1: "total"}}
        inputs |= {name: {0: "batch", 2: "past"} for name in cached}
        outputs = {"logits": _TOKENS} | {f"new_{name}": {0: "batch", 2: "total"} for name in cached}
        source.export(_Wrapped(model, call), runs[0], inputs, outputs)
    return Case(source.path, runs)


def t5(source: Source) -> Case:
    runs = [
        {
            "text": _tokens(batch, read),
            "mask": _mask(batch, read),
            "tokens": _tokens(batch, written),
        }
        for batch, read, written in ((2, 11, 5), (1, 150, 1), (3, 7, 40))
    ]
    if not source.is_exported:
        model = _model(source, transformers.T5ForConditionalGeneration, "google-t5/t5-small")

        def call(model: Any, text: Any, mask: Any, tokens: Any) -> Any:
            return model(text, mask, decoder_input_ids=tokens, use_cache=False).logits

        inputs = {
            "text": {0: "batch", 1: "read"},
            "mask": {0: "batch", 1: "read"},
            "tokens": _TOKENS,
        }
        source.export(_Wrapped(model, call), runs[0], inputs, {"logits": _TOKENS})
    return Case(source.path, runs)


def dinov2(source: Source) -> Case:
    runs = [{"images": _normal(2, 3, 224, 196)}, {"images": _normal(1, 3, 140, 336)}]
    if not source.is_exported:
        sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
        model = _model(source, transformers.Dinov2Model, "facebook/dinov2-small", **sizes)
        wrapped = _Wrapped(model, lambda model, images: model(images).last_hidden_state)
        source.export(wrapped, runs[0], {"images": _IMAGES}, {"features": _TOKENS})
    return Case(source.path, runs)


def detr(source: Source) -> Case:
    runs = [{"images": _normal(2, 3, 256, 320)}, {"images": _normal(1, 3, 427, 300)}]
    if not source.is_exported:
        backbone = transformers.ResNetConfig(out_features=["stage4"])
        kind = transformers.DetrForObjectDetection
        model = _model(source, kind, "facebook/detr-resnet-50", backbone_config=backbone)

        def call(model: Any, images: Any) -> Any:
            found = model(images)
            return found.logits, found.pred_boxes

        outputs = {"logits": {0: "batch"}, "boxes": {0: "batch"}}
        source.export(_Wrapped(model, call), runs[0], {"images": _IMAGES}, outputs)
    return Case(source.path, runs)


def mask_rcnn(source: Source) -> Case:
    """Always with random weights: torchvision's are not on Hugging Face."""
    blobs = torch.from_numpy(_normal(1, 3, 20, 20)).sigmoid()
    runs = [
        {"image": torch.nn.functional.interpolate(blobs, size, mode="bilinear")[0].numpy()}
        for size in ((240, 320), (300, 210))
    ]
    if not source.is_exported:
        torch.manual_seed(0)
        model = torchvision.models.detection.maskrcnn_resnet50_fpn(
            weights_backbone=None,
            min_size=256,
            max_size=384,
            rpn_post_nms_top_n_test=200,
            box_score_thresh=0.02,
            box_detections_per_img=20,
        )
        # As initialised, the backbone's values grow until all scores are equal, and its rounding
        # errors grow faster still. Training would have tamed both.
        with torch.no_grad():
            for name, module in model.backbone.named_modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 1
                    module.weight.fill_(0.1 if name.endswith("bn3") else 1)
            model.backbone.train()(torch.from_numpy(_normal(1, 3, 256, 256)))

        def call(model: Any, image: Any) -> Any:
            return tuple(model([image])[0].values())

        outputs = {name: {0: "found"} for name in ("boxes", "labels", "scores")}
        outputs["masks"] = {0: "found", 2: "height", 3: "width"}
        source.export(_Wrapped(model, call), runs[0], {"image": {1: "height", 2: "width"}}, outputs)
    return Case(source.path, runs, 1e-3)
