"""The benchmark models. Each has a full-size form, and a small one with the same kinds of layer."""

from collections.abc import Callable
from functools import partial

from bench.models import (
    bert,
    decoder,
    diffusion,
    estimator,
    general,
    llm,
    modern,
    reid,
    segmentation,
    stereo_features,
    stereo_post,
    upscaler,
    yolo,
)
from bench.workload import Workload

MODERN: dict[str, Callable[[bool], Workload]] = {
    "yolo11s-1": partial(yolo.workload, batch=1),
    "yolo11s-32": partial(yolo.workload, batch=32),
    "depth-anything-1": modern.depth_anything,
    "segformer-4": modern.segformer,
    "vit-large-32": partial(modern.vit, name="vit_large_patch14_clip_224", batch=32),
    "vit-base-8": partial(modern.vit, name="vit_base_patch16_224", batch=8),
    "bert-padded-64": modern.padded_bert,
    "t5-encoder-8": modern.t5_encoder,
    "diffusion-unet": diffusion.unet_workload,
    "diffusion-transformer": diffusion.transformer_workload,
    "llm-prefill": partial(llm.workload, batch=1, length=2048, cached=0),
    "llm-step-1": partial(llm.workload, batch=1, length=1, cached=2047),
    "llm-step-16": partial(llm.workload, batch=16, length=1, cached=1023),
    "upscaler": upscaler.workload,
}
"""The modern set. Its shapes are fixed, so each workload is one case."""

WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    "segmentation": segmentation.workload,
    "decoder-full": decoder.full_workload,
    "decoder-step": decoder.step_workload,
    "stereo-features": stereo_features.workload,
    "stereo-post": stereo_post.workload,
    "reid": reid.workload,
    "reid-extras": partial(reid.workload, extras=True),
    "estimator": estimator.workload,
    "bert": bert.workload,
    "minilm": partial(bert.workload, width=384, depth=6),
    "resnet50": general.resnet50,
    "vit": general.vit,
    "swin": general.swin,
    "convnext": general.convnext,
    "mobilenet": general.mobilenet,
    "whisper": general.whisper,
    "raft": general.raft,
    "deeplab": general.deeplab,
    "lstm": general.lstm,
    **MODERN,
}
"""By name, a function from whether the small form is wanted to the workload."""
