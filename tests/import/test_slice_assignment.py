"""`x[..., a:b:step] = y`, which exporters spell as a scatter."""

import numpy as np
import pytest
from small_models import check_runs, normal, to_model

import quenchrt


def grid(*ranges):
    """The indices of ScatterND, as torch's older exporter stores them."""
    return np.stack(np.meshgrid(*ranges, indexing="ij"), -1)


def scatters(engine):
    return [step["kind"] for step in engine.inspect()["steps"]].count("scatter")


@pytest.mark.parametrize(
    ("indices", "kernels"),
    [
        (grid([1, 3, 5]), 0),
        (grid([4]), 0),
        (grid([-3, -2]), 0),
        (grid(range(6), [2], range(1, 8, 3)), 0),
        (grid([0, 3], range(2, 5)).swapaxes(0, 1), 0),
        (grid([5, 3, 1]), 1),
        (grid([0, 1, 3]), 1),
        (grid([-1, 0, 1]), 1),
        (np.array([[0, 0], [1, 1], [2, 2]]), 1),
        (np.array([[[0], [1]], [[2], [3]]]), 1),
    ],
)
def test_only_a_strided_slice_needs_no_scatter(indices, kernels, device):
    updates = normal(*indices.shape[:-1], *(6, 5, 8)[indices.shape[-1] :])
    shape = ",".join(map(str, updates.shape))
    graph = f"(float[6,5,8] x, float[{shape}] u) => (y) {{ r = Relu(x)  y = ScatterND(r, at, u) }}"
    model = to_model(graph, at=indices)
    engine = quenchrt.build(model, "fp32", device=device)
    check_runs(engine, model, [{"x": normal(6, 5, 8), "u": updates}], tolerance=0)
    assert scatters(engine) == kernels


def test_a_range_of_the_sizes_is_a_slice_too(device):
    graph = """(float[n,4] x) => (y) {
        shape = Shape(x)
        count = Gather(shape, zero)
        odd = Range(one, count, two)
        rows = Gather(x, odd)
        negated = Neg(rows)
        at = Unsqueeze(odd, last)
        r = Relu(x)
        y = ScatterND(r, at, negated)
    }"""
    model = to_model(graph, zero=0, one=1, two=2, last=[1])
    engine = quenchrt.build(model, "fp32", {"n": (1, 100, 200)}, device=device)
    check_runs(engine, model, [{"x": normal(n, 4)} for n in (1, 2, 7, 200)], tolerance=0)
    assert scatters(engine) == 0


def test_an_element_that_is_overwritten_leaves_no_trace(device):
    graph = "(float[4] x, float[2] u) => (y) { r = Neg(x)  y = ScatterElements(r, at, u) }"
    engine = quenchrt.build(to_model(graph, at=[0, 2]), "fp32", device=device)
    y = engine(np.float32([np.nan, 1, np.inf, 2]), np.float32([5, 6]))
    np.testing.assert_array_equal(y, [5, -1, 6, -2])
