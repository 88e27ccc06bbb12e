"""The small form of each benchmark model gives PyTorch's answers, however it was exported."""

from functools import cache

import pytest
import torch

import quenchrt
from bench.export import export
from bench.measure import error_limit, relative_error
from bench.models import MODERN, WORKLOADS
from bench.pytorch import references

# The TorchScript exporter's opsets: the oldest that can spell the model, and a recent one.
OPSETS = {
    "segmentation": (14, 20),
    "decoder-full": (11, 17),
    "decoder-step": (11, 17),
    "stereo-features": (11, 17),
    "stereo-post": (14, 17),
    "reid": (9, 20),
    "reid-extras": (9, 13),
    "estimator": (14, 18),
    "bert": (14, 20),
}
EXPORTS = [
    *((name, "torchscript", opset) for name, opsets in OPSETS.items() for opset in opsets),
    *((name, "dynamo", 18) for name in OPSETS),
    # From opset 23 on, attention is one operator.
    ("estimator", "dynamo", 23),
    *((name, "torchscript", 17) for name in WORKLOADS if name not in OPSETS | MODERN),
]
TARGETS = [("cpu", "fp32"), ("cpu", "fp16"), ("cuda", "fp32"), ("cuda", "tf32"), ("cuda", "fp16")]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def path_of(name, exporter, opset):
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        export(WORKLOADS[name](True), path, exporter, opset)
        return path

    return path_of


@cache
def sweep_with_references(name, device):
    workload = WORKLOADS[name](True)
    sweep = workload.sweep_sizes()
    return list(zip(sweep, references(workload, sweep, device), strict=True))


@pytest.mark.parametrize(("device", "precision"), TARGETS, indirect=["device"])
@pytest.mark.parametrize(("name", "exporter", "opset"), EXPORTS)
def test_one_engine_matches_pytorch_at_every_shape(
    exported, name, exporter, opset, device, precision
):
    assert_matches_pytorch(name, exported(name, exporter, opset), device, precision)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", MODERN)
def test_a_modern_model_matches_pytorch(exported, name, device):
    assert_matches_pytorch(name, exported(name, "torchscript", 17), device, "fp16")


def assert_matches_pytorch(name, path, device, precision):
    workload = WORKLOADS[name](True)
    engine = quenchrt.build(
        path,
        precision=precision,
        shapes=workload.profile(workload.ranges),
        device=device,
    )
    for sizes, reference in sweep_with_references(name, device):
        outputs = engine.run({key: feed.numpy() for key, feed in workload.feeds(sizes).items()})
        assert tuple(outputs) == workload.outputs
        error = relative_error(map(torch.from_numpy, outputs.values()), reference.outputs)
        assert error <= error_limit(workload, precision, reference.half_error), sizes


def test_output_height_and_width_are_deduced_where_the_file_leaves_them_open(exported):
    workload = WORKLOADS["segmentation"](True)
    engine = quenchrt.build(exported("segmentation", "torchscript", 14), device="cpu")
    batch, *rest = engine.outputs[0].shape
    assert isinstance(batch, str)
    assert rest == [3, *workload.inputs[0].axes[2:]]
