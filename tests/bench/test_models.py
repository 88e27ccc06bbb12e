"""The full-size benchmark models are as large as the deployed models they stand for."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.cases import select
from bench.models import MODERN, WORKLOADS

DEPLOYED_GFLOP = {
    "segmentation-1": 159,
    "decoder-full": 245,
    "decoder-step": 0.45,
    "stereo-features": 62,
    "stereo-post": 563,
    "reid-1": 8.1,
    "estimator-193": 60,
    "estimator-1000": 494,
    "yolo11s-1": 21.6,
    "diffusion-unet": 1607,
}


@pytest.mark.parametrize(("name", "gflop"), DEPLOYED_GFLOP.items())
def test_operation_count(name, gflop):
    (case,) = select([name])
    workload = WORKLOADS[case.workload](False)
    feeds = [feed.to("meta") for feed in workload.feeds(case.sizes_in(workload)).values()]
    with torch.device("meta"):
        module = workload.architecture().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module(*feeds)
    assert counter.get_total_flops() / 1e9 == pytest.approx(gflop, rel=0.1)


def test_weights_do_not_depend_on_the_callers_random_state():
    workload = WORKLOADS["stereo-features"](True)
    first = workload.module().state_dict()
    torch.rand(3)
    torch.testing.assert_close(workload.module().state_dict(), first, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*MODERN, "vit"])
def test_the_peer_traces_one_graph(name):
    workload = WORKLOADS[name](True)
    feeds = workload.converted(workload.feeds(workload.opt_sizes()), torch.float16)
    module = workload.module().half()
    torch.compiler.reset()
    with torch.no_grad():
        # As in the benchmark, an eager call comes first. transformers installs hooks in it.
        expected = module(*feeds.values())
        compiled = torch.compile(module, backend="eager", fullgraph=True, dynamic=False)
        torch.testing.assert_close(compiled(*feeds.values()), expected)
