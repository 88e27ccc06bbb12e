"""DFT and STFT of any length, against NumPy."""

import numpy as np
import pytest
from small_models import normal, to_model

import quenchrt

LENGTHS = [1, 2, 127, 129, 400, 1009, 2 * 131, 8192, 20011]


def to_complex(x):
    return np.float64(x) @ np.array([1, 1j])[: x.shape[-1]]


def assert_close(got, expected):
    assert got.shape[:-1] == expected.shape
    assert np.linalg.norm(to_complex(got) - expected) <= 2e-6 * np.linalg.norm(expected)


def check_lengths(attributes, parts, transform, lengths, is_dynamic, device):
    engines = {}
    for length in lengths:
        declared = "n" if is_dynamic else length
        if declared not in engines:
            graph = f"(float[b,{declared},{parts}] x) => (y) {{ y = DFT<{attributes}>(x) }}"
            engines[declared] = quenchrt.build(to_model(graph), "fp16", device=device, effort=0)
        x = normal(2, length, parts)
        assert_close(engines[declared].run({"x": x})["y"], transform(to_complex(x)))


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("attributes", "parts", "transform"),
    [
        ("inverse=0", 2, np.fft.fft),
        ("inverse=1", 2, np.fft.ifft),
        ("onesided=1", 1, lambda x: np.fft.rfft(x.real)),
    ],
)
def test_transforms_keep_float32(attributes, parts, transform, is_dynamic, device):
    check_lengths(attributes, parts, transform, LENGTHS, is_dynamic, device)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_real_signal_is_recovered(is_dynamic, device):
    check_lengths("inverse=1, onesided=1", 2, np.fft.irfft, [5, 201, 1010], is_dynamic, device)


def test_the_length_may_be_an_input(device):
    model = to_model("(float[300,3,1] x, int64 n) => (y) { y = DFT<axis=0>(x, n) }")
    engine = quenchrt.build(model, device=device, effort=0)
    x = normal(300, 3, 1)
    for length in 7, 300, 1031:
        expected = np.fft.fft(to_complex(x), length, axis=0)
        assert_close(engine.run({"x": x, "n": np.array(length)})["y"], expected)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize("length", [64, 400, 4096])
def test_frames_keep_float32(length, precision, device):
    window = np.hanning(length).astype(np.float32)
    model = to_model(
        "(float[1,n,1] x) => (y) { y = STFT(x, hop, window) }", hop=length // 2, window=window
    )
    x = normal(1, 3 * length, 1)
    frames = np.lib.stride_tricks.sliding_window_view(np.float64(x.ravel()), length)[:: length // 2]
    y = quenchrt.build(model, precision, device=device, effort=0).run({"x": x})["y"]
    assert_close(y, np.fft.rfft(frames * window)[None])


@pytest.mark.parametrize("declared", ["n", 10007])
def test_the_cost_is_far_below_quadratic(declared):
    model = to_model(f"(float[1,{declared},2] x) => (y) {{ y = DFT(x) }}")
    steps = quenchrt.build(model, device="cpu").profile({"x": normal(1, 10007, 2)})
    assert 0 < sum(step["operations"] for step in steps) < 10007**2
