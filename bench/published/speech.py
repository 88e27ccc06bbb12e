"""Text to speech. These are published as ONNX files, and run as downloaded."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from bench.published.case import Case, Feeds, Source

LENGTHS = (31, 9, 70)


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def piper(_source: Source) -> Case:
    path = _download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    random = np.random.default_rng(0)
    runs: list[Feeds] = [
        {
            "input": random.integers(14, 60, (1, length)),
            "input_lengths": np.array([length]),
            "scales": np.array([0, 1, 0], np.float32),  # Noise, length, and noise on durations.
        }
        for length in LENGTHS
    ]
    return Case(path, runs, 1e-3)


def kokoro(_source: Source) -> Case:
    """Only the waveform's form counts: see `kokoro_given_phase`."""
    path = _download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    random = np.random.default_rng(0)
    runs: list[Feeds] = [
        {
            "input_ids": np.pad(random.integers(43, 69, (1, length)), ((0, 0), (1, 1))),
            "style": random.standard_normal((1, 256), np.float32) / 10,
            "speed": np.array([1], np.float32),
        }
        for length in LENGTHS[:2]
    ]
    return Case(path, runs, None)


def kokoro_given_phase(source: Source) -> Case:
    """Kokoro's vocoder takes the phase of a spectrum whose upper bins hold only rounding noise.

    So no two runtimes agree on the waveform, nor do ONNX Runtime's own optimisation levels. This
    compares that spectrum, and then the waveform with the phase as an input.
    """
    spectrum = "/decoder/decoder/generator/STFT_output_0"
    phase = "/decoder/decoder/generator/Where_1_output_0"
    whole = kokoro(source)
    model = onnx.load(whole.path)
    graph = model.graph
    graph.output.append(onnx.ValueInfoProto(name=phase))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    runs = [feeds | {phase: session.run([phase], feeds)[0]} for feeds in whole.runs]

    graph.output[-1].name = spectrum
    graph.node.remove(next(node for node in graph.node if phase in node.output))
    graph.input.append(
        onnx.helper.make_tensor_value_info(phase, onnx.TensorProto.FLOAT, [1, 11, "frames"])
    )
    onnx.save(model, source.path)
    # The source's angles are sums of thousands of float32 steps.
    return Case(source.path, runs, 1e-2)
