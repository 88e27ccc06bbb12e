import pytest

from bench.export import export
from bench.models import WORKLOADS
from bench.overflow import FIVE, try_workload


@pytest.mark.parametrize("name", FIVE)
def test_a_planted_overflow_is_named_and_repaired(name, device, tmp_path):
    export(WORKLOADS[name](True), tmp_path / "model.onnx", opset=17)
    outcome = try_workload(name, tmp_path / "model.onnx", small=True, seed=1, device=device)
    assert outcome.ok, outcome
