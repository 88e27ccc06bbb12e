"""The full-size benchmark models are as large as the deployed models they stand for."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.cases import select
from bench.models import WORKLOADS

DEPLOYED_GFLOP = {
    "segmentation-1": 159,
    "decoder-full": 245,
    "decoder-step": 0.45,
    "stereo-features": 62,
    "stereo-post": 563,
    "reid-1": 8.1,
    "estimator-193": 60,
    "estimator-1000": 494,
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
