"""Finding and repairing what half precision spoils."""

import json

import numpy as np
import pytest

import quenchrt

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def normal(*shape, std=1.0):
    return (std * RANDOM.standard_normal(shape)).astype(np.float32)


def raised(engine):
    return {node.pop("tensor"): node for node in engine.inspect()["node_precisions"]}


@pytest.fixture
def overflowing(write_model):
    """The second product outgrows half, and a norm brings it back."""
    return write_model(
        """(float[rows,64] x) => (float[rows,64] y) {
            [first] a = MatMul(x, w1)
            [act] b = Relu(a)
            [grow] c = MatMul(b, w2)
            [flip] d = Neg(c)
            [norm] e = LayerNormalization(d, gain)
            [last] y = MatMul(e, w3)
        }""",
        w1=normal(64, 64, std=20),
        w2=normal(64, 64, std=500),
        w3=normal(64, 64),
        gain=np.ones(64, np.float32),
    )


@pytest.fixture
def cancelling(write_model):
    """A large offset leaves half precision no digits for the signal."""
    return write_model(
        """(float[rows,64] x) => (float[rows,64] y) {
            [first] a = MatMul(x, w1)
            [act] b = Tanh(a)
            [mix] c = MatMul(b, w1)
            [offset] d = Add(c, large)
            [norm] e = LayerNormalization(d, gain)
            [last] y = MatMul(e, w1)
        }""",
        w1=normal(64, 64, std=1 / 8),
        large=np.full(64, 1000, np.float32),
        gain=np.ones(64, np.float32),
    )


@pytest.fixture
def samples():
    return [{"x": normal(rows, 64)} for rows in (24, 7)]


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_a_sound_engine_passes(dense, device, precision):
    report = quenchrt.check(quenchrt.build(dense.path, precision, device=device))
    assert report.ok
    assert list(report.errors) == ["y", "sums"]
    assert max(report.errors.values()) <= report.tolerance


def test_an_overflow_is_named_where_it_starts(overflowing, samples, device):
    report = quenchrt.check(quenchrt.build(overflowing, "fp16", device=device), samples)
    assert report.errors == {"y": np.inf}
    assert (report.fault.kind, report.fault.node) == ("overflow", "grow")
    assert report.fault.low < -65504 < 65504 < report.fault.high < 1e7
    assert "--tolerance" in report.fault.remedy


def test_a_drift_is_named_where_the_digits_go(cancelling, samples, device):
    fault = quenchrt.check(quenchrt.build(cancelling, "fp16", device=device), samples).fault
    assert (fault.kind, fault.node) == ("drift", "offset")
    assert 990 < fault.low < fault.high < 1010


def test_a_tolerance_repairs_an_overflow_and_the_plan_keeps_that(overflowing, samples, device):
    engine = quenchrt.build(overflowing, "fp16", device=device, tolerance=1e-2, samples=samples)
    assert set(raised(engine)) == {"c", "d", "e"}
    unseen = {"x": normal(40, 64)}
    loaded = quenchrt.load(engine.serialize(), device)
    assert raised(loaded) == raised(engine)
    assert quenchrt.check(loaded, [unseen]).errors["y"] < 1e-2
    products = [step for step in loaded.profile(unseen) if step["kind"] == "matmul"]
    assert [step["precision"] for step in products] == ["fp16"] * 3


def test_a_tolerance_repairs_a_drift_in_one_step(cancelling, samples, device, capfd):
    engine = quenchrt.build(cancelling, "fp16", device=device, tolerance=1e-2, samples=samples)
    assert {"d"} <= set(raised(engine)) <= {"c", "d"}
    assert quenchrt.check(engine, samples).errors["y"] <= 1e-2
    assert 'Add "offset" to tf32' in capfd.readouterr().err


def test_a_tolerance_that_is_met_raises_nothing(dense):
    samples = [{"x": dense.input(5)}]
    assert not raised(quenchrt.build(dense.path, "fp16", None, "cpu", 1e-2, samples))


def test_a_tolerance_that_cannot_be_met_fails(cancelling, samples):
    with pytest.raises(quenchrt.Error, match="1e-12 cannot be met"):
        quenchrt.build(cancelling, "fp16", device="cpu", tolerance=1e-12, samples=samples)


def test_a_files_own_halves_can_be_raised(write_model):
    path = write_model(
        """(float16[8,64] x) => (float16[8,64] y) {
            [grow] a = MatMul(x, w)
            [shrink] y = MatMul(a, small)
        }""",
        w=normal(64, 64, std=5000).astype(np.float16),
        small=normal(64, 64, std=1e-3).astype(np.float16),
    )
    samples = [{"x": normal(8, 64, std=10)}]
    assert quenchrt.check(quenchrt.build(path, device="cpu"), samples).fault.node == "grow"
    engine = quenchrt.build(path, device="cpu", tolerance=1e-2, samples=samples)
    assert quenchrt.check(engine, samples).ok


def test_a_fault_inside_a_loop_is_found_and_repaired(write_model):
    path = write_model(
        """(float[8,64] x, int64 trips) => (float[8,64] y) {
            [repeat] y = Loop(trips, , x) <body = step (int64 i, bool go, float[8,64] state)
                => (bool again, float[8,64] next) {
                again = Identity(go)
                [grow] large = MatMul(state, w)
                next = LayerNormalization(large, gain)
            }>
        }""",
        w=normal(64, 64, std=9000),
        gain=np.ones(64, np.float32),
    )
    samples = [{"x": normal(8, 64), "trips": np.array(2)}]
    fault = quenchrt.check(quenchrt.build(path, "fp16", device="cpu"), samples).fault
    assert (fault.kind, fault.node) == ("overflow", "repeat")
    assert "grow" in fault.explanation
    assert quenchrt.check(quenchrt.build(path, "fp16", None, "cpu", 1e-2, samples), samples).ok


def test_a_node_can_be_given_its_own_precision(overflowing, samples):
    by_hand = {"grow": "fp32", "d": "tf32"}
    engine = quenchrt.build(overflowing, "fp16", device="cpu", node_precisions=by_hand)
    assert quenchrt.check(engine, samples).ok
    products = [step for step in engine.profile(samples[0]) if step["kind"] == "matmul"]
    assert [step["precision"] for step in products] == ["fp16", "fp32", "fp16"]
    with pytest.raises(quenchrt.Error, match='"shrink", but no node'):
        quenchrt.build(overflowing, device="cpu", node_precisions={"shrink": "fp32"})


def test_the_command_names_the_node_and_its_remedy_works(overflowing, quench, tmp_path):
    flags = "--device", "cpu", "--precision", "fp16", "--shape", "x=16,64"
    text = quench("check", overflowing, *flags, status=1).stdout
    assert "MISMATCH y" in text
    assert 'MatMul "grow" overflows' in text
    plan = tmp_path / "model.plan"
    built = quench("build", overflowing, *flags, "--tolerance", "1e-2", "-o", plan)
    assert "100.0% of the products' operations are in fp16" in built.stderr
    report = json.loads(quench("check", plan, "--device", "cpu", "--json").stdout)
    assert (report["fault"], report["tolerance"]) == (None, 1e-2)
    assert "c: arithmetic fp16, result tf32" in quench("inspect", plan, "--device", "cpu").stdout
