"""Loops whose shapes stay the same, which a device goes through without the host."""

import numpy as np
import pytest
from small_models import check_runs, normal, session_as_written, to_array, to_model

import quenchrt

# A leg has up to 1,024 trips, in strides of up to 8. The state ends in either of two buffers.
LENGTHS = 0, 1, 2, 3, 6, 8, 9, 1024, 1025, 2502, 7


def scan(width):
    graph = f"""(float[t,{width}] x, float[{width}] start) => (y, all) {{
        y, all = Scan<num_scan_inputs=1, body = b (s, row) => (s2, out) {{
            p = MatMul(s, w) q = Add(p, row) s2 = Tanh(q) out = Neg(q) }}>(start, x) }}"""
    runs = [{"x": normal(length, width), "start": normal(width)} for length in LENGTHS if length]
    return to_model(graph, w=normal(width, width) / width), runs


def countdown(results="y, last, all", most=""):
    """Subtracts 1 while the sum is positive. No trip reads `last`."""
    layer = ", s3" if "all" in results else ""
    graph = f"""(float[n] x) => ({results}) {{
        total = ReduceSum<keepdims=0>(x) enters = Greater(total, zero)
        {results} = Loop<body = b (int64 i, bool c, s, unread) => (bool c2, s2, at {layer})
        {{  s2 = Sub(s, one) s3 = Add(s2, s2) at = Cast<to=1>(i)
            rest = ReduceSum<keepdims=0>(s2) c2 = Greater(rest, zero)
        }}>({most or '""'}, enters, x, one) }}"""
    runs = [{"x": np.full(5 + n % 2, n, np.float32)} for n in LENGTHS if n or not layer]
    return to_model(graph, zero=0.0, one=1.0, hundred=np.array(100)), runs


def search(ending):
    """Adds rows until `ending` is false, with no limit."""
    graph = f"""(float[t,4] x, float[4] start) => (y, all) {{
        t = Shape<end=1>(x) length = Squeeze(t)
        y, all = Loop<body = b (int64 i, bool c, s) => (bool c2, s2, out) {{
            row = Gather(x, i) s2 = Add(s, row) out = Abs(s2) {ending} }}>("", yes, start) }}"""
    return to_model(graph, yes=True, one=np.array(1), goal=49.5)


BY_SIZE = search("next = Add(i, one) c2 = Less(next, length)")
BY_DATA = search("most = ReduceMax<keepdims=0>(s2) c2 = Less(most, goal)")


def rows_of_ones(*lengths):
    return [{"x": np.ones((n, 4), np.float32), "start": np.zeros(4, np.float32)} for n in lengths]


NESTED = to_model(
    """(float[t,u,3] x, float[3] start) => (y, all) {
    y, all = Scan<num_scan_inputs=1, body = outer (s, rows) => (s2, sums) {
        s2, sums = Scan<num_scan_inputs=1, body = inner (a, row) => (a2, out) {
            a2 = Add(a, row) out = Neg(a2) }>(s, rows) }>(start, x) }"""
)
SWAP = to_model(
    """(float[t] x, float[1000] a, float[1000] b) => (a3, b3) {
    a3, b3 = Scan<num_scan_inputs=1, body = turn (p, q, item) => (p2, q2) {
        p2 = Add(q, item) q2 = Identity(p) }>(a, b, x) }"""
)
# As PyTorch writes a list that a loop appends to. Its first item is not of the others' size.
LIST = to_model(
    """(float[t,4] x, float[4] start, float[n] first) => (y) {
    t = Shape<end=1>(x) length = Squeeze(t) front = SequenceConstruct(first)
    last, items = Loop<body = b (int64 i, bool c, s, list) => (bool c2, s2, longer) {
        row = Gather(x, i) s2 = Add(s, row) longer = SequenceInsert(list, s2) c2 = Identity(c)
    }>(length, yes, start, front)
    joined = ConcatFromSequence<axis=0>(items) third = SequenceAt(items, three)
    y = Concat<axis=0>(joined, third) }""",
    yes=True,
    three=np.array(3),
)
# As PyTorch writes `for i in range(len(x) - 1): s = tanh(s + x[i:i+1] * x[i+1:i+2])`.
SLICES = to_model(
    """(float[t,4] x, float[1,4] start) => (y) {
    t = Shape<end=1>(x) pairs = Sub(t, one) length = Squeeze(pairs)
    y = Loop<body = b (int64 i, bool c, s) => (bool c2, s2) {
        first = Unsqueeze(i, zero) second = Add(first, one) end = Add(second, one)
        a = Slice(x, first, second, zero) b = Slice(x, second, end, zero)
        p = Mul(a, b) q = Add(s, p) s2 = Tanh(q) c2 = Identity(c) }>(length, yes, start) }""",
    yes=True,
    zero=np.array([0]),
    one=np.array([1]),
)

CASES = {
    "slices": (SLICES, [{"x": normal(t, 4), "start": normal(1, 4)} for t in (1, 2, 9, 1100)]),
    "a list": (
        LIST,
        [
            {"x": normal(t, 4), "start": normal(4), "first": normal(n)}
            for t, n in [(3, 4), (6, 3), (1100, 8), (1100, 1)]
        ],
    ),
    "aligned layers": scan(32),
    "misaligned layers": scan(5),
    "ended by data": countdown(),
    "ended by data, with no stack": countdown("y, last"),
    "ended by data or a limit": countdown(most="hundred"),
    "ended by a size": (BY_SIZE, rows_of_ones(1, 6, 1500)),
    "ended by data before the rows end": (BY_DATA, rows_of_ones(50, 51, 2000)),
    "nested": (NESTED, [{"x": normal(t, u, 3), "start": normal(3)} for t, u in [(3, 7), (4, 10)]]),
    "state that changes places": (
        SWAP,
        [{"x": normal(n), "a": normal(1000), "b": normal(1000, seed=1)} for n in (9, 10)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name, device, tmp_path):
    model, runs = CASES[name]
    engine = quenchrt.build(model, "fp32", device=device, effort=0, dump=tmp_path)
    assert "on the device" in next(tmp_path.rglob("script.txt")).read_text()
    check_runs(engine, model, runs)


@pytest.mark.parametrize("name", ["misaligned layers", "ended by data"])
def test_the_host_can_take_the_trips_instead(name, gpu, monkeypatch):
    monkeypatch.setenv("QUENCH_HOST_LOOPS", "1")
    model, runs = CASES[name]
    check_runs(quenchrt.build(model, "fp32", device=gpu, effort=0), model, runs)


def test_a_loop_that_is_not_entered_stacks_nothing(device):
    engine = quenchrt.build(countdown()[0], "fp32", device=device, effort=0)
    engine.run({"x": np.full(5, 3, np.float32)})
    y, last, stack = engine.run({"x": np.full(5, -1, np.float32)}).values()
    assert (y.tolist(), last, stack.shape) == ([-1] * 5, 1, (0, 5))


def test_a_trip_beyond_the_rows_is_an_error(device):
    engine = quenchrt.build(BY_DATA, "fp32", device=device, effort=0)
    with pytest.raises(quenchrt.Error, match="cannot take these inputs"):
        engine.run(rows_of_ones(49)[0])
    check_runs(engine, BY_DATA, rows_of_ones(50))


def captured(engine, feeds):
    """Gives a function that replays one run on other values."""
    torch = pytest.importorskip("torch")
    held = {name: torch.tensor(to_array(x), device="cuda") for name, x in feeds.items()}
    engine.run(held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = engine.run(held)

    def replay(values):
        for name, x in values.items():
            held[name].copy_(torch.tensor(x))
        graph.replay()
        return [y.cpu().numpy() for y in outputs.values()]

    return replay


def test_data_ends_a_captured_loop(gpu):
    model, _ = countdown("y, last")
    engine = quenchrt.build(model, "fp32", device=gpu, effort=0)
    replay = captured(engine, {"x": np.full(5, 2, np.float32)})
    for trips in LENGTHS:
        feeds = {"x": np.full(5, trips, np.float32)}
        np.testing.assert_equal(replay(feeds), session_as_written(model).run(None, feeds))


@pytest.mark.parametrize("length", [9, 1030])
def test_a_scan_can_be_captured(gpu, length):
    model, _ = scan(5)
    engine = quenchrt.build(model, "fp32", device=gpu, effort=0)
    replay = captured(engine, {"x": normal(length, 5), "start": normal(5)})
    for seed in 1, 2:
        feeds = {"x": normal(length, 5, seed=seed), "start": normal(5, seed=seed)}
        expected = session_as_written(model).run(None, feeds)
        for got, wanted in zip(replay(feeds), expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-4)
