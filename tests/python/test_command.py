"""The `quench` command."""

import json

import numpy as np
import onnx
import pytest

import quenchrt


def test_build_inspect_and_bench(dense, device, quench, tmp_path):
    plan = tmp_path / "modèle 1.plan"
    on_device = "--device", device
    quench("build", "--shape", "x=1..8..32,32", dense.path, "-o", plan, *on_device)

    report = json.loads(quench("inspect", plan, "--json", *on_device).stdout)
    assert report == quenchrt.load(plan, device).inspect()
    assert report["profiles"] == [{"x": {"min": [1, 32], "opt": [8, 32], "max": [32, 32]}}]
    assert "x: float32 [rows=8, 32]" in quench("inspect", plan, *on_device).stdout

    bench = "bench", plan, "--seconds", 0, "--shape", "x=5,32", *on_device
    result = json.loads(quench(*bench, "--json").stdout)
    assert result["outputs"][0]["at"] == [5, 16]
    assert result["runs"] == 10
    latency = result["latency_ms"]
    assert latency["min"] <= latency["median"] <= latency["p99"] <= latency["max"]
    assert "throughput" in quench(*bench).stdout


def test_each_precision_has_a_flag(dense, quench, tmp_path):
    def plan(*flags):
        quench("build", dense.path, "-o", tmp_path / "plan", "--device=cpu", *flags)
        return (tmp_path / "plan").read_bytes()

    for name in "fp32", "tf32", "fp16", "bf16":
        assert quenchrt.load(plan(f"--{name}"), "cpu").precision == name
    (tmp_path / "samples").mkdir()
    np.savez(tmp_path / "samples/0.npz", x=dense.input(8))
    int8 = "--int8", "--samples", tmp_path / "samples"
    assert plan("--precision=int8", *int8[1:]) == plan(*int8) == plan(*int8, "--fp16")
    assert plan(*int8) != plan("--bf16", *int8) == plan(*int8, "--bf16")
    for flags in ("--fp16", "--bf16"), ("--precision=fp32", "--int8"):
        assert "excludes" in quench("inspect", dense.path, *flags, status=2).stderr


def test_a_plan_opens_behind_ultralytics_header(dense, device, quench, tmp_path):
    metadata = json.dumps({"task": "detect", "names": {"0": "person"}}).encode()
    header, path = len(metadata).to_bytes(4, "little") + metadata, tmp_path / "yolo.engine"
    engine = quenchrt.build(dense.path, "fp32", device=device)
    path.write_bytes(header + engine.serialize())
    x = dense.input(3)
    for source in path, path.read_bytes():
        dense.check(x, quenchrt.load(source, device).run({"x": x}))
    assert (
        json.loads(quench("inspect", path, "--json", "--device", device).stdout) == engine.inspect()
    )

    for content, message in (engine.serialize()[:-1], "cut short"), (b"ftrt" + bytes(99), "NVIDIA"):
        path.write_bytes(header + content)
        assert message in quench("inspect", path, status=2).stderr
        with pytest.raises(quenchrt.Error, match=message):
            quenchrt.load(path)


@pytest.mark.parametrize(
    ("dtype", "order", "version"),
    [("<f4", "C", (1, 0)), (">f4", "F", (2, 0)), ("<f8", "F", (3, 0)), (">f2", "C", (1, 0))],
)
def test_reads_npy_as_numpy_saves_it(dense, quench, tmp_path, dtype, order, version):
    x = dense.input(3).astype(dtype, order=order)
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version)
    out = tmp_path / "new/folder"
    result = quench("run", dense.path, "--input", f"x={file.name}", "-o", out, "--precision=fp32")
    assert result.stdout.splitlines() == [f"{out}/y.npy", f"{out}/sums.npy"]
    dense.check(x.astype("f4"), {name: np.load(out / f"{name}.npy") for name in ("y", "sums")})


def test_integers_are_narrowed_only_if_they_fit(write_model, quench, tmp_path):
    path = write_model("(int32 n) => (int32 y) { y = Neg(n) }")
    command = "run", path, "--input", f"n={tmp_path}/n.npy", "-o", tmp_path
    np.save(tmp_path / "n.npy", 7)
    quench(*command)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.int32(-7), strict=True)
    np.save(tmp_path / "n.npy", 2**40)
    assert "does not fit" in quench(*command, status=2).stderr


def test_output_names_stay_inside_the_folder(write_model, quench, tmp_path):
    path = write_model("(float x) => (float a, float b) { a = Neg(x)  b = Abs(x) }")
    model = onnx.load(path)
    for node, output, name in zip(
        model.graph.node, model.graph.output, ["../y", "..:y"], strict=True
    ):
        node.output[0] = output.name = name
    onnx.save(model, path)
    np.save(tmp_path / "x.npy", np.float32(2))
    quench("run", path, "--input", f"x={tmp_path}/x.npy", "-o", tmp_path / "out")
    written = {file.name: np.load(file).item() for file in (tmp_path / "out").iterdir()}
    assert written == {"_._y.npy": -2, "_._y-2.npy": 2}


def test_a_damaged_timing_cache_is_a_warning(dense, quench, tmp_path):
    (tmp_path / "timings").write_text("QUENCHTC, cut short")
    command = "inspect", dense.path, "--timing-cache", tmp_path / "timings"
    assert "timing cache is cut short" in quench(*command).stderr
    assert "timing cache" not in quench(*command).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "name a command"),
        ("build model.onnx", "--output is required"),
        ("build words.txt -o new", "not an ONNX"),
        ("build model.onnx -o model.onnx", "overwrite the model"),
        ("build model.onnx -o absent/new", "no folder"),
        ("build model.onnx -o new --tolerance 0", "must be a positive relative error"),
        ("build model.onnx -o new --samples absent", "no folder of samples"),
        ("build model.onnx -o new --precision int8", "int8 needs typical inputs"),
        ("build model.onnx -o new --shape x=n,32", '"n" is not a size'),
        ("bench plan --precision fp16", "is a plan"),
        ("run plan -o new", '"x" is missing'),
        ("run plan -o new --input x=words.txt", "not a .npy file"),
        ("run plan -o new --input x=narrow.npy", "[2,31], but the model takes [rows,32]"),
        ("run model.onnx -o new --input x=narrow.npy", 'axis 1 of input "x" is fixed at 32'),
    ],
)
def test_refusals(dense, quench, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words.txt").write_text("these are some words")
    np.save("narrow.npy", np.zeros((2, 31), "f4"))
    quenchrt.build(dense.path, device="cpu").save("plan")
    result = quench(*command.split(), status=2)
    assert message in result.stderr
    assert not result.stdout
    assert not (tmp_path / "new").exists()
