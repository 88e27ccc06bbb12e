"""INT8 and FP8: their speed beside FP16, and how often they give float32's top class.

For speed the models are the benchmark's own. For agreement they are pretrained ones from the
Hugging Face hub, and the photographs are those that scikit-image ships.
"""

import argparse
import json
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import skimage.data
import timm
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

import quenchrt
from bench.cases import Case, select
from bench.export import export
from bench.measure import median_ms, relative_error
from bench.models import WORKLOADS
from bench.models.modern import OneOutput
from bench.pytorch import references

_SIDE = 224
_TIMED = {
    "int8": ["resnet50-32", "bert-padded-64"],
    "fp8": ["vit-large-32", "diffusion-transformer", "llm-prefill"],
}
# No photograph serves both to calibrate and to judge.
_TO_CALIBRATE = ("astronaut.png", "rocket.jpg", "motorcycle_right.png", "camera.png")
_TO_JUDGE = ("chelsea.png", "coffee.png", "clock_motion.png", "coins.png")


class _Classifier(NamedTuple):
    load: Callable[[], torch.nn.Module]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


def _vit() -> torch.nn.Module:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return OneOutput(model, "logits")


_CLASSIFIERS = {
    "resnet50": _Classifier(
        partial(timm.create_model, "resnet50.a1_in1k", pretrained=True),
        timm.data.IMAGENET_DEFAULT_MEAN,
        timm.data.IMAGENET_DEFAULT_STD,
    ),
    "vit-base": _Classifier(_vit, (0.5,), (0.5,)),
}


def _crops(
    classifier: _Classifier, names: tuple[str, ...], count: int
) -> list[NDArray[np.float32]]:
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
        normal = (pixels - classifier.mean) / classifier.deviation
        crops.append(np.ascontiguousarray(normal.transpose(2, 0, 1)[None], np.float32))
    return crops


def _export_pretrained(classifier: _Classifier, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            classifier.load().eval(),
            (torch.zeros(2, 3, _SIDE, _SIDE),),
            path,
            input_names=["image"],
            output_names=["scores"],
            dynamic_axes={"image": {0: "batch"}},
            dynamo=False,
        )


def _scores(engine: quenchrt.Engine, crops: list[NDArray[np.float32]]) -> NDArray[Any]:
    return np.concatenate([engine.run({"image": crop})["scores"] for crop in crops])


def _agreement(path: Path, arguments: argparse.Namespace) -> None:
    classifier, count = _CLASSIFIERS[arguments.model], arguments.crops
    _export_pretrained(classifier, path)
    samples = [{"image": crop} for crop in _crops(classifier, _TO_CALIBRATE, 64)]
    crops = _crops(classifier, _TO_JUDGE, count)
    build = partial(quenchrt.build, path, device=arguments.device)
    exact = _scores(build("fp32"), crops)
    engine = build(arguments.precision, samples=samples, calibration=arguments.calibration)
    scores = _scores(engine, crops)
    same = np.mean(scores.argmax(1) == exact.argmax(1))
    error = np.linalg.norm(scores - exact) / np.linalg.norm(exact)
    print(f"the same top class on {same:.1%} of {count} crops, error {error:.1e}")


def _speedup(case: Case, path: Path, arguments: argparse.Namespace) -> float:
    workload, device = WORKLOADS[case.workload](arguments.small), arguments.device
    sizes = case.sizes_in(workload)
    export(workload, path, device=device if workload.slow_to_trace else "cpu")
    feeds = {name: feed.to(device) for name, feed in workload.feeds(sizes).items()}
    shapes = {name: tuple(feed.shape) for name, feed in feeds.items()}
    (exact,) = references(workload, [sizes], device)
    samples = [workload.feeds(sizes, seed=1)]
    engines = {
        "fp16": quenchrt.build(path, "fp16", shapes, device),
        arguments.precision: quenchrt.build(
            path, arguments.precision, shapes, device, samples=samples
        ),
    }
    times = {}
    for name, engine in engines.items():
        error = relative_error(engine.run(feeds).values(), exact.outputs)
        times[name] = median_ms(partial(engine.run, feeds), device)
        print(f"{case.name} in {name}: {times[name]:.3f} ms, error {error:.1e}", flush=True)
        if arguments.profiles:
            arguments.profiles.mkdir(parents=True, exist_ok=True)
            steps = json.dumps(engine.profile(feeds), indent=1)
            (arguments.profiles / f"{case.name}-{name}.json").write_text(steps)
    return times["fp16"] / times[arguments.precision]


def _speed(path: Path, arguments: argparse.Namespace) -> None:
    cases = select(arguments.cases or _TIMED[arguments.precision])
    ratios = {case.name: _speedup(case, path, arguments) for case in cases}
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f} times as fast as in fp16")
    print(f"geometric mean: {statistics.geometric_mean(ratios.values()):.2f}")


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("precision", choices=_TIMED)
    common.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    speed = commands.add_parser("speed", parents=[common], help="needs no download")
    speed.add_argument("cases", nargs="*", help="as for `python -m bench speed`")
    speed.add_argument("--small", action="store_true", help="use the models' small forms")
    speed.add_argument("--profiles", type=Path, metavar="DIR", help="for the times per step")
    speed.set_defaults(measure=_speed)

    agreement = commands.add_parser("agreement", parents=[common])
    agreement.add_argument("model", choices=_CLASSIFIERS)
    agreement.add_argument("--crops", type=int, default=1000)
    agreement.add_argument("--calibration", default="least-error")
    agreement.set_defaults(measure=_agreement)

    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.measure(Path(folder) / "model.onnx", arguments)


if __name__ == "__main__":
    main()
