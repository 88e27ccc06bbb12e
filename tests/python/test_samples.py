"""Samples as NumPy saves them."""

import numpy as np
import pytest
import torch

import quenchrt

X = np.random.default_rng(0).integers(-99, 99, (2, 8)).astype(np.float32) / 8
IDS = np.array([3, 1])


@pytest.fixture
def one_input(write_model):
    graph = "(float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }"
    return write_model(graph, w=np.random.default_rng(1).random((8, 8), np.float32))


@pytest.fixture
def two_inputs(write_model):
    graph = """(float[n,8] x, int64[n] ids) => (float[n,8] y) {
        rows = Gather(w, ids)
        sums = Add(x, rows)
        y = MatMul(sums, w)
    }"""
    return write_model(graph, w=np.random.default_rng(1).random((8, 8), np.float32))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my samples é").mkdir()
    return tmp_path / "my samples é"


def calibrated(model, samples):
    """The plan, whose scales show what was read."""
    return quenchrt.build(model, "int8", device="cpu", samples=samples).serialize()


@pytest.mark.parametrize(
    "save",
    [
        lambda to: np.save(to / "a.npy", X),
        lambda to: np.save(to / "a.npy", np.asfortranarray(X).astype(">f8")),
        lambda to: np.save(to / "a.npy", X.astype(np.float16)),
        lambda to: np.savez(to / "a.npz", X),
        lambda to: np.savez_compressed(to / "a.npz", x=X.astype(">f4"), labels=IDS),
        lambda to: (np.save(to / "x.npy", X), np.save(to / "labels.npy", IDS)),
    ],
)
def test_one_input_in_any_form(one_input, folder, save):
    save(folder)
    (folder / "README.txt").write_text("notes")
    (folder / "._a.npy").write_bytes(b"left by an archiver")
    assert calibrated(one_input, folder) == calibrated(one_input, [{"x": X}])


def test_several_inputs_in_any_form(two_inputs, folder):
    expected = calibrated(two_inputs, [{"x": X, "ids": IDS}])
    np.savez(folder / "a.npz", ids=IDS.astype(np.int32), x=X)
    assert calibrated(two_inputs, folder) == expected
    (folder / "a.npz").unlink()
    (folder / "first").mkdir()
    np.save(folder / "first/x.npy", X)
    np.save(folder / "first/ids.npy", IDS)
    assert calibrated(two_inputs, folder) == calibrated(two_inputs, folder / "first") == expected
    assert calibrated(two_inputs, iter([{"x": torch.tensor(X), "ids": IDS}])) == expected


def test_a_stack_is_cut_into_the_models_batches(one_input):
    stack = np.concatenate([X, 3 * X])
    assert calibrated(one_input, [stack]) == calibrated(one_input, [X, 3 * X])
    assert calibrated(one_input, [stack]) != calibrated(one_input, [X])


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"x": X[:, :5], "ids": IDS}, r'"x" has the shape \[2,5\], but the model takes \[n,8\]'),
        ({"x": X}, r'"ids" is missing. It has \[x\]'),
        ({"x": X, "ids": IDS / 2}, '"ids" is float64, but the model takes int64'),
        ({"x": X, "ids": np.arange(3)}, "cannot take the input shapes"),
        ({"x": np.array([None]), "ids": IDS}, 'its array "x".*not booleans'),
    ],
)
def test_a_sample_that_does_not_fit_is_named(two_inputs, folder, arrays, reason):
    np.savez(folder / "a.npz", x=X, ids=IDS)
    np.savez(folder / "b.npz", **arrays)
    with pytest.raises(quenchrt.Error, match=rf"b\.npz.*{reason}"):
        calibrated(two_inputs, folder)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused_or_read_whole(one_input, folder, save):
    save(folder / "a.npz", x=X)
    whole, expected = (folder / "a.npz").read_bytes(), calibrated(one_input, [X])
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]:
            (folder / "a.npz").write_bytes(damaged)
            try:
                assert calibrated(one_input, folder) == expected
            except quenchrt.Error as error:
                assert "a.npz" in str(error)


@pytest.mark.parametrize(
    "other", [np.array(["cat.jpg"]), np.array([b"cat"]), np.array([{"label": 1}, None])]
)
def test_arrays_without_an_input_may_hold_anything(two_inputs, folder, other):
    expected = calibrated(two_inputs, [{"x": X, "ids": IDS}])
    assert calibrated(two_inputs, [{"x": X, "ids": IDS, "names": other}]) == expected
    np.savez_compressed(folder / "a.npz", X, IDS, other, phases=np.ones(2, complex))
    np.save(folder / "names.npy", other)
    assert calibrated(two_inputs, folder) == expected
    (folder / "a.npz").unlink()
    for name, array in {"x": X, "ids": IDS, "names": other}.items():
        np.save(folder / f"{name}.npy", array)
    assert calibrated(two_inputs, folder) == expected


def test_a_file_of_names_is_no_sample(one_input, folder):
    np.save(folder / "a.npy", X)
    np.save(folder / "names.npy", np.array(["cat.jpg"]))
    assert calibrated(one_input, folder) == calibrated(one_input, [X])


def test_an_empty_folder_is_refused(one_input, folder):
    with pytest.raises(quenchrt.Error, match=r"no \.npy or \.npz file"):
        calibrated(one_input, folder)
