"""Recurrent layers against ONNX Runtime, at lengths on either side of each way to run a loop."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import quenchrt

HIDDEN = 5
LAYERS = {
    "both ways": ("LSTM", 'direction="bidirectional"'),
    "backwards": ("LSTM", 'direction="reverse", clip=0.7'),
    "linear reset": ("GRU", 'direction="bidirectional", linear_before_reset=1'),
    "forwards": ("GRU", 'direction="forward"'),
    "unlike ways": ("RNN", 'direction="bidirectional", activations=["Tanh", "Sigmoid"]'),
}


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def layer(name, length):
    kind, attributes = LAYERS[name]
    ways = 2 if "bidirectional" in attributes else 1
    width = HIDDEN * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    rest = ", cell, peepholes" if kind == "LSTM" else ""
    model = parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]> g (float[{length},3,4] x) => (y, h) {{
            y, h = {kind}<hidden_size={HIDDEN}, {attributes}>(x, w, r, b, , first{rest}) }}"""
    )
    shapes = {"w": (width, 4), "r": (width, HIDDEN), "b": (2 * width,), "first": (3, HIDDEN)}
    if rest:
        shapes |= {"cell": (3, HIDDEN), "peepholes": (3 * HIDDEN,)}
    random = np.random.default_rng(0)
    model.graph.initializer.extend(
        numpy_helper.from_array(normal(random, ways, *shape) / 3, name)
        for name, shape in shapes.items()
    )
    return model.SerializeToString()


def assert_matches(model, lengths, device, **options):
    engine = quenchrt.build(model, "fp32", device=device, **options)
    session = onnxruntime.InferenceSession(model)
    for length in lengths:
        feeds = {"x": normal(np.random.default_rng(length), length, 3, 4)}
        for got, expected in zip(engine.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("name", LAYERS)
def test_any_length(name, device):
    assert_matches(layer(name, "t"), (21, 1, 7, 8, 9, 16, 63, 3), device)


@pytest.mark.parametrize("length", [1, 16, 17, 24, 31])
def test_a_fixed_length(length, device):
    assert_matches(layer("both ways", length), [length], device)


@pytest.mark.parametrize("span", [(1, 3, 12), (1, 3, 40), (20, 32, 40)])
def test_a_profile(span, device):
    shapes = {"x": [(length, 3, 4) for length in span]}
    assert_matches(layer("linear reset", "t"), (*span, 50), device, shapes=shapes)
