"""INT8 ResNet-50: how often it gives float32's top class, and its speed beside FP16.

For agreement the weights are timm's resnet50.a1_in1k, and the photographs those that scikit-image
ships. For speed the model is the benchmark's own.
"""

import argparse
import json
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import timm
import torch
from numpy.typing import NDArray
from PIL import Image

import quenchrt
from bench.export import export
from bench.measure import median_ms, relative_error
from bench.models import WORKLOADS
from bench.pytorch import references

_SIDE = 224
_TIMED_BATCH = 32
# No photograph serves both to calibrate and to judge.
_TO_CALIBRATE = ("astronaut.png", "rocket.jpg", "motorcycle_right.png", "camera.png")
_TO_JUDGE = ("chelsea.png", "coffee.png", "clock_motion.png", "coins.png")


def _crops(names: tuple[str, ...], count: int) -> list[NDArray[np.float32]]:
    """Squares of 60 to 100% of the shorter side, half of them mirrored, as the model takes them."""
    random = np.random.default_rng(0)
    photographs = [Image.open(Path(skimage.data.data_dir) / name).convert("RGB") for name in names]
    crops = []
    for i in range(count):
        photograph = photographs[i % len(photographs)]
        side = int(min(photograph.size) * random.uniform(0.6, 1))
        left, top = (int(random.integers(size - side + 1)) for size in photograph.size)
        crop = photograph.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side))
        pixels = np.asarray(crop)[:, :: random.choice((1, -1))] / 255
        normal = (pixels - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD
        crops.append(np.ascontiguousarray(normal.transpose(2, 0, 1)[None], np.float32))
    return crops


def _export_pretrained(path: Path) -> None:
    module = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (torch.zeros(2, 3, _SIDE, _SIDE),),
            path,
            input_names=["image"],
            output_names=["scores"],
            dynamic_axes={"image": {0: "batch"}},
            dynamo=False,
        )


def _scores(engine: quenchrt.Engine, crops: list[NDArray[np.float32]]) -> NDArray[Any]:
    return np.concatenate([engine.run({"image": crop})["scores"] for crop in crops])


def _agreement(path: Path, count: int, methods: list[str], device: str) -> None:
    _export_pretrained(path)
    samples = [{"image": crop} for crop in _crops(_TO_CALIBRATE, 64)]
    crops = _crops(_TO_JUDGE, count)
    exact = _scores(quenchrt.build(path, "fp32", device=device), crops)
    for method in methods:
        engine = quenchrt.build(path, "int8", device=device, samples=samples, calibration=method)
        scores = _scores(engine, crops)
        same = np.mean(scores.argmax(1) == exact.argmax(1))
        error = np.linalg.norm(scores - exact) / np.linalg.norm(exact)
        print(f"{method}: the same top class on {same:.1%} of {count} crops, error {error:.1e}")


def _speed(path: Path, device: str, profiles: Path | None) -> None:
    workload, sizes = WORKLOADS["resnet50"](False), {"batch": _TIMED_BATCH}
    export(workload, path)
    feeds = {name: feed.to(device) for name, feed in workload.feeds(sizes).items()}
    shapes = {name: tuple(feed.shape) for name, feed in feeds.items()}
    (exact,) = references(workload, [sizes], device)
    samples = [{name: feed[:4] for name, feed in feeds.items()}]
    engines = {
        "fp16": quenchrt.build(path, "fp16", shapes, device),
        "int8": quenchrt.build(path, "int8", shapes, device, samples=samples),
    }
    times = {}
    for name, engine in engines.items():
        error = relative_error(engine.run(feeds).values(), exact.outputs)
        times[name] = median_ms(partial(engine.run, feeds), device)
        print(f"{name}: {times[name]:.3f} ms at batch {_TIMED_BATCH}, error {error:.1e}")
        if profiles:
            profiles.mkdir(parents=True, exist_ok=True)
            (profiles / f"{name}.json").write_text(json.dumps(engine.profile(feeds), indent=1))
    print(f"ratio {times['fp16'] / times['int8']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("agreement", "speed"), help="speed needs no download")
    parser.add_argument("--crops", type=int, default=240)
    parser.add_argument("--methods", nargs="+", default=["least-error"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--profiles", type=Path, metavar="DIR", help="for speed's times per step")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "resnet50.onnx"
        if arguments.what == "speed":
            _speed(path, arguments.device, arguments.profiles)
        else:
            _agreement(path, arguments.crops, arguments.methods, arguments.device)


if __name__ == "__main__":
    main()
