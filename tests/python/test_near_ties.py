"""`check` and the tolerance tell a near-tie from a wrong selection."""

import numpy as np
import pytest

import quenchrt

ANCHORS, CLASSES = 1500, 8


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def features(images):
    return [{"x": normal(images, images, ANCHORS, 32)}]


# Scores that are right to half precision; and the same, once an offset has cost them their digits.
SOUND = "logits = MatMul(x, to_scores)"
SPOILT = """exact = MatMul(x, to_scores)
    offset = Add(exact, large)
    logits = MatMul(offset, centring)"""

HEADS = {
    "two TopKs": """
        best = ReduceMax<keepdims = 0>(scores, last)
        unused, anchors = TopK(best, k)
        column = Unsqueeze(anchors, last)
        kept = GatherND<batch_dims = 1>(scores, column)
        kept_boxes = GatherND<batch_dims = 1>(boxes, column)
        flat = Flatten(kept)
        top, places = TopK(flat, k)
        rows = Div(places, classes)
        row_column = Unsqueeze(rows, last)
        chosen = GatherND<batch_dims = 1>(kept_boxes, row_column)
        top_column = Unsqueeze(top, last)
        y = Concat<axis = -1>(chosen, top_column)""",
    "the least along an inner axis": """
        unused, anchors = TopK<axis = 1, largest = 0>(scores, k)
        y = Cast<to = 1>(anchors)""",
    "ArgMax": """
        labels = ArgMax<axis = -1, keepdims = 0>(scores)
        y = Cast<to = 1>(labels)""",
    "NMS": """
        by_class = Transpose<perm = [0, 2, 1]>(scores)
        kept = NonMaxSuppression<center_point_box = 1>(boxes, by_class, k, overlap, least)
        places = Gather<axis = 1>(kept, image_and_box)
        y = GatherND(boxes, places)""",
    "NMS and then a TopK of all that it keeps": """
        by_class = Transpose<perm = [0, 2, 1]>(scores)
        kept = NonMaxSuppression<center_point_box = 1>(boxes, by_class, k, overlap)
        kept_scores = GatherND(by_class, kept)
        count = Shape(kept_scores)
        top, order = TopK(kept_scores, count)
        y = Gather(kept, order)""",
}


@pytest.fixture
def detector(write_model):
    # Two classes differ by less than half precision shows, so near-ties are certain.
    to_scores = normal(10, 32, CLASSES) / 8
    to_scores[:, -1] = to_scores[:, 0] * (1 + 3e-4 * normal(12, 32))

    def write(head, logits):
        graph = f"""(float[n,{ANCHORS},32] x) => (y) {{
            {logits}
            scores = Sigmoid(logits)
            raw = MatMul(x, to_boxes)
            units = Sigmoid(raw)
            boxes = Mul(units, extent)
            {head}
        }}"""
        return write_model(
            graph,
            to_scores=to_scores,
            to_boxes=normal(11, 32, 4) / 4,
            extent=np.float32([640, 640, 100, 100]),
            large=np.full(CLASSES, 1000, np.float32),
            centring=np.eye(CLASSES, dtype=np.float32) - 1 / CLASSES,
            last=np.array([-1]),
            k=np.array([100]),
            classes=np.array(CLASSES),
            overlap=np.float32([0.5]),
            least=np.float32([0.75]),
            image_and_box=np.array([0, 2]),
        )

    return write


def raised(engine):
    return {node["tensor"] for node in engine.inspect()["node_precisions"]}


@pytest.mark.parametrize("head", HEADS)
def test_near_ties_are_no_error_and_raise_nothing(detector, head, device):
    path, samples = detector(HEADS[head], SOUND), features(2) + features(1)
    engine = quenchrt.build(path, "fp16", device=device, tolerance=3e-3, samples=samples, effort=0)
    assert not raised(engine)
    report = quenchrt.check(engine, samples)
    assert report.ok
    assert 0 < report.errors["y"] < 3e-3

    y = engine.run(samples[0])["y"]
    exact = quenchrt.build(path, "fp32", device="cpu").run(samples[0])["y"]
    assert y.shape != exact.shape or np.linalg.norm(y - exact) > 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("head", HEADS)
def test_a_wrong_selection_is_reported_and_repaired(detector, head):
    path, samples = detector(HEADS[head], SPOILT), features(1)
    report = quenchrt.check(quenchrt.build(path, "fp16", device="cpu"), samples)
    assert (report.fault.kind, report.fault.node) == ("drift", "logits")
    engine = quenchrt.build(path, "fp16", device="cpu", tolerance=1e-2, samples=samples)
    assert "logits" in raised(engine)
    assert quenchrt.check(engine, samples).ok


def test_wrong_values_are_reported_beside_near_ties(detector):
    head = f"""{SPOILT.replace("logits", "spoilt")}
        unused, anchors = TopK<axis = 1>(scores, k)
        y = GatherElements<axis = 1>(spoilt, anchors)"""
    engine = quenchrt.build(detector(head, SOUND), "fp16", device="cpu")
    assert quenchrt.check(engine, features(1)).fault.node == "spoilt"


def test_the_command_says_what_it_allowed_for(detector, quench):
    path = detector(HEADS["ArgMax"], SOUND)
    text = quench("check", path, "--precision=fp16", "--device=cpu").stdout
    assert "before allowing for near-ties" in text
