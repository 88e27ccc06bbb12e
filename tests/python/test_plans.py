import numpy as np
import onnx
import pytest

import quenchrt


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_new_process_gives_the_same_bits(dense, device, precision, quench, tmp_path, monkeypatch):
    engine = quenchrt.build(dense.path, precision, {"x": ((1, 32), (9, 32), (99, 32))}, device)
    dense.path.write_bytes(b"")
    engine.save(tmp_path / "plan")
    x = dense.input(9)
    np.save(tmp_path / "x.npy", x)

    monkeypatch.setenv("QUENCH_CACHE", "")
    arguments = "--input", f"x={tmp_path}/x.npy", "-o", tmp_path, "--device", device
    quench("run", tmp_path / "plan", *arguments)
    for name, expected in engine.run({"x": x}).items():
        assert np.load(tmp_path / f"{name}.npy").tobytes() == expected.tobytes()


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_skipping_the_passes_gives_the_same_bits(write_model, device, precision):
    """Norms and calibration fold sums of weights into the biases."""
    random = np.random.default_rng(0)
    shapes = {"gain": 256, "shift": 256, "w": (256, 512), "bias": 512, "x": (20, 256)}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feeds = {"x": arrays.pop("x")}
    path = write_model(
        """(float[20,256] x) => (float[20,512] y) {
            normed = LayerNormalization(x, gain, shift)
            sums = MatMul(normed, w)
            y = Add(sums, bias)
        }""",
        **arrays,
    )
    samples = None if precision == "fp16" else [feeds]
    engine = quenchrt.build(path, precision, device=device, samples=samples, effort=0)
    loaded = quenchrt.load(engine.serialize(), device, ignore_code=False)
    np.testing.assert_array_equal(loaded(**feeds), engine(**feeds))


@pytest.mark.parametrize(("built_on", "loaded_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_plan_moves_between_devices(dense, gpu, built_on, loaded_on):
    plan = quenchrt.build(dense.path, "fp32", device=built_on).serialize()
    engine = quenchrt.load(plan, device=loaded_on)
    assert engine.device.startswith(loaded_on)
    x = dense.input(3)
    dense.check(x, engine.run({"x": x}))


def test_external_weights_travel_in_the_plan(dense, tmp_path):
    onnx.save(onnx.load(dense.path), dense.path, save_as_external_data=True, location="weights")
    engine = quenchrt.build(dense.path, device="cpu")
    (tmp_path / "weights").write_bytes(b"")
    x = dense.input(3)
    dense.check(x, quenchrt.load(engine.serialize(), "cpu").run({"x": x}))


def test_a_spoilt_plan_is_refused(dense):
    plan = bytearray(quenchrt.build(dense.path, device="cpu").serialize())
    with pytest.raises(quenchrt.Error, match="cut short"):
        quenchrt.load(plan[:-1])
    plan[-1] ^= 1
    with pytest.raises(quenchrt.Error, match="damaged"):
        quenchrt.load(plan)
    with pytest.raises(quenchrt.Error, match=r"model\.onnx.*not a Quench plan"):
        quenchrt.load(dense.path)
