"""Ultralytics, unedited. Its own PyTorch model is the judge."""

import numpy as np
import pytest
import torch

import quenchrt

pytestmark = pytest.mark.clients

SIZE = 128
OPTIONS = {"imgsz": SIZE, "conf": 1e-6, "max_det": 3, "rect": False, "verbose": False}


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Left alone, it reports its use, installs packages and writes to the home folder.
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("settings")))
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        import ultralytics

        yield ultralytics


@pytest.fixture(scope="module")
def picture():
    return np.random.default_rng(0).integers(256, size=(SIZE, SIZE, 3), dtype=np.uint8)


@pytest.fixture
def model(ultralytics, tmp_path):
    """YOLO11n with random weights. Until its norms are fitted, every picture gives one answer."""
    torch.manual_seed(0)
    fresh = ultralytics.YOLO("yolo11n.yaml")
    with torch.no_grad():
        for layer in fresh.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.fill_(0.25)
        fresh.model.train()(torch.rand(4, 3, SIZE, SIZE))
    fresh.save(tmp_path / "yolo.pt")
    return ultralytics.YOLO(tmp_path / "yolo.pt")


def detect(model, picture, device):
    (result,) = model(picture, device=device, **OPTIONS)
    assert len(result.boxes) == OPTIONS["max_det"]
    return result.boxes.data.cpu()


def test_a_predictor_is_compiled_in_place(model, picture, device, caplog):
    expected = detect(model, picture, device)
    caplog.set_level("INFO", "quenchrt")
    model.predictor.model.compile(backend="quench", options={"precision": "fp32"})
    torch.testing.assert_close(detect(model, picture, device), expected, rtol=1e-3, atol=1e-6)
    assert "Quench is compiling" in caplog.text and "to PyTorch" not in caplog.text


def test_its_engine_file_gives_its_models_output(model, device, tmp_path, monkeypatch):
    """The two steps of export(format="engine"), which itself insists on a GPU."""
    from ultralytics.utils.export.engine import onnx2engine

    monkeypatch.setenv("QUENCH_DEVICE", device)
    source = model.export(format="onnx", imgsz=SIZE, simplify=False, device="cpu")
    x = torch.rand(1, 3, SIZE, SIZE)
    path = onnx2engine(source, tmp_path / "yolo.engine", shape=x.shape, metadata={"task": "detect"})
    with torch.no_grad():
        expected, _ = model.model.eval()(x)
    torch.testing.assert_close(quenchrt.load(path, device)(x), expected, rtol=3e-2, atol=1e-6)


@pytest.mark.parametrize("dynamic", [False, True])
def test_exports_an_engine_and_predicts_with_it(ultralytics, model, picture, gpu, dynamic):
    expected = detect(model, picture, gpu)
    path = model.export(format="engine", imgsz=SIZE, dynamic=dynamic, simplify=False, device=0)
    found = detect(ultralytics.YOLO(path, task="detect"), picture, gpu)
    # In TF32, boxes of nearly one score may change places.
    torch.testing.assert_close(found[:, 4], expected[:, 4], rtol=3e-2, atol=0)
    assert torch.cdist(found[:, :4], expected[:, :4]).min() < 1
