"""Pictures as samples, judged by the same pixels as arrays that torchvision prepares."""

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import functional as F

import quenchrt


def convolution(write_model, shape, dtype="float", order="0,1,2,3", channels=3):
    """Its wide second layer is calibrated, and so shows what the first was given."""
    graph = f"""({dtype}[{shape}] x) => (float[n,8,h,w] y) {{
        floats = Cast<to = 1>(x)
        first = Transpose<perm = [{order}]>(floats)
        hidden = Conv(first, a)
        y = Conv(hidden, b)
    }}"""
    random = np.random.default_rng(0)
    sizes = {"a": (32, channels, 1, 1), "b": (8, 32, 1, 1)}
    return write_model(
        graph, **{n: random.standard_normal(s, np.float32) for n, s in sizes.items()}
    )


@pytest.fixture
def photos(tmp_path):
    random, pictures = np.random.default_rng(0), []
    for name in "a.png", "b é.BMP", "cats/c.png":
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        pictures.append(Image.fromarray(random.integers(0, [250, 150, 50], (16, 24, 3), np.uint8)))
        pictures[-1].save(tmp_path / "photos" / name)
    (tmp_path / "photos" / "labels.txt").write_text("cat")
    return pictures


def scale_from(quench, model, samples, *flags):
    cache = samples.with_suffix(".cache")
    quench(
        *("build", model, "--int8", "--device=cpu", "--calibration=min-max", "-o", f"{cache}.plan"),
        *("--samples", samples, "--calibration-cache", cache, *flags),
    )
    _, bits = cache.read_text().splitlines()[1].split(": ")
    return np.frombuffer(bytes.fromhex(bits), ">f4")[0]


def normalized(picture):
    return F.normalize(F.to_tensor(F.center_crop(picture, 16)), [0.5, 0.4, 0.3], [0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("model", "flags", "prepare"),
    [
        ({"shape": "3,3,16,16"}, "--picture-mean .5,.4,.3 --picture-std .2,.3,.4", normalized),
        (
            {"shape": "n,h,w,3", "order": "0,3,1,2"},
            "--picture-channels bgr --picture-range 255 --picture-mean 100",
            lambda picture: np.float32(picture)[..., ::-1] - 100,
        ),
        (
            {"shape": "1,1,h,w", "dtype": "uint8", "channels": 1},
            "--picture-size 8,12",
            lambda picture: F.pil_to_tensor(F.resize(F.to_grayscale(picture), [8, 12])),
        ),
    ],
)
def test_pictures_calibrate_as_arrays_do(
    quench, write_model, tmp_path, photos, model, flags, prepare
):
    path = convolution(write_model, **model)
    np.save(tmp_path / "arrays.npy", np.stack([prepare(picture) for picture in photos]))
    expected = scale_from(quench, path, tmp_path / "arrays.npy")
    got = scale_from(quench, path, tmp_path / "photos", *flags.split())
    assert got == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        ("2,3,h,w", "", "Add --picture-size H,W"),
        ("1,3,16,16", "--picture-size 8,8", r"takes pictures of [16,16]"),
        ("1,3,16,16", "--picture-mean 1,2", "has 2 values"),
        ("1,3,16,16", "--picture-std 0", "must be positive"),
        ("1,3,16,16", "", 'cannot read the picture "'),
    ],
)
def test_what_cannot_be_read_is_refused(
    quench, write_model, tmp_path, photos, shape, flags, message
):
    (tmp_path / "photos" / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    model = convolution(write_model, shape)
    result = quench("check", model, "--samples", tmp_path / "photos", *flags.split(), status=2)
    assert message in result.stderr


def test_the_library_says_where_pictures_are_read(write_model, tmp_path, photos):
    model = convolution(write_model, "1,3,16,16")
    with pytest.raises(quenchrt.Error, match="--samples reads pictures"):
        quenchrt.build(model, "int8", device="cpu", samples=tmp_path / "photos")
