"""A refitted engine computes what ONNX Runtime does with the new weights."""

import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import quenchrt

# Folded batch norm, padded channels, merged siblings, a deferred norm and an embedding.
GRAPH = """(float[n,16,12,12] x, int64[n] token) => (float[n,20] y) {
    a = Conv<pads = [1,1,1,1]>(x, filters)
    b = BatchNormalization(a, gamma, beta, mean, variance)
    c = Relu(b)
    d = Reshape(c, flat)
    e = MatMul(d, wide)
    looked_up = Gather(table, token)
    f = Add(e, looked_up)
    g = LayerNormalization(f, gain, shift)
    q = MatMul(g, wq)
    k = MatMul(g, wk)
    h = Mul(q, k)
    i = Gemm<transB = 1>(h, head, bias)
    y = Mul(i, temperature)
}"""
SHAPES = {"x": ((1, 16, 12, 12), (3, 16, 12, 12), (4, 16, 12, 12)), "token": ((1,), (3,), (4,))}
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 6e-2}


def make_weights(seed):
    random = np.random.default_rng(seed)

    def normal(*shape, scale):
        return random.standard_normal(shape, np.float32) * np.float32(scale)

    return {
        "filters": normal(18, 16, 3, 3, scale=0.1),
        "gamma": 1 + normal(18, scale=0.2),
        "beta": normal(18, scale=0.2),
        "mean": normal(18, scale=0.2),
        "variance": 1 + normal(18, scale=0.1),
        "flat": np.array([-1, 18 * 144]),
        "wide": normal(18 * 144, 64, scale=0.02),
        "table": normal(1024, 64, scale=1),
        "gain": 1 + normal(64, scale=0.2),
        "shift": normal(64, scale=0.2),
        "wq": normal(64, 24, scale=0.2),
        "wk": normal(64, 24, scale=0.2),
        "head": normal(20, 24, scale=0.2),
        "bias": normal(20, scale=0.2),
        "temperature": np.array(0.5, np.float32),
    }


def to_model(weights, graph=GRAPH):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, n) for n, w in weights.items())
    return model


def make_feeds(batch=3):
    x = np.random.default_rng(9).standard_normal((batch, 16, 12, 12), np.float32)
    return {"x": x, "token": np.arange(batch) * 7}


def build(weights, device, precision="fp32", **options):
    return quenchrt.build(to_model(weights), precision, SHAPES, device, effort=0, **options)


def assert_computes(engine, weights, feeds=None, graph=GRAPH):
    feeds = feeds or make_feeds()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(to_model(weights, graph).SerializeToString(), options)
    expected = session.run(None, feeds)[0].astype(np.float64)
    error = np.linalg.norm(engine.run(feeds)["y"] - expected) / np.linalg.norm(expected)
    assert error < TOLERANCES[engine.precision]


def test_weights_are_listed_as_the_model_has_them():
    weights = make_weights(0)
    listed = build(weights, "cpu", "fp16").weights
    assert [(name, w.dtype, w.shape) for name, w in listed.items()] == [
        (name, w.dtype, w.shape) for name, w in weights.items()
    ]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_ordinary_values_go_in_place_and_into_the_plan(device, precision):
    engine, weights = build(make_weights(0), device, precision), make_weights(1)
    engine.run(make_feeds())
    borrowed = {name: w.copy() for name, w in weights.items()}
    assert engine.refit(borrowed) == quenchrt.RefitReport(False, "")
    for array in borrowed.values():
        array[...] = 0
    assert_computes(engine, weights)
    assert_computes(quenchrt.load(engine.serialize(), device), weights)


def test_each_weight_can_change_alone(device):
    weights, others = make_weights(0), make_weights(1)
    engine = build(weights, device, "fp16")
    for name in weights:
        weights[name] = others[name]
        assert not engine.refit({name: weights[name]}).rebuilt, name
        assert_computes(engine, weights)


def test_shapes_outside_the_profile_get_the_new_weights_too(device):
    engine = build(make_weights(0), device)
    for seed in 1, 2:  # Before that variant is built, and after.
        assert not engine.refit(make_weights(seed)).rebuilt
        assert_computes(engine, make_weights(seed), make_feeds(6))
        assert_computes(engine, make_weights(seed))


def scaled(**factors):
    """Adding 0 leaves no negative zeros."""
    return lambda w: w | {name: w[name] * np.float32(by) + 0 for name, by in factors.items()}


def with_small_filters(weights):
    """Only they reach the output."""
    first = (np.arange(18) < 2).astype(np.float32)
    small = scaled(beta=0, mean=0, table=0, wide=1e4)(weights)
    return small | {
        "gamma": weights["gamma"] * np.where(first, 1e-6, 1).astype(np.float32),
        "wide": small["wide"] * 100 * np.repeat(first, 144)[:, None],
    }


UNUSUAL = {
    "zeros": scaled(bias=0, shift=0, wide=0),
    "ones": lambda w: w | {"gain": np.ones(64, np.float32), "gamma": np.ones(18, np.float32)},
    "duplicates": lambda w: w | {"wk": w["wq"], "beta": w["mean"]},
    "another scalar": scaled(temperature=2),
    "beyond half": scaled(head=1e7),
    "below half": scaled(wq=1e-8, head=1e8),
    "beyond half once folded": scaled(filters=1e3, gamma=1e4, wide=1e-3),
    "a large mean": lambda w: w | {"mean": w["mean"] - 100, "beta": w["beta"] - 100 * w["gamma"]},
    "small filters": with_small_filters,
    "whole numbers": lambda w: w | {"filters": np.round(w["filters"] * 10)},
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_nothing_that_was_true_of_the_old_values_is_relied_on(device, case):
    for old, new in [
        (UNUSUAL[case](make_weights(0)), make_weights(1)),
        (make_weights(0), UNUSUAL[case](make_weights(1))),
        (UNUSUAL[case](make_weights(0)), UNUSUAL[case](make_weights(1))),
    ]:
        engine = build(old, device, "fp16")
        engine.run(make_feeds())
        engine.refit(new)
        assert_computes(engine, new)


def test_small_filters_are_rescaled_in_place(device):
    graph = "(float[4,64] x) => (float[4,32] y) { p = MatMul(x, w) y = Mul(p, undo) }"

    def weights(seed, small):
        w = np.random.default_rng(seed).standard_normal((64, 32), np.float32)
        factors = np.where(np.arange(32) % 8 == small, 2e-8, 1).astype(np.float32)
        return {"w": w * factors, "undo": np.tile(1 / factors, (4, 1)) * w[:4]}

    engine = quenchrt.build(to_model(weights(0, 1), graph), "fp16", device=device, effort=0)
    x = np.random.default_rng(2).standard_normal((4, 64), np.float32)
    loaded = quenchrt.load(engine.serialize(), device, ignore_code=False)
    assert loaded(x).tobytes() == engine(x).tobytes()
    assert not engine.refit(weights(1, 5)).rebuilt
    assert_computes(engine, weights(1, 5), {"x": x}, graph)


def test_a_rebuild_is_reported_and_the_next_refit_needs_none(device, capfd):
    engine = build(scaled(bias=0)(make_weights(0)), device)
    report = engine.refit(make_weights(1))
    assert report.rebuilt
    assert '"bias"' in report.reason
    assert report.reason in capfd.readouterr().err
    assert not engine.refit(make_weights(2)).rebuilt
    assert_computes(engine, make_weights(2))
    assert_computes(quenchrt.load(engine.serialize(), device), make_weights(2))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"absent": np.zeros(1, np.float32)}, 'no weight "absent"'),
        ({"wq": np.zeros((24, 64), np.float32)}, r'"wq".*\[24,64\].*\[64,24\]'),
        ({"wq": np.zeros((64, 24))}, '"wq".*float64.*float32'),
        ({"wq": None}, '"wq" is not an array'),
        ({"flat": np.array([-1, 7])}, "Reshape|MatMul"),
    ],
)
def test_bad_weights_change_nothing(device, bad, message):
    engine = build(make_weights(0), device)
    before, plan = engine.run(make_feeds())["y"], engine.serialize()
    with pytest.raises(quenchrt.Error, match=message):
        engine.refit(make_weights(1) | bad)
    assert engine.run(make_feeds())["y"].tobytes() == before.tobytes()
    assert engine.serialize() == plan


def test_weights_may_not_change_the_shapes_of_outputs():
    model = to_model(
        {"times": np.array([2])}, "(float[n] x) => (float[m] y) { y = Tile(x, times) }"
    )
    engine = quenchrt.build(model, device="cpu")
    with pytest.raises(quenchrt.Error, match="change the shapes"):
        engine.refit({"times": np.array([3])})
    assert engine(np.ones(2, np.float32)).shape == (4,)


def test_another_file_of_the_same_graph(device, tmp_path, quench):
    engine, path = build(make_weights(0), device), tmp_path / "other.onnx"
    engine.save(tmp_path / "old.plan")
    onnx.save(to_model(make_weights(1)), path)
    arguments = "--weights", path, "--device", device
    quench("build", tmp_path / "old.plan", *arguments, "-o", tmp_path / "new.plan")
    assert_computes(quenchrt.load(tmp_path / "new.plan", device), make_weights(1))
    assert (
        "overwrite"
        in quench("build", tmp_path / "old.plan", *arguments, "-o", path, status=2).stderr
    )

    assert not engine.refit(path).rebuilt
    with pytest.raises(quenchrt.Error, match="overwrite"):
        engine.save(path)
    path.write_bytes(b"")
    with pytest.raises(quenchrt.Error, match='Tanh "c" differs from the engine\'s Relu'):
        engine.refit(to_model(make_weights(2), GRAPH.replace("Relu", "Tanh")))
    assert_computes(engine, make_weights(1))


def test_a_file_brings_its_constant_nodes():
    def model(values):
        node = f"c = Constant<value = float[2] {{{values}}}>()"
        return to_model({}, f"(float[2] x) => (float[2] y) {{ {node} y = Add(x, c) }}")

    engine = quenchrt.build(model("1, 2"), device="cpu")
    assert engine.refit(model("3, 5")).rebuilt
    assert engine(np.ones(2, np.float32)).tolist() == [4, 6]


def test_weights_in_loops_and_behind_optional_inputs(device):
    graph = """(float[2,8] x, int64 trips, float[8] offset) => (float[2,8] y) {
        z = Loop(trips, , x) <body = g (int64 i, bool go, float[2,8] s) => (bool on, float[2,8] t) {
            on = Identity(go)
            p = MatMul(s, w)
            t = Tanh(p)
        }>
        y = Add(z, offset)
    }"""

    def weights(seed):
        w = np.random.default_rng(seed).standard_normal((8, 8), np.float32)
        return {"w": w, "offset": w[0]}

    engine = quenchrt.build(to_model(weights(0), graph), "fp32", device=device, effort=0)
    plain = {"x": np.ones((2, 8), np.float32), "trips": np.array(3)}
    wider = plain | {"offset": np.arange(8, dtype=np.float32)}
    engine.run(wider)
    assert not engine.refit(weights(1)).rebuilt
    for feeds in plain, wider:
        assert_computes(engine, weights(1), feeds, graph)


def test_quantized_weights(device):
    graph = """(float[4,128] x) => (float[4,64] y) {
        w = DequantizeLinear<axis = 1>(codes, scales)
        y = MatMul(x, w)
    }"""

    def weights(seed):
        random = np.random.default_rng(seed)
        codes = random.integers(-127, 128, (128, 64), np.int8)
        return {"codes": codes, "scales": random.uniform(0.01, 0.02, 64).astype(np.float32)}

    engine = quenchrt.build(to_model(weights(0), graph), "fp16", device=device, effort=0)
    engine.refit(weights(1))
    x = np.random.default_rng(2).standard_normal((4, 128), np.float32)
    assert_computes(engine, weights(1), {"x": x}, graph)


@pytest.mark.parametrize("temperature", [1, 2], ids=["in place", "rebuilt"])
def test_a_run_sees_all_old_or_all_new_weights(device, temperature):
    both = [make_weights(0), scaled(temperature=temperature)(make_weights(1))]
    engine, feeds, seen, stop = build(both[0], device), make_feeds(), [], threading.Event()
    allowed = [build(weights, device).run(feeds)["y"] for weights in both]

    def keep_running():
        while not stop.is_set():
            seen.append(engine.run(feeds)["y"])

    threads = [threading.Thread(target=keep_running) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(1, 9):
            engine.refit(both[turn % 2])
            np.testing.assert_allclose(engine.run(feeds)["y"], allowed[turn % 2], 1e-3, 1e-3)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert seen
    assert all(any(np.allclose(y, each, 1e-3, 1e-3) for each in allowed) for y in seen)


def test_torch_weights_on_the_engines_device(device):
    torch = pytest.importorskip("torch")
    engine, weights = build(make_weights(0), device, "fp16"), make_weights(1)
    tensors = {name: torch.tensor(w, device=device) for name, w in weights.items()}
    tensors["wq"] = torch.nn.Parameter(tensors["wq"].T.contiguous()).T
    assert not engine.refit(tensors | {"bias": weights["bias"]}).rebuilt
    for tensor in tensors.values():
        tensor.detach().zero_()
    assert_computes(engine, weights)
    assert_computes(quenchrt.load(engine.serialize(), "cpu"), weights)


def test_a_captured_graph_sees_a_refit_in_place(gpu):
    torch = pytest.importorskip("torch")
    engine = build(make_weights(0), gpu)
    feeds = {name: torch.tensor(x, device=gpu) for name, x in make_feeds().items()}
    engine.run(feeds)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = engine.run(feeds)["y"]
    engine.refit(make_weights(1))
    graph.replay()
    expected = build(make_weights(1), "cpu").run(make_feeds())["y"]
    np.testing.assert_allclose(y.cpu().numpy(), expected, 1e-3, 1e-3)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_compact_plan_is_half_as_large_and_gives_the_same_bits(device, precision):
    weights = make_weights(0)
    engine = build(weights, device, precision, compact=True)
    saving = len(build(weights, device, precision).serialize()) - len(plan := engine.serialize())
    assert saving > 0.47 * sum(w.nbytes for w in weights.values())
    assert_computes(engine, weights)
    loaded = quenchrt.load(plan, device)
    assert loaded.run(make_feeds())["y"].tobytes() == engine.run(make_feeds())["y"].tobytes()
    assert loaded.weights == engine.weights

    assert not loaded.refit(make_weights(1)).rebuilt
    assert_computes(loaded, make_weights(1))
    assert len(loaded.serialize()) < 1.05 * len(plan)


@pytest.mark.parametrize("case", ["beyond half", "below half"])
def test_a_compact_plan_keeps_what_half_cannot_hold(case):
    weights = scaled(wq=1e7 if case == "beyond half" else 1e-8, bias=0)(make_weights(1))
    refitted = build(make_weights(0), "cpu", "fp16", compact=True)
    assert refitted.refit(weights).rebuilt
    for engine in refitted, build(weights, "cpu", "fp16", compact=True):
        assert_computes(quenchrt.load(engine.serialize(), "cpu"), weights)


def test_compact_needs_a_half_precision():
    with pytest.raises(quenchrt.Error, match="fp16 or bf16, not tf32"):
        quenchrt.build(to_model(make_weights(0)), device="cpu", compact=True)


def passes_ran(plan, device, folder, **options):
    """Also gives the engine."""
    engine = quenchrt.load(plan, device, dump=folder, **options)
    return any(folder.glob("*/*fold-constants*")), engine


@pytest.mark.parametrize("case", ["duplicates", "ones", "beyond half"])
def test_a_trusted_plan_loads_without_the_passes_and_can_be_refitted(device, case, tmp_path):
    engine = build(UNUSUAL[case](make_weights(0)), device, "fp16")
    assert passes_ran(engine.serialize(), device, tmp_path / "untrusted")[0]
    ran, loaded = passes_ran(engine.serialize(), device, tmp_path / "trusted", ignore_code=False)
    assert not ran
    assert loaded.inspect() == engine.inspect()
    assert loaded.run(make_feeds())["y"].tobytes() == engine.run(make_feeds())["y"].tobytes()

    for new in UNUSUAL[case](make_weights(1)), UNUSUAL["below half"](make_weights(2)):
        assert loaded.refit(new).rebuilt == engine.refit(new).rebuilt
        assert_computes(loaded, new)
        assert_computes(quenchrt.load(loaded.serialize(), device, ignore_code=False), new)
