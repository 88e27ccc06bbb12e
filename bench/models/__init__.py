"""The benchmark models. Each has a full-size form, and a small one with the same kinds of layer."""

from collections.abc import Callable
from functools import partial

from bench.models import (
    bert,
    decoder,
    estimator,
    general,
    reid,
    segmentation,
    stereo_features,
    stereo_post,
)
from bench.workload import Workload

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
}
"""By name, a function from whether the small form is wanted to the workload."""
