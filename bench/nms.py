"""Checks and times EfficientNMS_TRT on a GPU, over 8,400 boxes of 80 classes.

The time is that of one run among several that are captured into one CUDA graph.
"""

import statistics
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import parser

import quenchrt

BOXES, CLASSES = 8400, 80
_CANDIDATES = 5000
_IOU_THRESHOLD = 0.45
_RUNS_IN_GRAPH = 20
_RANDOM = np.random.default_rng(0)

Scene = tuple[NDArray[Any], NDArray[Any]]
"""Boxes and scores."""


def _model(threshold: float, wanted: int) -> bytes:
    text = f"""<ir_version: 9, opset_import: ["": 17, "TRT": 1]>
        nms (float[1,{BOXES},4] boxes, float[1,{BOXES},{CLASSES}] scores)
            => (count, corners, best, labels) {{
            count, corners, best, labels = TRT.EfficientNMS_TRT<
                score_threshold = {threshold}, iou_threshold = {_IOU_THRESHOLD},
                max_output_boxes = {wanted}, background_class = -1, score_activation = 0,
                box_coding = 0>(boxes, scores)
        }}"""
    return bytes(parser.parse_model(text).SerializeToString())


def _noise() -> Scene:
    low = _RANDOM.uniform(0, 600, (BOXES, 2))
    boxes = np.hstack([low, low + _RANDOM.uniform(20, 120, (BOXES, 2))])
    return boxes, _RANDOM.random((BOXES, CLASSES))


def _objects(count: int, each: int) -> Scene:
    """As a detector gives: `each` boxes around each object, and a faint background."""
    boxes, scores = _noise()
    scores = scores**40 * 0.002
    for first in _RANDOM.permutation(BOXES // each)[:count] * each:
        boxes[first : first + each] = boxes[first] + _RANDOM.normal(0, 2, (each, 4))
        scores[first : first + each, _RANDOM.integers(CLASSES)] = _RANDOM.uniform(0.2, 0.95, each)
    return boxes, scores


def _one_pile() -> Scene:
    """The worst case, in which every candidate is looked at."""
    boxes = np.array([0, 0, 100, 100]) + _RANDOM.random((BOXES, 4))
    return boxes, _RANDOM.random((BOXES, CLASSES))


def _greedy_nms(scene: Scene, threshold: float, wanted: int) -> list[int]:
    """The positions, among the scores, of the detections."""
    boxes, scores = scene
    order = np.argsort(-scores.ravel(), kind="stable")[:_CANDIDATES]
    order = order[scores.ravel()[order] >= np.float32(threshold)]
    area = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    kept: list[int] = []
    while len(order) and len(kept) < wanted:
        kept.append(int(order[0]))
        a, b = order[0] // CLASSES, order // CLASSES
        sides = np.minimum(boxes[a, 2:], boxes[b, 2:]) - np.maximum(boxes[a, :2], boxes[b, :2])
        shared = np.maximum(sides, 0).prod(1)
        is_apart = shared / (area[a] + area[b] - shared) < np.float32(_IOU_THRESHOLD)
        order = order[is_apart | (order % CLASSES != kept[-1] % CLASSES)]
    return kept


def _microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / _RUNS_IN_GRAPH


def _try(name: str, scene: Scene, threshold: float, wanted: int) -> bool:
    boxes, scores = (array.astype(np.float32) for array in scene)
    feeds = {"boxes": torch.tensor(boxes[None]).cuda(), "scores": torch.tensor(scores[None]).cuda()}
    engine = quenchrt.build(_model(threshold, wanted), device="cuda")
    engine.run(feeds)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_RUNS_IN_GRAPH):
            outputs = engine.run(feeds)
    time = statistics.median(_microseconds(graph) for _ in range(15))

    box, label = np.divmod(_greedy_nms((boxes, scores), threshold, wanted), CLASSES)
    expected: dict[str, NDArray[Any]] = {
        "corners": boxes[box],
        "best": scores[box, label],
        "labels": label,
    }
    count = int(outputs["count"])
    is_right = all(
        np.array_equal(outputs[key][0, :count].cpu(), value) for key, value in expected.items()
    )
    print(f"{name:32} {count:3} kept  {time:6.1f} µs  {'right' if is_right else 'WRONG'}")
    return is_right


def main() -> int:
    results = [
        _try("20 objects", _objects(20, 12), 0.25, 100),
        _try("80 objects", _objects(80, 25), 0.25, 100),
        _try("uniform scores", _noise(), 0.25, 100),
        _try("one pile", _one_pile(), 0.25, 100),
        _try("20 objects, threshold 0.001", _objects(20, 12), 0.001, 300),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
