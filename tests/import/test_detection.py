"""TensorRT's NMS plugins, judged by ONNX Runtime's NonMaxSuppression."""

import numpy as np
import pytest
from small_models import by_onnxruntime, node_model

import quenchrt

EFFICIENT = {
    "score_threshold": 0.25,
    "iou_threshold": 0.45,
    "max_output_boxes": 40,
    "background_class": -1,
    "score_activation": 0,
    "box_coding": 0,
}
BATCHED = {
    "shareLocation": 1,
    "backgroundLabelId": -1,
    "numClasses": 3,
    "topK": 30,
    "keepTopK": 25,
    "scoreThreshold": 0.25,
    "iouThreshold": 0.45,
}


def scene(batch, count, classes, boxes_each=1, spread=100):
    """The second image has few scores above 0.25, and any later one has none."""
    random = np.random.default_rng(count)
    low = random.uniform(0, spread, (batch, count, boxes_each, 2))
    boxes = np.concatenate([low, low + random.uniform(30, 60, low.shape)], -1)
    scores = random.permutation(batch * count * classes).reshape(batch, count, classes)
    heights = np.array([1, 0.26, 0.1][:batch])[:, None, None]
    return np.float32(boxes), np.float32(scores / scores.size * heights)


def only_best(scores, count, axis=None):
    ranks = np.argsort(np.argsort(-scores, axis), axis).reshape(scores.shape)
    return np.where(ranks < count, scores, np.float32(-1))


def survivors(boxes, scores, least, overlap):
    """One image's boxes and classes, best first."""
    feeds = {
        "boxes": np.broadcast_to(boxes, (*scores.shape, 4)).transpose(1, 0, 2).copy(),
        "scores": scores.T[:, None].copy(),
        "most": np.int64([scores.size]),
        "overlap": np.float32([overlap]),
        "least": np.float32([least]),
    }
    label, _, box = by_onnxruntime("NonMaxSuppression", feeds, "i8").T
    order = np.argsort(-scores[box, label], kind="stable")
    return box[order], label[order]


def check(outputs, boxes, scores, found, no_class=0, tolerance=0):
    """`found` has each image's survivors."""
    counts, got_boxes, got_scores, got_classes = outputs.values()
    most = got_scores.shape[1]
    for i, (box, label) in enumerate((box[:most], label[:most]) for box, label in found):
        assert counts[i].item() == len(box)
        rest = (0, most - len(box))
        corners = np.broadcast_to(boxes[i], (*scores[i].shape, 4))[box, label]
        np.testing.assert_array_equal(got_classes[i], np.pad(label, rest, constant_values=no_class))
        np.testing.assert_allclose(got_scores[i], np.pad(scores[i, box, label], rest), tolerance)
        np.testing.assert_allclose(
            got_boxes[i], np.pad(corners, (rest, (0, 0))), 0, 100 * tolerance
        )


def efficient(device, feeds, precision="fp32", dynamic=(), **attributes):
    kind = feeds["boxes"].dtype.str
    outputs = ["i4", kind, kind, "i4"]
    attributes = EFFICIENT | attributes
    model = node_model("EfficientNMS_TRT", feeds, outputs, "TRT", dynamic=dynamic, **attributes)
    return quenchrt.build(model, precision=precision, device=device)


def each_image(boxes, scores):
    return [survivors(b, s, 0.25, 0.45) for b, s in zip(boxes, scores, strict=True)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("boxes_each", [1, 3])
def test_efficient_nms_has_fixed_shapes_and_no_host_step(device, precision, boxes_each):
    boxes, scores = scene(3, 90, 3, boxes_each)
    feeds = {"boxes": boxes, "scores": scores}
    engine = efficient(device, feeds, precision)
    assert [port.shape for port in engine.outputs] == [(3, 1), (3, 40, 4), (3, 40), (3, 40)]
    assert "host" not in {step["kind"] for step in engine.inspect()["steps"]}
    outputs = engine.run(feeds)
    assert 40 == outputs["y0"][0] > outputs["y0"][1] > outputs["y0"][2] == 0
    check(outputs, boxes, scores, each_image(boxes, scores))


def test_any_number_of_images_boxes_and_classes(device):
    boxes, scores = scene(1, 5, 2)
    axes = {"boxes": "bn", "scores": "bnc"}
    engine = efficient(device, {"boxes": boxes[:, :, 0], "scores": scores}, dynamic=axes)
    for sizes in [(2, 77, 5), (1, 1, 1), (3, 6001, 1)]:
        boxes, scores = scene(*sizes)
        outputs = engine.run({"boxes": boxes[:, :, 0], "scores": scores})
        check(outputs, boxes, scores, each_image(boxes, scores))
    nothing = engine.run({"boxes": boxes[:, :0, 0], "scores": scores[:, :0]})
    assert not any(output.any() for output in nothing.values())


def test_only_the_best_5000_are_candidates(device):
    boxes, scores = scene(1, 8400, 4, spread=60)
    feeds = {"boxes": boxes, "scores": scores}
    found = survivors(boxes[0], only_best(scores[0], 5000), 0.25, 0.45)
    assert len(found[0]) < len(survivors(boxes[0], scores[0], 0.25, 0.45)[0]) < 300
    check(efficient(device, feeds, max_output_boxes=300).run(feeds), boxes, scores, [found])


def test_a_background_and_boxes_that_hide_other_classes(device):
    boxes, scores = scene(1, 90, 3)
    feeds = {"boxes": boxes, "scores": scores[..., None]}
    outputs = efficient(device, feeds, background_class=0, class_agnostic=1).run(feeds)
    box, _ = survivors(boxes[0], scores[0, :, 1:].max(1, keepdims=True), 0.25, 0.45)
    check(outputs, boxes, scores, [(box, 1 + scores[0, box, 1:].argmax(1))])


@pytest.mark.parametrize("coding", ["centres", "centres from anchors", "corners from anchors"])
def test_boxes_and_scores_are_decoded(device, coding):
    boxes, scores = scene(2, 60, 3)
    scores += np.float32(1e-3)
    scores *= np.float32(0.99)
    low, high = np.split(boxes[:, :, 0], 2, -1)
    centre, size = (low + high) / 2, high - low
    anchors = np.linspace([1, 2, 10, 20], [40, 30, 50, 45], 60, dtype=np.float32)[None]
    first, second = np.split(anchors, 2, -1)
    coded = {
        "centres": [centre, size],
        "centres from anchors": [(centre - first) / second, np.log(size / second)],
        "corners from anchors": [high - second, low - first],
    }[coding]
    feeds = {"boxes": np.concatenate(coded, -1), "scores": np.log(scores / (1 - scores))}
    if "anchors" in coding:
        feeds["anchors"] = anchors
    engine = efficient(device, feeds, score_activation=1, box_coding=int("centres" in coding))
    check(engine.run(feeds), boxes, scores, each_image(boxes, scores), tolerance=1e-5)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_thresholds_are_inclusive_ties_keep_their_order_and_nan_stays_alone(device, dtype):
    rows = [
        ([0, 0, 2, 2], 0.25),
        ([0, 0, 2, 1], 0.25),  # Overlaps the first by exactly a half.
        ([5, 5, 6, 6], np.nan),
        ([np.nan, 0, 2, 2], 1),
        ([6, 6, 5, 5], 0.5),
        ([5, 5, 6, 6], 0.375),
        ([np.inf, 8, 9, 9], 0.125),
    ]
    boxes, scores = (np.array([part], dtype) for part in zip(*rows, strict=True))
    feeds = {"boxes": boxes, "scores": scores[..., None]}
    outputs = efficient(device, feeds, iou_threshold=0.5).run(feeds)
    check(outputs, boxes[:, :, None], feeds["scores"], [(np.array([3, 4, 0]), np.zeros(3, int))])


@pytest.mark.parametrize(
    ("plugin", "attributes"),
    [
        ("BatchedNMS_TRT", {}),
        ("BatchedNMSDynamic_TRT", {"shareLocation": 0, "backgroundLabelId": 1, "clipBoxes": 0}),
        ("BatchedNMSDynamic_TRT", {"isNormalized": 0, "clipBoxes": 0, "topK": 200}),
    ],
)
def test_batched_nms(device, plugin, attributes):
    attributes = BATCHED | attributes
    boxes, scores = scene(3, 90, 3, 1 if attributes["shareLocation"] else 3)
    # In whole pixels a box includes its far edges.
    in_pixels = "isNormalized" in attributes
    boxes = np.round(boxes / 8) if in_pixels else boxes / 100
    feeds = {"boxes": boxes, "scores": scores}
    axes = {"boxes": "b", "scores": "b"}
    model = node_model(plugin, feeds, ["i4", "f4", "f4", "f4"], dynamic=axes, **attributes)
    outputs = quenchrt.build(model, device=device).run(feeds)
    assert outputs["y0"].shape == ((3, 1) if "Dynamic" in plugin else (3,))

    candidates = only_best(scores, attributes["topK"], 1)
    candidates[..., np.arange(3) == attributes["backgroundLabelId"]] = -1
    found = each_image(boxes + np.float32([0, 0, in_pixels, in_pixels]), candidates)
    check(outputs, boxes.clip(0, 1) if attributes.get("clipBoxes", 1) else boxes, scores, found, -1)


@pytest.mark.parametrize(
    ("shape", "attributes", "message"),
    [
        ((1, 9, 5), {}, "axis 3 of the boxes"),
        ((1, 8, 4), {}, "axis 1 of the boxes"),
        ((1, 9, 2, 4), {}, "broadcast"),
        ((1, 9, 4), {"max_output_boxes": 0}, "max_output_boxes must be positive"),
        ((1, 9, 4), {"iou_threshold": np.nan}, "iou_threshold may not be nan"),
        ((1, 9, 4), {"box_coding": 2}, "box_coding must be 0 or 1"),
    ],
)
def test_mistakes_name_the_node(shape, attributes, message):
    feeds = {"boxes": np.zeros(shape, "f4"), "scores": np.zeros((1, 9, 3), "f4")}
    with pytest.raises(quenchrt.Error, match=f"EfficientNMS_TRT.*{message}"):
        efficient("cpu", feeds, **attributes)
