"""An index that is out of range is an error that names its node. ONNX Runtime is the judge."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from tensorrt_script import Script, addresses, bind, to_numpy

import quenchrt

ROWS = 5
TABLE = np.arange(1, 1 + ROWS * 8, dtype=np.float32).reshape(ROWS, 8)
LOOKUP = "(int64[n] i) => (float[n,8] y) { [lookup] y = Gather(table, i) }"


def ints(*values):
    return np.array(values, np.int64)


def ramp(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def build(path, device, **options):
    return quenchrt.build(path, "fp32", device=device, effort=0, **options)


def by_onnx_runtime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


def with_opset(path, opset):
    model = onnx.load(path)
    model.opset_import[0].version = opset
    onnx.save(model, path)
    return path


# The node, with its indices as `i`; its opset; its other inputs; good indices; the valid range.
OPERATORS = {
    "gather": ("Gather<axis=1>(x, i)", 18, {"x": ramp(2, 5, 3)}, [[0, 1], [2, 3]], (-5, 4)),
    "elements": ("GatherElements(x, i)", 18, {"x": ramp(4, 2)}, [[0, 1], [2, 3]], (-4, 3)),
    "tuples": ("GatherND(x, i)", 18, {"x": ramp(3, 6, 2)}, [[0, 1], [2, 3]], (-6, 5)),
    "batched": ("GatherND<batch_dims=1>(x, i)", 18, {"x": ramp(2, 4)}, [[0], [2]], (-4, 3)),
    "scatter": (
        "ScatterElements<axis=1>(x, i, u)",
        18,
        {"x": ramp(2, 4), "u": -ramp(2, 2)},
        [[0, 1], [2, 1]],
        (-4, 3),
    ),
    "scatter_max": (
        'ScatterND<reduction="max">(x, i, u)',
        18,
        {"x": -ramp(3, 4, 2), "u": ramp(2, 2)},
        [[0, 1], [2, 1]],
        (-4, 3),
    ),
    "scatter_tuples": (
        "ScatterND(x, i, u)",
        18,
        {"x": ramp(6, 4, 2), "u": -ramp(2, 2)},
        [[0, 1], [2, 1]],
        (-4, 3),
    ),
    "cache": (
        "TensorScatter(x, u, i)",
        24,
        {"x": ramp(2, 6, 2), "u": -ramp(2, 2, 2)},
        [1, 2],
        (0, 4),
    ),
    "unpool": (
        "MaxUnpool<kernel_shape=[2], strides=[2]>(x, i)",
        18,
        {"x": ramp(1, 1, 2)},
        [[[1, 2]]],
        (0, 3),
    ),
    "reverse": ("ReverseSequence(x, i)", 18, {"x": ramp(4, 2)}, [2, 3], (0, 4)),
    "roi": (
        "RoiAlign<sampling_ratio=1>(x, boxes, i)",
        18,
        {"x": ramp(3, 1, 4, 4), "boxes": np.array([[0, 0, 2, 2], [1, 1, 3, 3]], "f")},
        [0, 1],
        (0, 2),
    ),
    "rotary": (
        "RotaryEmbedding(x, c, s, i)",
        23,
        {"x": ramp(1, 1, 2, 4), "c": ramp(6, 2), "s": -ramp(6, 2)},
        [[0, 1]],
        (0, 5),
    ),
    "loss": (
        'SoftmaxCrossEntropyLoss<reduction="sum">(x, i)',
        18,
        {"x": ramp(2, 3)},
        [0, 1],
        (0, 2),
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_takes_its_whole_range_and_no_more(write_model, device, name):
    node, opset, floats, good, (least, most) = OPERATORS[name]
    good = np.array(good)
    ports = [f"float{list(x.shape)} {name}" for name, x in floats.items()]
    path = write_model(
        f"({', '.join(ports)}, int64{list(good.shape)} i) => (y) {{ [n] y = {node} }}"
    )
    engine = build(with_opset(path, opset), device)

    def feeds(last):
        indices = good.copy()
        indices.flat[-1] = last
        return floats | {"i": indices}

    for bad in least - 1, most + 1:
        place = rf'at {node.partition("(")[0].partition("<")[0]} "n", the [a-z ]+ {bad} is out of'
        with pytest.raises(quenchrt.Error, match=rf"{place} range: .* from {least} to {most}"):
            engine.run(feeds(bad))
        for last in least, most:
            expected = by_onnx_runtime(path, feeds(last))
            np.testing.assert_allclose(engine.run(feeds(last))["y"], expected, 1e-5)


def test_an_ignored_label_is_no_index(write_model, device):
    path = write_model(
        """(float[3,4] x, int64[3] i) => (y) {
            y = NegativeLogLikelihoodLoss<ignore_index=-100>(x, i) }"""
    )
    feeds = {"x": ramp(3, 4), "i": ints(1, -100, 3)}
    np.testing.assert_allclose(build(path, device).run(feeds)["y"], by_onnx_runtime(path, feeds))


def test_the_earliest_bad_node_is_named(write_model, device):
    path = write_model(
        """(int64[n] i, int32[m] j) => (y) {
            [first] k = Gather(links, i)  [second] a = Gather(table, k)
            [third] b = Gather(table, j)  y = Concat<axis=0>(a, b) }""",
        table=TABLE,
        links=ints(1, 9, 2),
    )
    engine = build(path, device)
    for i, j, name in (3, 7, "first"), (1, 7, "second"), (0, 7, "third"):
        with pytest.raises(quenchrt.Error, match=name):
            engine.run({"i": ints(0, i), "j": np.array([j, 0, 0], np.int32)})


@pytest.mark.parametrize("shapes", [None, {"x": ((1, 8), (3, 8), (9, 8))}])
def test_positions_may_not_outgrow_their_table(write_model, device, shapes):
    path = write_model(
        """(float[n,8] x) => (y) { s = Shape<end=1>(x)  n = Squeeze(s)  i = Range(zero, n, one)
            [positions] p = Gather(table, i)  y = Add(x, p) }""",
        table=TABLE,
        zero=np.array(0),
        one=np.array(1),
    )
    engine = build(path, device, shapes=shapes)
    with pytest.raises(quenchrt.Error, match='"positions", the index 5 is out of range'):
        engine.run({"x": ramp(ROWS + 1, 8)})
    np.testing.assert_array_equal(engine.run({"x": TABLE})["y"], 2 * TABLE)


@pytest.mark.parametrize("count", [2, 100])
def test_constant_indices_are_checked(write_model, device, count):
    indices = np.arange(count) ** 2 % ROWS
    indices[-1] = ROWS
    path = write_model("(float[5,8] x) => (y) { [lookup] y = Gather(x, i) }", i=indices)
    with pytest.raises(quenchrt.Error, match=r"lookup.*the index 5 is out of range"):
        build(path, device).run({"x": TABLE})


# Each gives `i` from float[n,5] x and int64[n] k, and stays within 5.
IN_RANGE = {
    "clamped": "i = Clip(k, zero, four)",
    "clamped_floats": "f = Floor(x)  c = Clip(f, low, high)  i = Cast<to=7>(c)",
    "modulo": "i = Mod(k, five)",
    "argmax": "i = ArgMax<axis=1>(x)",
    "topk": "v, i = TopK(x, two)",
    "topk_rows": "f = Flatten<axis=0>(x)  v, t = TopK(f, two)  i = Div(t, five)",
    "nonzero": "r = Relu(x)  z = NonZero(r)  i = Gather(z, one)",
    "chosen": "c = Less(k, five)  m = Max(k, zero)  d = Less(m, five)  i = Where(d, m, four)",
}


@pytest.mark.parametrize("name", IN_RANGE)
def test_indices_that_cannot_be_out_of_range_are_not_checked(write_model, tmp_path, name):
    numbers = {"zero": 0, "one": 1, "two": [2], "four": 4, "five": 5}
    path = write_model(
        f"(float[n,5] x, int64[n] k) => (y) {{ {IN_RANGE[name]}  y = Gather(table, i) }}",
        table=TABLE,
        low=np.float32(0),
        high=np.float32(4),
        **{name: np.array(value) for name, value in numbers.items()},
    )
    shapes = {"x": ((1, 5), (4, 5), (5, 5)), "k": ((1,), (4,), (5,))}
    engine = build(path, "cpu", shapes=shapes, dump=tmp_path / "dump")
    feeds = {"x": 9 * np.sin(ramp(4, 5)), "k": ints(-77, 3, 5, 2**40)}
    np.testing.assert_array_equal(engine.run(feeds)["y"], by_onnx_runtime(path, feeds))
    assert not any("index faults" in file.read_text() for file in tmp_path.rglob("*.txt"))


def grow_index(random):
    """A chain of integer arithmetic on `i0`, some of which may bound it."""
    nodes, constants = [], {}
    for step in range(5):
        x, y, c = f"i{step}", f"i{step + 1}", f"c{step}"
        constants[c] = np.array(random.choice([-6, -3, -1, 2, 3, 4, 5, 6]))
        other = random.choice([c, f"i{random.integers(step + 1)}"])
        kind = random.choice(
            ["Add", "Sub", "Mul", "Min", "Max", "Div", "Mod", "Abs", "Where", "Cast"]
        )
        if kind == "Where":
            test = random.choice(["Less", "GreaterOrEqual", "LessOrEqual"])
            nodes += [f"t{step} = {test}({x}, {c})", f"{y} = Where(t{step}, {x}, {other})"]
        elif kind == "Cast":
            nodes += [
                f"t{step} = Cast<to={random.choice([2, 3])}>({x})",
                f"{y} = Cast<to=7>(t{step})",
            ]
        elif kind == "Abs":
            nodes.append(f"{y} = Abs({x})")
        else:
            nodes.append(f"{y} = {kind}({x}, {c if kind in ('Div', 'Mod') else other})")
    return "  ".join(nodes), constants


@pytest.mark.parametrize("seed", range(40))
def test_random_index_arithmetic_fails_where_onnx_runtime_does(write_model, seed):
    nodes, constants = grow_index(np.random.default_rng(seed))
    path = write_model(
        f"(int64[1] k) => (y) {{ i0 = Clip(k, low, high)  {nodes}  y = Gather(table, i5) }}",
        table=TABLE,
        low=np.array(-7),
        high=np.array(7),
        **constants,
    )
    engine = build(path, "cpu")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)
    for k in range(-8, 9):
        try:
            (expected,) = session.run(None, {"k": ints(k)})
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument:
            with pytest.raises(quenchrt.Error, match="out of range"):
                engine.run({"k": ints(k)})
        else:
            np.testing.assert_array_equal(engine.run({"k": ints(k)})["y"], expected)


@pytest.mark.parametrize("index", ["i", "beyond"])
@pytest.mark.parametrize("work", ["Neg(g)", "MatMul(g, eye)"], ids=["select", "branch"])
def test_the_side_that_is_not_taken_reports_nothing(write_model, device, work, index):
    path = write_model(
        f"""(bool c, int64[1] i, float[1,8] x) => (y) {{ y = If(c) <
            then_branch = t () => (a) {{ [lookup] g = Gather(table, {index})  a = {work} }},
            else_branch = e () => (b) {{ b = Abs(x) }}> }}""",
        table=TABLE,
        beyond=ints(9),
        eye=np.eye(8, dtype=np.float32),
    )
    engine = build(path, device)
    feeds = {"i": ints(9), "x": ramp(1, 8)}
    with pytest.raises(quenchrt.Error, match="lookup"):
        engine.run(feeds | {"c": np.array(True)})
    np.testing.assert_array_equal(engine.run(feeds | {"c": np.array(False)})["y"], feeds["x"])


def test_a_loop_reports_only_the_trips_that_it_makes(write_model, device):
    path = write_model(
        """(int64 trips, int64 start) => (y) { y = Loop(trips, , start) <body =
            b (int64 t, bool c, int64 at) => (bool d, int64 to) {
                d = Identity(c)  [follow] to = Gather(links, at) }> }""",
        links=ints(1, 2, 7, 0),
    )
    engine = build(path, device)
    with pytest.raises(quenchrt.Error, match='"follow", the index 7'):
        engine.run({"trips": np.array(6), "start": np.array(0)})
    assert engine.run({"trips": np.array(3), "start": np.array(0)})["y"] == 7
    assert engine.run({"trips": np.array(0), "start": np.array(9)})["y"] == 9


def test_a_search_that_runs_off_its_table_ends(write_model, device):
    path = write_model(
        """(int64 start) => (y) { y = Loop(endless, yes, start) <body =
            b (int64 t, bool c, int64 at) => (bool d, int64 to) {
                [probe] v = Gather(values, at)  d = Less(v, one)  to = Add(at, one) }> }""",
        values=ints(0, 0, 0),
        one=np.array(1),
        yes=np.array(True),
        endless=np.array(2**63 - 1),
    )
    with pytest.raises(quenchrt.Error, match='"probe", the index 3'):
        build(path, device).run({"start": np.array(0)})


def test_a_call_that_does_not_wait_is_reported_by_the_next(write_model, gpu):
    engine = build(write_model(LOOKUP, table=TABLE), gpu)
    good, bad = (torch.tensor([1, last], device=gpu) for last in (2, 9))
    np.testing.assert_array_equal(engine.run({"i": bad})["y"].cpu(), [TABLE[1], np.zeros(8)])
    with pytest.raises(quenchrt.Error, match=r'earlier run.*"lookup", the index 9'):
        engine.run({"i": good})
    for _ in range(2):
        np.testing.assert_array_equal(engine.run({"i": good})["y"].cpu(), TABLE[1:3])


def test_a_replay_is_reported_though_good_ones_follow(write_model, gpu):
    engine = build(write_model(LOOKUP, table=TABLE), gpu)
    indices = torch.tensor([1, 2], device=gpu)
    engine.run({"i": indices})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = engine.run({"i": indices})["y"]
    for last in 9, 3:
        indices[1] = last
        graph.replay()
    np.testing.assert_array_equal(y.cpu(), TABLE[[1, 3]])
    with pytest.raises(quenchrt.Error, match="the index 9"):
        engine.run({"i": indices})
    engine.run({"i": indices})


# Around the axis, and around every width that an index might be narrowed to.
WILD = [-(2**63), -(2**32) + 1, -(2**31), -ROWS - 1, -1, 2, ROWS, 2**31, 2**32 + 1, 2**63 - 1]


@pytest.mark.usefixtures("auto_device")
@pytest.mark.parametrize(("onnx_type", "dtype"), [("int64", np.int64), ("int32", np.int32)])
def test_tensorrt_reads_zeros_drops_updates_and_logs(write_model, device, onnx_type, dtype):
    limits = np.iinfo(dtype)
    indices = np.array([i for i in WILD if limits.min <= i <= limits.max] + [limits.max], dtype)
    count = len(indices)
    path = write_model(
        f"""(float[5,8] x, {onnx_type}[{count}] i, float[{count},8] u) => (rows, elements, tuples,
                product, added_rows, added_elements, set_rows, set_elements) {{
            column = Unsqueeze(i, one)  size = Shape(u)  grid = Expand(column, size)
            wide = Cast<to = 7>(column)
            [lookup] rows = Gather(x, i)
            elements = GatherElements(x, grid)
            tuples = GatherND(x, wide)
            product = MatMul(rows, eye)
            added_rows = ScatterND<reduction = "add">(x, wide, u)
            added_elements = ScatterElements<reduction = "add">(x, grid, u)
            set_rows = ScatterND(x, wide, u)
            set_elements = ScatterElements(x, grid, u)
        }}""",
        one=ints(1),
        eye=np.eye(8, dtype=np.float32),
    )
    script = Script(path)
    context = script.engine().create_execution_context()
    valid = (indices >= -ROWS) & (indices < ROWS)
    u = -ramp(count, 8)
    taken, added, replaced = np.zeros_like(u), TABLE.copy(), TABLE.copy()
    taken[valid] = TABLE[indices[valid]]
    added[indices[valid]] += u[valid]
    replaced[indices[valid]] = u[valid]

    tensors = bind(context, device, x=TABLE, i=indices, u=u)
    assert context.execute_v2(addresses(tensors)) is True
    assert script.logger.take().count('at Gather "lookup"') == 1
    for name, got in list(to_numpy(tensors).items())[3:]:
        expected = {"added": added, "set": replaced}.get(name.partition("_")[0], taken)
        np.testing.assert_array_equal(got, expected, name)
    tensors["i"].zero_()
    assert context.execute_v2(addresses(tensors)) is True
    assert not script.logger.take()


def test_generated_inputs_need_not_be_valid_but_samples_must(write_model, quench, device):
    path = write_model("(int64[4] i) => (y) { [lookup] y = Gather(table, i) }", table=TABLE[:1])
    engine = quenchrt.build(path, "fp16", device=device, effort=0, tolerance=1e-2)
    assert quenchrt.check(engine).ok
    with pytest.raises(quenchrt.Error, match="lookup"):
        quenchrt.check(engine, [{"i": ints(0, 0, 0, 1)}])
    quench("bench", path, "--device", device, "--seconds", 0.01)
    quench("check", path, "--device", device)
