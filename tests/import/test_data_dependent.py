"""Sizes, branches and loops that only a run decides, against ONNX Runtime.

One engine takes all the runs of a case, so each run meets what the earlier ones left behind.
"""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import quenchrt

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "first": [0],
    "second": [1],
    "rest": [-1],
    "naught": 0.0,
    "half": 0.5,
    "hundred": 100.0,
    "yes": True,
}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def to_array(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def to_model(graph, opset=18, **constants):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {graph}')
    for name, value in (CONSTANTS | constants).items():
        model.graph.initializer.append(numpy_helper.from_array(to_array(value), name))
    return model.SerializeToString()


def case(graph, runs, opset=18, **constants):
    return to_model(graph, opset, **constants), runs


MATRICES = [
    (x,) for x in (normal(5, 4), -np.ones((3, 4)), normal(70, 4), normal(0, 4), np.ones((1, 4)))
]


def on_matrices(body, outputs="y", **constants):
    return case(f"(float[n,4] x) => ({outputs}) {{ {body} }}", MATRICES, **constants)


def counted(body, counts=(3, 0, 40, 1), outputs="y", **constants):
    runs = [(normal(rows, 4), count) for rows, count in zip((5, 2, 3, 7), counts, strict=True)]
    return case(f"(float[n,4] x, int64 k) => ({outputs}) {{ {body} }}", runs, **constants)


def boxes(count):
    corners = RANDOM.random((2, count, 2), np.float32) * 4
    return np.concatenate([corners, corners + 1 + RANDOM.random((2, count, 2), np.float32)], -1)


def regions(count):
    corners = RANDOM.random((count, 2), np.float32) * 6
    return np.concatenate([corners, corners + 9 * RANDOM.random((count, 2), np.float32)], -1)


def recurrent(kind, gates, outputs, attributes=""):
    lengths = [[19, 7], [1, 1], [33, 40]]
    return case(
        f"""(float[t,2,3] x, int32[2] lengths) => ({outputs}) {{
            {outputs} = {kind}<hidden_size=5, direction="bidirectional"{attributes}>(
                x, w, r, b, lengths) }}""",
        [(normal(max(each), 2, 3), np.int32(each)) for each in lengths],
        w=normal(2, 5 * gates, 3),
        r=normal(2, 5 * gates, 5) / 3,
        b=normal(2, 10 * gates),
    )


POSITIVE_ROWS = """column = Gather<axis=1>(x, zero) positive = Greater(column, naught)
    rows = Compress<axis=0>(x, positive)"""
SUM_IS_POSITIVE = "total = ReduceSum<keepdims=0>(x) positive = Greater(total, naught)"

CASES = {
    "non_zero": on_matrices("r = Relu(x) y = NonZero(r)"),
    "products_around_a_selection": on_matrices(
        """h = MatMul(x, w) c = Gather<axis=1>(h, zero) keep = Greater(c, naught)
        rows = Compress<axis=0>(h, keep) p = MatMul(rows, w) y = Softmax(p)""",
        "y, h",
        w=normal(4, 4),
    ),
    "masked_assignment": on_matrices(
        """m = Greater(x, naught) found = NonZero(m) at = Transpose(found) v = GatherND(x, at)
        roots = Sqrt(v) y = ScatterND(x, at, roots)"""
    ),
    "a_selection_of_a_selection": on_matrices(
        f"{POSITIVE_ROWS} flat = Reshape(rows, rest) m = Less(flat, half) y = Compress(flat, m)"
    ),
    "reductions_of_nothing": on_matrices(
        f"{POSITIVE_ROWS} y = ReduceSum(rows, first) count = Size(rows)", "y, count"
    ),
    "selections_joined": on_matrices(
        f"""{POSITIVE_ROWS} negative = Not(positive) others = Compress<axis=0>(x, negative)
        z = Concat<axis=0>(others, rows) y = Add(z, x)"""
    ),
    "unique": case(
        "(int64[n] x) => (y, at, inverse, counts) { y, at, inverse, counts = Unique<sorted=0>(x) }",
        [([3, 1, 3, 2, 1],), ([7],), (RANDOM.integers(0, 30, 200),)],
    ),
    "suppression_then_gather": case(
        """(float[2,n,4] boxes, float[2,3,n] scores) => (picks, y) {
            picks = NonMaxSuppression(boxes, scores, most, overlap, floor)
            at = Gather<axis=1>(picks, two) y = Gather<axis=1>(boxes, at) }""",
        [(boxes(n), normal(2, 3, n) + lift) for n, lift in ((9, 0), (4, -9), (60, 0))],
        most=[5],
        overlap=[0.2],
        floor=[0.1],
    ),
    "regions_sampled_by_their_size": case(
        """(float[1,3,16,16] x, float[n,4] regions, int64[n] images) => (y) {
            y = RoiAlign<output_height=2, output_width=3>(x, regions, images) }""",
        [(normal(1, 3, 16, 16), regions(n), np.zeros(n, np.int64)) for n in (3, 0, 8)],
    ),
    "range_to_a_sum": on_matrices(
        """a = Abs(x) total = ReduceSum<keepdims=0>(a) end = Cast<to=7>(total)
        y = Range(zero, end, two)"""
    ),
    "range_of_an_input": counted("y = Range(one, k, two)"),
    "slice_to_an_input": counted(
        "end = Unsqueeze(k, first) y = Slice(x, second, end, first)", (3, -1, 40, 0)
    ),
    "slice_by_a_slice": counted(
        """at = Unsqueeze(k, first) next = Add(at, one) end = Slice(ends, at, next)
        y = Slice(x, first, end)""",
        (3, 0, 2, 1),
        ends=[2, 0, -1, 9],
    ),
    "unbind_as_pytorch_writes_it": counted(
        "rows = SplitToSequence<keepdims=0>(x, one) y = SequenceAt(rows, k)", (3, 0, -1, 1)
    ),
    "top_k_of_an_input": counted(
        "most = Unsqueeze(k, first) y, at = TopK<axis=0>(x, most)", (3, 1, 3, 6), "y, at"
    ),
    "tile_and_pad_by_an_input": counted(
        """c = Unsqueeze(k, first) repeats = Concat<axis=0>(second, c) t = Tile(x, repeats)
        pads = Concat<axis=0>(c, first, first, c) y = Pad(t, pads)""",
        (3, 1, 9, 2),
    ),
    "reshape_by_an_input": case(
        "(float[n,6] x, int64[3] shape) => (y) { r = Reshape(x, shape) y = Softmax(r) }",
        [(normal(4, 6), shape) for shape in ([2, 3, 4], [0, -1, 2], [1, 1, -1], [24, 1, 1])],
    ),
    "resize_to_an_input": case(
        """(float[1,2,h,w] x, int64[4] sizes) => (y) { y = Resize<mode="linear">(x, , , sizes) }""",
        [(normal(1, 2, 5, 4), [1, 2, 9, 3]), (normal(1, 2, 3, 8), [1, 2, 6, 16])],
    ),
    "resize_by_an_input": case(
        """(float[1,2,h,w] x, float[4] scales) => (y, z) {
            y = Resize<mode="linear">(x, , scales)
            z = Resize<nearest_mode="floor">(x, , scales) }""",
        [(normal(1, 2, 5, 4), [1, 1, 2, 1.7]), (normal(1, 2, 9, 8), [1, 1, 0.7, 0.5])],
    ),
    "branches_of_different_sizes": on_matrices(
        f"""{SUM_IS_POSITIVE} e = Exp(x) z = If(positive) <
            then_branch = t () => (a) {{ a = MatMul(e, w) }},
            else_branch = e () => (b) {{ b = Concat<axis=0>(e, x) }}>
        y = Neg(z)""",
        w=normal(4, 7),
    ),
    "a_branch_that_would_fail_is_not_taken": on_matrices(
        f"""{POSITIVE_ROWS} count = Size(rows) any = Greater(count, zero) y = If(any) <
            then_branch = t () => (a) {{ a = Gather(rows, zero) }},
            else_branch = e () => (b) {{ b = Constant<value_floats=[1.0, 2.0]>() }}>"""
    ),
    "counted_loop": counted(
        """e = Tanh(x) y, all = Loop(k, , x) <body = b (int64 i, bool c, s) => (c2, s2, layer) {
            c2 = Identity(c) p = MatMul(s, w) q = Add(p, e) s2 = Tanh(q)
            t = Cast<to=1>(i) layer = Mul(s2, t) }>""",
        (3, 17, 40, 1),
        "y, all",
        w=normal(4, 4) / 4,
    ),
    "loop_of_no_trips": counted(
        """y = Loop(k, , x) <body = b (int64 i, bool c, s) => (c2, s2) {
            c2 = Identity(c) s2 = Add(s, x) }>"""
    ),
    "while_loop": case(
        """(float[n] x) => (y, totals) { y, totals = Loop(, yes, x) <
            body = b (int64 i, bool c, s) => (c2, s2, total) {
                a = Abs(s) s2 = Add(a, a) total = ReduceSum<keepdims=0>(s2)
                c2 = Less(total, hundred) }> }""",
        [(normal(3),), (normal(500),), (normal(2) / 1e6,)],
    ),
    "state_that_grows": counted(
        """y = Loop(k, , x) <body = b (int64 i, bool c, s) => (c2, s2) {
            c2 = Identity(c) m = ReduceMean(s, first) t = Sin(m) s2 = Concat<axis=0>(s, t) }>"""
    ),
    "states_that_change_places": counted(
        """e = Concat<axis=0>(x, x)
        y, z = Loop(k, , x, e) <body = b (int64 i, bool c, p, q) => (c2, p2, q2) {
            c2 = Identity(c) p2 = Identity(q) q2 = Neg(p) }>""",
        outputs="y, z",
    ),
    "a_branch_in_a_loop_in_a_loop": counted(
        """e = Cos(x) y = Loop(k, , x) <body = outer (int64 i, bool c, s) => (c2, s2) {
            c2 = Identity(c) s2 = Loop(i, , s) <body = inner (int64 j, bool d, t) => (d2, t2) {
                d2 = Identity(d) r = Mod(j, two) odd = Equal(r, one) t2 = If(odd) <
                    then_branch = t () => (a) { a = MatMul(t, w) },
                    else_branch = e () => (b) { b = Add(t, e) }> }> }>""",
        (3, 0, 7, 1),
        w=normal(4, 4) / 4,
    ),
    "sequence_built_by_a_loop": counted(
        """none = SequenceEmpty() all = Loop(k, , none) <body = b (int64 i, bool c, s) => (c2, s2) {
            c2 = Identity(c) end = Unsqueeze(i, first) part = Slice(x, first, end, first)
            s2 = SequenceInsert(s, part) }>
        y = ConcatFromSequence<axis=0>(all) z = SequenceAt(all, zero)""",
        (3, 1, 9, 2),
        "y, z",
    ),
    "sequence_of_rows": counted(
        """rows = SplitToSequence<keepdims=0>(x) fewer = SequenceErase(rows, k)
        y = ConcatFromSequence<axis=1, new_axis=1>(fewer) z = SequenceAt(rows, k)""",
        (3, 0, -1, 1),
        "y, z",
    ),
    "scan": case(
        """(float[t,4] x, float[4] start) => (y, all) { y, all = Scan<num_scan_inputs=1,
            scan_input_directions=[1], scan_output_axes=[1], body = b (s, row) => (s2, out) {
                s2 = Add(s, row) out = Tanh(s2) }>(start, x) }""",
        [(normal(length, 4), normal(4)) for length in (3, 50, 1)],
    ),
    "lstm": recurrent("LSTM", 4, "y, h, c"),
    "gru": recurrent("GRU", 3, "y, h", ", linear_before_reset=1"),
    "rnn": recurrent("RNN", 1, "y, h"),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name, device):
    model, runs = CASES[name]
    engine = quenchrt.build(model, "fp32", device=device)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options)
    for run in [*runs, runs[0]]:
        feeds = {info.name: to_array(x) for info, x in zip(engine.inputs, run, strict=True)}
        for got, expected in zip(engine.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, expected, 1e-4, 1e-4, strict=True)


def test_the_parts_around_a_selection_stay_fused(device):
    model, runs = CASES["products_around_a_selection"]
    engine = quenchrt.build(model, "fp32", device=device)
    steps = engine.profile({"x": to_array(runs[0][0])})
    assert all(step["ms"] >= 0 for step in steps)
    assert sum(step["kind"] == "matmul" for step in steps) == 2
    assert sum("Softmax" in step["operators"] for step in steps) == 1


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("reshape_by_an_input", [5, 5, 1], "at Reshape .* number of elements"),
        ("reshape_by_an_input", [-2, 3, 4], "at Reshape .* size of -2"),
        ("reshape_by_an_input", [2**40, 1, 1], "at Reshape .* size of 1099511627776"),
        ("top_k_of_an_input", 6, "at TopK"),
        ("sequence_of_rows", 5, "inside the sequence"),
    ],
)
def test_impossible_values_are_refused_and_do_no_harm(name, bad, message, device):
    model, ((x, good), *_) = CASES[name]
    engine = quenchrt.build(model, "fp32", device=device)
    data, given = (info.name for info in engine.inputs)
    before = engine.run({data: x, given: np.array(good)})
    with pytest.raises(quenchrt.Error, match=message):
        engine.run({data: x, given: np.array(bad)})
    np.testing.assert_equal(engine.run({data: x, given: np.array(good)}), before)


def test_layers_of_different_shapes_cannot_be_stacked(device):
    model, _ = counted(
        """y = Loop(k, yes) <body = b (int64 i, bool c) => (c2, r) {
            c2 = Identity(c) r = Range(zero, i, one) }>"""
    )
    engine = quenchrt.build(model, device=device)
    with pytest.raises(quenchrt.Error, match=r"at Loop .* shapes \[0\] and \[1\]"):
        engine.run({"x": normal(1, 4), "k": np.array(3)})


@pytest.mark.parametrize("trips", ["two", "k"])
def test_each_trip_draws_other_random_numbers(trips, device):
    model, _ = counted(
        f"""y = Loop({trips}, yes) <body = b (int64 i, bool c) => (c2, r) {{
            c2 = Identity(c) r = RandomUniformLike<seed=1.0>(x) }}>"""
    )
    first, second = quenchrt.build(model, device=device).run({"x": normal(1, 4), "k": np.array(2)})[
        "y"
    ]
    assert (first != second).all()


def test_a_size_beyond_32_bit_indices_restarts_the_run(device, capfd):
    model = to_model(
        """(int64 k, int64[1] at) => (y) {
            all = Range(zero, k, one) odd = Mod(all, two) f = Cast<to=1>(odd) y = Gather(f, at) }"""
    )
    engine = quenchrt.build(model, device=device)
    for count in 10, 2**31 - 2, 10:
        assert engine.run({"k": np.array(count), "at": np.array([count - 1])})["y"] == 1
    assert "kernels for all shapes" in capfd.readouterr().err


def test_a_plan_keeps_it_all(device):
    model, runs = CASES["while_loop"]
    engine = quenchrt.build(model, device=device)
    feeds = {"x": runs[0][0]}
    np.testing.assert_equal(quenchrt.load(engine.serialize(), device).run(feeds), engine.run(feeds))
