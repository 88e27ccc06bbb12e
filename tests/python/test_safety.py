"""What a server relies on when its models and inputs come from strangers."""

import json
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

import quenchrt


def test_nothing_is_gathered_from_an_empty_axis(write_model, device):
    path = write_model("(float[rows,8] x, int64[2] i) => (y) { y = Gather(x, i) }")
    with pytest.raises(quenchrt.Error, match="needs an element"):
        quenchrt.build(path, device=device).run({"x": np.ones((0, 8), "f"), "i": np.array([0, 9])})


@contextmanager
def host_memory_limited(spare_bytes):
    usual = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare_bytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)


@pytest.fixture
def outer_sums(write_model):
    """Needs n x n floats on the way."""
    return write_model(
        "(float[n,32] x) => (y) { t = Transpose(x)  p = MatMul(x, t)  q = MatMul(p, p)"
        "  y = MatMul(q, x) }"
    )


def expect_to_go_on(engine):
    np.testing.assert_array_equal(engine.run({"x": np.ones((2, 32), "f")})["y"], 4 * 32 * 32)


def test_an_engine_goes_on_after_a_run_too_large_for_the_machine(outer_sums, device):
    engine = quenchrt.build(outer_sums, device=device)
    with pytest.raises(quenchrt.Error, match=r"out of (host|GPU) memory.* \d+ (bytes|MiB).* free"):
        engine.run({"x": np.zeros((2**20, 32), "f")})
    expect_to_go_on(engine)


def test_an_engine_goes_on_after_reaching_the_limit_of_the_process(outer_sums):
    engine = quenchrt.build(outer_sums, device="cpu")
    expect_to_go_on(engine)
    with host_memory_limited(2**28), pytest.raises(quenchrt.Error, match=r"allocate \d+ bytes"):
        engine.run({"x": np.zeros((2**14, 32), "f")})
    expect_to_go_on(engine)


@pytest.mark.parametrize("external", [False, True])
def test_an_engine_lets_go_of_its_files(write_model, device, tmp_path, external):
    table = np.arange(2**16, dtype=np.float32).reshape(-1, 4)
    path = write_model(
        "(int64[n] i) => (y, table) { k = NonZero(i)  y = Gather(table, k) }", table=table
    )
    onnx.save(onnx.load(path), path, save_as_external_data=external)
    engine = quenchrt.build(path, shapes={"i": (1,)}, device=device)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    np.testing.assert_array_equal(engine.run({"i": np.arange(3)})["y"], table[None, 1:3])


def test_ctrl_c_stops_a_build(write_model):
    links = " ".join(f"x{i + 1} = Softplus(x{i})" for i in range(30_000))
    path = write_model(f"(float[n] x0) => (x30000) {{ {links} }}")
    dump = path.parent / "dump"
    usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            quenchrt.build(path, device="cpu", dump=dump)
    finally:
        signal.signal(signal.SIGVTALRM, usual)
    assert not list(dump.rglob("schedule.txt"))


def test_a_plan_runs_without_its_code(dense, device, quench, tmp_path):
    plan, x = tmp_path / "model.plan", dense.input(3)
    quenchrt.build(dense.path, "fp32", device=device).save(plan)
    dense.check(x, quenchrt.load(plan, device, ignore_code=True).run({"x": x}))
    assert "sums" in quench("inspect", plan, "--ignore-code", "--device", device).stdout


def test_names_stay_text(write_model, quench, device, tmp_path):
    name = '*/"\n#error stranger\x1b[2J<b>/../../stranger'
    model = onnx.load(write_model("(float[n] x) => (y) { y = Neg(x) }"))
    node, (x,), (y,) = model.graph.node[0], model.graph.input, model.graph.output
    model.graph.name = node.name = x.type.tensor_type.shape.dim[0].dim_param = name
    node.input[0] = x.name = name + "x"
    node.output[0] = y.name = name + "y"
    path, dump = tmp_path / "model.onnx", tmp_path / "a/b/dump"
    onnx.save(model, path)

    report = json.loads(
        quench("inspect", path, "--json", "--device", device, "--dump", dump).stdout
    )
    assert report["outputs"][0]["name"] == y.name
    assert "\x1b" not in quench("inspect", path, "--device", device).stdout
    assert not list(tmp_path.rglob("*stranger*"))
    assert not any("stranger" in source.read_text() for source in dump.rglob("*.cu"))


@pytest.mark.parametrize("name", ["un modèle, 模型 = 1", "latin-\udce9"])
def test_paths_may_hold_any_letters(dense, quench, tmp_path, monkeypatch, name):
    folder = tmp_path / name
    folder.mkdir()
    onnx.save(onnx.load(dense.path), dense.path, save_as_external_data=True, location="poids é")
    for file in dense.path, tmp_path / "poids é":
        file.rename(folder / file.name)
    x = dense.input(3)
    np.save(folder / "x.npy", x)

    quenchrt.build(folder / "model.onnx", "FP32", device="CPU").save(folder / name)
    dense.check(x, quenchrt.load(folder / name, "cpu").run({"x": x}))
    monkeypatch.chdir(tmp_path)
    quench("run", folder / name, "--input", f"x={folder}/x.npy", "-o", "é à", "--device", "cpu")
    dense.check(x, {file.stem: np.load(file) for file in Path("é à").iterdir()})
