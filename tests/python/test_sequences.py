"""State that stays on the device, and caches that are updated in place."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from decoders import LIMIT, SPELLINGS, STATE, Decoder

import quenchrt
from quenchrt import tensorrt as trt

ACROSS_A_MOVE = [254, 1, 1, 1, 1]
"""Tokens in each step. A cache has room for 256 at first."""


@cache
def built(spelling, device):
    decoder = Decoder(spelling)
    return decoder, quenchrt.build(decoder.model, "fp32", device=device, state=STATE, effort=0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, strict=True)


def assert_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name])


def follow(sequence, steps):
    for feeds, result, state in steps:
        outputs = sequence.run(feeds)
        assert list(outputs) == ["x2"]
        assert_close(outputs["x2"], result)
        assert_state(sequence.state(), state)


def kinds_of(steps):
    return [step["kind"] for step in steps]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_sequence_gives_what_feeding_the_state_back_does(spelling, device, capfd, monkeypatch):
    monkeypatch.setenv("QUENCH_LOG", "info")
    decoder, engine = built(spelling, device)
    sequence = engine.sequence()
    follow(sequence, decoder.steps(2, ACROSS_A_MOVE))
    sequence.reset()
    assert sequence.state() == {}
    follow(sequence, decoder.steps(1, [1, 1, 7, 1]))
    assert "not tuned" not in capfd.readouterr().err


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_step_does_not_copy_the_cache(spelling):
    decoder, engine = built(spelling, "cpu")
    *_, (_, _, state) = decoder.steps(1, [200])
    step = decoder.feeds(1, 200, 1)
    report = engine.inspect({name: x.shape for name, x in (step | state).items()})
    one_cache = 2 * 200 * 16 * 4
    assert kinds_of(report["steps"]).count("attention") == 2
    assert report["arena_bytes"] < one_cache / 4

    sequence = engine.sequence()
    sequence.run(step | state)
    held = sequence.memory_bytes
    sequence.run(decoder.feeds(1, 201, 1))
    assert sequence.memory_bytes == held <= 4 * one_cache * LIMIT / 200


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_engine_still_runs_on_the_callers_state(spelling, device):
    decoder, engine = built(spelling, device)
    past = decoder.empty_state(2)
    for feeds, result, state in decoder.steps(2, [5, 1, 1]):
        before = {name: x.copy() for name, x in past.items()}
        actual, *present = engine.run(feeds | past).values()
        assert_close(actual, result)
        assert_state(dict(zip(past, present, strict=True)), state)
        assert_state(past, before)
        past = state


def test_many_sequences_take_turns_from_several_threads(device):
    decoder, engine = built("concat", device)
    scripts = [list(decoder.steps(1 + i % 2, [2 + i, 1, 1, 1])) for i in range(8)]
    sequences = [engine.sequence() for _ in scripts]
    with ThreadPoolExecutor(3) as pool:
        for steps in zip(*scripts, strict=True):
            list(pool.map(follow, sequences, ([step] for step in steps)))


def test_takes_tensors_on_the_device_from_any_stream(device):
    decoder, engine = built("concat", device)
    sequence = engine.sequence()
    for feeds, result, _ in decoder.steps(2, ACROSS_A_MOVE):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            tensors = {name: torch.from_numpy(x).to(device) for name, x in feeds.items()}
            target = torch.empty(result.shape, device=device)
            assert sequence.run(tensors, out={"x2": target})["x2"] is target
            assert_close(target.cpu().numpy(), result)


def test_fed_state_replaces_the_sequences_own(device):
    decoder, engine = built("concat", device)
    (_, _, state), (feeds, result, after), *rest = decoder.steps(1, [9, 1, 1])
    sequence = engine.sequence()
    follow(sequence, decoder.steps(2, [3]))
    follow(sequence, [(feeds | state, result, after), *rest])


@pytest.mark.parametrize("spelling", ["concat", "group_query"])
def test_a_step_that_fails_loses_nothing(spelling, device):
    decoder, engine = built(spelling, device)
    sequence = engine.sequence()
    for feeds, result, state in decoder.steps(1, [256, 1, 1]):
        for wrong, message in [
            ({"ids": feeds["ids"] + 50}, "out of range"),
            ({"ids": feeds["ids"].astype(np.int32)}, "Convert it"),
            ({"other": feeds["ids"]}, 'no input "other"'),
        ]:
            with pytest.raises(quenchrt.Error, match=message):
                sequence.run(feeds | wrong)
        follow(sequence, [(feeds, result, state)])
    with pytest.raises(quenchrt.Error, match='input "ids" is missing'):
        sequence.run({})
    with pytest.raises(quenchrt.Error, match="cannot take the input shapes"):
        sequence.run(decoder.feeds(2, 258, 1))


@pytest.mark.parametrize("tokens", [1, 3])
def test_what_follows_a_rows_tokens_in_a_long_cache_reaches_no_result(tokens, device):
    decoder, engine = built("group_query", device)
    (_, _, state), (feeds, result, after) = decoder.steps(1, [6, tokens])
    spare = [(0, 0), (0, 0), (0, 20), (0, 0)]
    roomy = {name: np.pad(x, spare, constant_values=np.nan) for name, x in state.items()}
    sequence = engine.sequence()
    assert_close(sequence.run(feeds | roomy)["x2"], result)
    assert_state({name: x[:, :, : 6 + tokens] for name, x in sequence.state().items()}, after)


def test_a_bad_write_index_leaves_the_cache_as_it_was(device):
    decoder, engine = built("tensor_scatter", device)
    sequence = engine.sequence()
    ((feeds, _, state),) = steps = list(decoder.steps(1, [4]))
    follow(sequence, steps)
    for start in -1, LIMIT - 1:
        with pytest.raises(quenchrt.Error, match="write index"):
            sequence.run(feeds | {"start": np.array([start])})
        assert_state(sequence.state(), state)


def test_a_sequence_may_outgrow_its_profile_and_return():
    decoder = Decoder("concat")
    shapes = {"past": (0, 4, 8), "tokens": (1, 2, 4)}
    engine = quenchrt.build(decoder.model, "fp32", shapes, "cpu", state=STATE)
    follow(engine.sequence(), decoder.steps(1, [1, 5, 1, 3, 1, 1]))


def test_state_of_a_fixed_size_starts_as_zeros(write_model, device):
    path = write_model(
        """(float[n,3] x, float[n,3] h) => (float[n,3] y, float[n,3] next) {
            y = Sub(x, h)
            next = Add(x, h)
        }"""
    )
    sequence = quenchrt.build(path, device=device, state={"next": "h"}, effort=0).sequence()
    assert [[port.name for port in side] for side in (sequence.inputs, sequence.outputs)] == [
        ["x"],
        ["y"],
    ]
    for rows in 2, 5:
        x = np.ones((rows, 3), np.float32)
        for count in range(3):
            assert_close(sequence.run({"x": x})["y"], x - count)
        sequence.reset()


def test_one_cache_for_all_layers_is_appended_to_once_they_have_run(write_model, device):
    path = write_model(
        """(float[1,1,4] x, float[t,2,4] past) => (float[1,1,4] y, float[u,2,4] present) {
            first, second = Split<axis = 1, num_outputs = 2>(past)
            all_first = Concat<axis = 0>(first, x)
            h = ReduceSum(all_first, axes)
            all_second = Concat<axis = 0>(second, h)
            y = ReduceSum(all_second, axes)
            present = Concat<axis = 1>(all_first, all_second)
        }""",
        axes=np.array([0]),
    )
    sequence = quenchrt.build(path, device=device, state={"present": "past"}, effort=0).sequence()
    xs = np.arange(20, dtype=np.float32).reshape(5, 1, 1, 4)
    assert_close(np.stack([sequence.run({"x": x})["y"] for x in xs]), xs.cumsum(0).cumsum(0))


def test_a_plan_keeps_the_state(quench, tmp_path):
    decoder = Decoder("concat")
    (tmp_path / "model.onnx").write_bytes(decoder.model)
    flags = "--state", "present.*=past.*", "--shape", "batch=1..2..4", "--device", "cpu", "--fp32"
    quench("build", tmp_path / "model.onnx", "-o", tmp_path / "model.plan", *flags)
    engine = quenchrt.load(tmp_path / "model.plan", "cpu")
    assert engine.state == {f"present.{name}": f"past.{name}" for name in decoder.caches}
    follow(engine.sequence(), decoder.steps(2, [3, 1]))
    report = json.loads(quench("inspect", tmp_path / "model.onnx", "--json", *flags).stdout)
    assert report["state"] == engine.state
    assert report["inputs"][0]["at"] == [2, 1]


@pytest.mark.parametrize("spelling", ["concat", "group_query"])
def test_check_judges_an_engine_with_state(spelling):
    decoder, engine = built(spelling, "cpu")
    *_, (_, _, state) = decoder.steps(1, [9])
    assert quenchrt.check(engine, [decoder.feeds(1, 9, 1) | state]).ok


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"past.*": "present.*"}, 'no output matches "past.*"'),
        ({"present.*": "cache.*"}, '"cache.0.key", which is not an input'),
        ({"present.*.*": "past.*"}, "equally many stars"),
        ({"present.0.key": "past.0.key", "present.1.key": "past.0.key"}, "in two pairs"),
        ({"x2": "ids"}, 'cannot be the state for input "ids"'),
        (["present.*"], "must map outputs to inputs"),
        (None, "has no state"),
    ],
)
def test_refuses_state_that_does_not_fit(state, message):
    with pytest.raises(quenchrt.Error, match=re.escape(message)):
        quenchrt.build(Decoder("concat").model, device="cpu", state=state).sequence()


@pytest.mark.parametrize("spelling", ["concat", "group_query"])
def test_a_decoder_without_state_or_profile_is_tuned_for_both_phases(spelling, tmp_path):
    decoder = Decoder(spelling)
    engine = quenchrt.build(decoder.model, "fp32", device="cpu", dump=tmp_path)
    past = decoder.empty_state(1)
    for feeds, result, state in decoder.steps(1, [5, 1, 1]):
        assert_close(engine.run(feeds | past)["x2"], result)
        past = state
    assert sorted(path.name for path in tmp_path.iterdir()) == ["profile-0", "profile-1"]
    assert engine.inspect()["profiles"] == []


def test_a_message_names_one_of_many_equal_shapes():
    decoder, engine = built("concat", "cpu")
    with pytest.raises(quenchrt.Error, match=r"past.0.key=\[1,2,0,16\] and 3 more of that shape:"):
        engine.run(decoder.feeds(2, 0, 1) | decoder.empty_state(1))


def test_tensorrts_caller_may_bind_one_address_for_a_fixed_cache(device, auto_device):
    decoder = Decoder("tensor_scatter")
    builder = trt.Builder(trt.Logger())
    network, config = builder.create_network(), builder.create_builder_config()
    assert trt.OnnxParser(network, trt.Logger()).parse(decoder.model)
    config.clear_flag(trt.BuilderFlag.TF32)
    config.builder_optimization_level = 0
    profile = builder.create_optimization_profile()
    for name, x in (decoder.feeds(2, 0, 1) | decoder.empty_state(2)).items():
        profile.set_shape(name, x.shape, x.shape, x.shape)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    context = trt.Runtime(trt.Logger()).deserialize_cuda_engine(plan).create_execution_context()

    caches = {name: torch.from_numpy(x).to(device) for name, x in decoder.empty_state(2).items()}
    y = torch.empty(2, 1, 32, device=device)
    for feeds, result, state in decoder.steps(2, [1, 1, 1]):
        tensors = {name: torch.from_numpy(x).to(device) for name, x in feeds.items()} | caches
        tensors |= {name.replace("past", "present"): x for name, x in caches.items()} | {"x2": y}
        for name, x in tensors.items():
            context.set_tensor_address(name, x.data_ptr())
        assert context.execute_async_v3(0)
        assert_close(y.cpu().numpy(), result)
        assert_state({name: x.cpu().numpy() for name, x in caches.items()}, state)


@pytest.mark.parametrize("reads_old", [False, True])
def test_a_scatter_onto_its_own_input_is_right_whoever_reads_that(write_model, device, reads_old):
    path = write_model(
        f"""(float[6,4] cache, int64[2,1] at, float[2,4] new) => (float[6,4] out, float[6,4] y) {{
            out = ScatterND(cache, at, new)
            y = Add(out, {"cache" if reads_old else "out"})
        }}"""
    )
    engine = quenchrt.build(path, device=device, effort=0)
    old = torch.arange(24.0, device=device).reshape(6, 4)
    feeds = {"cache": old.clone(), "at": torch.tensor([[4], [1]], device=device), "new": -old[:2]}
    expected = old.index_put((feeds["at"][:, 0],), feeds["new"])
    for out in None, {"out": feeds["cache"]}:
        outputs = engine.run(feeds, out=out)
        assert torch.equal(outputs["out"], expected)
        assert torch.equal(outputs["y"], expected + (old if reads_old else expected))


def test_a_cache_at_one_address_is_written_only_where_it_changes(write_model, tmp_path):
    path = write_model(
        """(float[4,65536] cache, int64[1,1] at, float[1,65536] new) => (float[4,65536] out) {
            out = ScatterND(cache, at, new)
        }"""
    )
    file = np.memmap(tmp_path / "cache", np.float32, "w+", shape=(4, 65536))
    cache = np.memmap(tmp_path / "cache", np.float32, "c", shape=file.shape)
    feeds = {"cache": cache, "at": np.array([[2]]), "new": np.ones((1, 65536), np.float32)}
    quenchrt.build(path, device="cpu").run(feeds, out={"out": cache})
    file[:] = 7  # A private mapping shows this only in the pages that nothing has written.
    assert cache[:, 0].tolist() == [7, 7, 1, 7]


ON_THE_NULL_DRIVER = """
import json, sys, quenchrt
from decoders import STATE, Decoder
decoder = Decoder(sys.argv[1])
engine = quenchrt.build(decoder.model, "fp16", {"tokens": 1}, state=STATE, effort=0)
sequence = engine.sequence()
((_, _, state),) = decoder.steps(2, [255])
sequence.run(decoder.feeds(2, 255, 1) | state)
sequence.run(decoder.feeds(2, 256, 1))
kept = all((x[:, :, :255] == state[name][:, :, :255]).all() for name, x in sequence.state().items())
json.dump([kept, engine.inspect()["steps"]], sys.stdout)
"""


@pytest.mark.parametrize("spelling", ["concat", "tensor_scatter", "group_query"])
def test_on_a_gpu_attention_is_fused_and_the_cache_survives_a_move(spelling, null_driver, request):
    command = [sys.executable, "-c", ON_THE_NULL_DRIVER, spelling]
    result = subprocess.run(
        command, env=null_driver, cwd=request.path.parent, capture_output=True, text=True
    )
    assert result.returncode == 0 and "null driver:" not in result.stderr, result.stderr
    kept, steps = json.loads(result.stdout)
    assert kept
    assert kinds_of(steps).count("attention") == 2
    assert kinds_of(steps).count("scatter") == (0 if spelling == "concat" else 4)
