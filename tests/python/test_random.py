"""Random operators draw afresh on every run, and a seed makes the sequence of runs repeatable."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import quenchrt

X = {"x": np.full((4, 64), 0.5, np.float32)}
NOISE = "(float[n,64] x) => (y) { y = RandomUniformLike(x) }"
# Each gives y, and has a place for attributes.
OPERATORS = [
    "RandomUniformLike<dtype=1 {}>(x)",
    "RandomNormalLike<dtype=1 {}>(x)",
    "RandomUniform<shape=[64] {}>()",
    "RandomNormal<shape=[64] {}>()",
    "Bernoulli<dtype=1 {}>(x)",
    "Multinomial<sample_size=8 {}>(x)",
]


def draws(engine, count=3, feeds=X):
    return [engine.run(feeds)["y"].tobytes() for _ in range(count)]


@pytest.mark.parametrize("node", OPERATORS)
@pytest.mark.parametrize("attribute", ["", ", seed=3.0"])
def test_runs_differ_and_only_a_seed_repeats_them(write_model, device, node, attribute):
    path = write_model(f"(float[4,64] x) => (y) {{ y = {node.format(attribute)} }}")
    plan = quenchrt.build(path, device=device, effort=0).serialize()
    first, second, third, fourth, fifth = (
        draws(quenchrt.load(plan, device, seed=seed)) for seed in (None, None, 7, 7, 8)
    )
    assert len(set(first)) == len(set(third)) == 3
    assert third == fourth
    assert (
        first == second == third == fifth
        if attribute
        else len({*first, *second, *third, *fifth}) == 12
    )


def test_the_sequence_is_the_engines_whatever_serves_a_call(write_model, device):
    # The If leaves the tuned variant with fewer nodes than the generic one.
    path = write_model(
        """(float[n,64] x) => (y) { size = Size(x)  small = Less(size, limit)
            z = If(small) <then_branch = t () => (a) { a = Abs(x) },
                           else_branch = e () => (b) { b = Neg(x) }>
            y = RandomUniformLike(z) }""",
        limit=np.array(100),
    )
    tuned, generic = (
        quenchrt.build(path, shapes={"x": (rows, 64)}, device=device, effort=0, seed=1)
        for rows in (4, 1)
    )
    expected = draws(tuned, 64)
    with ThreadPoolExecutor(4) as pool:
        got = [each for some in pool.map(draws, [generic] * 4, [16] * 4) for each in some]
    assert len(set(got)) == 64
    assert set(got) == set(expected)


def test_a_loop_draws_anew_in_each_trip_of_each_run(write_model, device):
    path = write_model(
        """(float[4,64] x, int64 n) => (y) { y = Loop(n, "") <body = b (int64 t, bool c) => (d, r) {
            d = Identity(c)  r = RandomUniformLike(x) }> }"""
    )
    engine = quenchrt.build(path, device=device, effort=0)
    trips = [trip for _ in range(3) for trip in engine.run(X | {"n": np.array(5)})["y"]]
    assert len({trip.tobytes() for trip in trips}) == 15


def test_replays_of_a_captured_run_differ_and_repeat_with_the_seed(write_model, gpu):
    def replays():
        engine = quenchrt.build(write_model(NOISE), device=gpu, effort=0, seed=5)
        feeds = {"x": torch.tensor(X["x"], device=gpu)}
        results = [engine.run(feeds)["y"].cpu()]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = engine.run(feeds)["y"]
        for _ in range(4):
            graph.replay()
            results += [y.cpu(), engine.run(feeds)["y"].cpu()]
        return [each.numpy().tobytes() for each in results]

    first = replays()
    assert len(set(first)) == 9
    assert replays() == first


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_repeat_its_parent(write_model):
    engine = quenchrt.build(write_model(NOISE), device="cpu")
    draws(engine)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, draws(engine, 1)[0])
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        theirs = pipe.read()
    os.waitpid(child, 0)
    assert len(theirs) == X["x"].nbytes
    assert theirs != draws(engine, 1)[0]


def test_checking_compares_the_same_draws_and_uses_none_up(write_model, device):
    path = write_model(
        "(float[4,64] x) => (y) { r = RandomNormalLike(x)  s = Add(x, r)  y = MatMul(s, w) }",
        w=np.random.default_rng(0).standard_normal((64, 64), np.float32),
    )
    engine = quenchrt.build(path, "fp16", device=device, tolerance=1e-2, samples=[X], seed=2)
    assert quenchrt.check(engine).ok
    assert draws(engine) == draws(quenchrt.load(engine.serialize(), device, seed=2))


@pytest.mark.parametrize(("onnx_type", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_dropout_obeys_its_inputs(write_model, device, onnx_type, dtype):
    path = write_model(
        f"""({onnx_type}[n] x, float ratio, bool trains) => (y, mask) {{
            y, mask = Dropout(x, ratio, trains) }}"""
    )
    engine = quenchrt.build(path, device=device, effort=0, seed=0)
    x = np.linspace(1, 2, 20_000, dtype=dtype)
    masks = []
    for ratio, trains in (0.25, True), (0.25, True), (0.75, True), (0, True), (0.5, False):
        y, mask = engine.run(
            {"x": x, "ratio": np.float32(ratio), "trains": np.bool_(trains)}
        ).values()
        share = 1 - ratio * trains
        assert mask.mean() == pytest.approx(share, abs=0.02 * (share < 1))
        np.testing.assert_allclose(y, mask * x / share, 2 * np.finfo(dtype).eps)
        masks.append(mask)
    assert (masks[0] == masks[1]).mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.02)


def test_dropout_has_a_seed_and_drops_half_by_default(write_model, device):
    path = write_model(
        '(float[4,64] x) => (y) { y = Dropout<seed=3>(x, "", on) }', on=np.array(True)
    )
    first, second = (quenchrt.build(path, device=device, effort=0) for _ in range(2))
    assert draws(first) == draws(second)
    assert set(first.run(X)["y"].flat) == {0, 1}
