"""Thirty models of timm, torchvision, transformers and diffusers, through both PyTorch forms.

Each has random weights and runs in FP16. For `quenchrt.compile` and for `torch.compile`, a row
gives the error against eager float32, the number of engines, and the time beside `engine.run` on
the model's ONNX file: of one call that is waited for, and of each of many calls in a row. The last
column is Dynamo's own time for a call, with a backend that does nothing.
"""

import argparse
import copy
import gc
import logging
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import quenchrt
from bench.measure import relative_error, synchronize

_FORMS = ("compile", "backend")
_ROUNDS = 7

Case = tuple[nn.Module, dict[str, Tensor]]


def _timm(name: str, batch: int, **options: Any) -> Case:
    model = import_module("timm").create_model(name, **options)
    return model, {"x": torch.randn(batch, 3, 224, 224)}


def _torchvision(name: str, batch: int, **options: Any) -> Case:
    model = import_module("torchvision.models").get_model(name, **options)
    shape = (3, 8, 112, 112) if name == "r3d_18" else (3, 224, 224)
    return model, {"input" if name.startswith("lraspp") else "x": torch.randn(batch, *shape)}


def _transformers(name: str, batch: int, **options: Any) -> Case:
    library = import_module("transformers")
    model = library.AutoModel.from_config(library.AutoConfig.for_model(name, **options))
    ids = torch.randint(5, 1000, (batch, 128))
    mask = torch.arange(128) < torch.randint(64, 129, (batch, 1))
    inputs = {
        "input_ids": {"input_ids": ids, "attention_mask": mask.long()},
        "pixel_values": {"pixel_values": torch.randn(batch, 3, 224, 224)},
        "input_features": {"input_features": torch.randn(batch, 80, 3000)},
    }[model.main_input_name]
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :8].clone()
    return model, inputs


def _diffusers(name: str, batch: int, **options: Any) -> Case:
    model = getattr(import_module("diffusers"), name)(**options)
    sample = torch.randn(batch, model.config.in_channels, 32, 32)
    steps = torch.randint(1000, (batch,))
    noisy = {"sample": sample, "timestep": steps}
    return model, {
        "UNet2DModel": noisy,
        "UNet2DConditionModel": {**noisy, "encoder_hidden_states": torch.randn(batch, 77, 256)},
        "AutoencoderKL": {"sample": sample},
        "DiTTransformer2DModel": {
            "hidden_states": sample,
            "timestep": steps,
            "class_labels": steps,
        },
    }[name]


def _blocks(*kinds: str, **more: Any) -> dict[str, Any]:
    """Of a UNet or an autoencoder, with a "{}" in each kind for its direction."""
    return {
        "down_block_types": [kind.format("Down", "Encoder") for kind in kinds],
        "up_block_types": [kind.format("Up", "Decoder") for kind in reversed(kinds)],
        "block_out_channels": (64, 128),
        "layers_per_block": 1,
        **more,
    }


_ENCODER = {"num_hidden_layers": 3}
_NARROW = {**_ENCODER, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_MODELS: dict[str, tuple[Callable[..., Case], dict[str, Any]]] = {
    "UNet2DConditionModel": (
        _diffusers,
        _blocks("{}Block2D", "CrossAttn{}Block2D", cross_attention_dim=256, attention_head_dim=2),
    ),
    "UNet2DModel": (_diffusers, _blocks("{}Block2D", "Attn{}Block2D", attention_head_dim=64)),
    "AutoencoderKL": (_diffusers, _blocks("{}{}Block2D", "{}{}Block2D")),
    "DiTTransformer2DModel": (_diffusers, {"num_layers": 2}),
    "t5": (_transformers, {"num_layers": 2, "num_decoder_layers": 2}),
    "whisper": (_transformers, {"encoder_layers": 2, "decoder_layers": 2}),
    "llama": (_transformers, {**_NARROW, "num_key_value_heads": 2}),
    "gpt2": (_transformers, {"n_layer": 3}),
    "bert": (_transformers, _ENCODER),
    "roberta": (_transformers, _ENCODER),
    "distilbert": (_transformers, {"n_layers": 3}),
    "albert": (_transformers, _NARROW),
    "dinov2": (_transformers, _ENCODER),
    "clip_vision_model": (_transformers, _ENCODER),
    "swin_tiny_patch4_window7_224": (_timm, {"depths": (2, 1, 2, 1)}),
    "efficientnet_b0": (_timm, {}),
    "mobilenetv3_small_100": (_timm, {}),
    "regnety_002": (_timm, {}),
    "convnext_tiny": (_timm, {"depths": (1, 1, 3, 1), "ls_init_value": 0.5}),
    "poolformer_s12": (_timm, {}),
    "resnet18": (_timm, {}),
    "vit_small_patch16_224": (_timm, {"depth": 4}),
    "eva02_tiny_patch14_224": (_timm, {"depth": 4}),
    "mixer_s32_224": (_timm, {}),
    "resnet50": (_torchvision, {}),
    "lraspp_mobilenet_v3_large": (_torchvision, {"weights_backbone": None}),
    "mobilenet_v2": (_torchvision, {}),
    "shufflenet_v2_x1_0": (_torchvision, {}),
    "squeezenet1_1": (_torchvision, {}),
    "r3d_18": (_torchvision, {}),
}


def _make(name: str, batch: int, device: str) -> Case:
    """Fills layers that start at zero and fits the batch norms, so that outputs mean something."""
    torch.manual_seed(0)
    make, options = _MODELS[name]
    model, inputs = make(name, batch, **options)
    model, inputs = model.to(device), {key: x.to(device) for key, x in inputs.items()}
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    if norms := [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.momentum = 1.0
            norm.weight.fill_(0.5)
            norm.bias.fill_(0.5)
        model.train()(**inputs)
    return model.eval(), inputs


def _tensors(value: Any) -> list[Tensor]:
    """Those of a result, which may hold a cache of keys and values."""
    if isinstance(value, Tensor):
        return [value] if value.numel() and value.is_floating_point() else []
    if isinstance(value, dict):
        value = list(value.values())
    elif type(value).__module__ == "transformers.cache_utils":
        value = [item for _, item in sorted(vars(value).items())]
    return [t for item in value for t in _tensors(item)] if isinstance(value, list | tuple) else []


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return _tensors(self.model(**dict(zip(self.names, inputs, strict=True))))


def _from_onnx_file(case: Case, settings: dict[str, Any], device: str) -> Callable[[], object]:
    # The exporter keeps NumPy views of the weights, which the forms would have to watch.
    model, inputs = copy.deepcopy(case)
    with TemporaryDirectory() as folder:
        path, flat = Path(folder, "model.onnx"), _Flat(model, list(inputs)).eval()
        torch.onnx.export(flat, (list(inputs.values()),), path, verbose=False)
        engine = quenchrt.build(path, device=device, **settings)
    feeds = {port.name: x for port, x in zip(engine.inputs, inputs.values(), strict=True)}
    return partial(engine.run, feeds)


def _idle_backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
    results = graph(*inputs)
    return lambda *inputs: results


@dataclass
class Row:
    half_error: float = 0
    """PyTorch's own, in FP16."""
    errors: dict[str, float] = field(default_factory=dict)
    engines: dict[str, int] = field(default_factory=dict)
    notes: list[tuple[str, str]] = field(default_factory=list)
    """Failures, warnings and graph breaks, each with its form."""
    waited: dict[str, float] = field(default_factory=dict)
    in_a_row: dict[str, float] = field(default_factory=dict)

    def is_right(self, form: str) -> bool:
        return self.errors.get(form, 1) <= min(1.5 * self.half_error, 3e-2)

    def is_one_engine(self, form: str) -> bool:
        return self.engines.get(form) == 1 and form not in dict(self.notes)


def _keeps_up(times: dict[str, float], form: str) -> bool:
    return form in times and "onnx" in times and times[form] <= 1.05 * times["onnx"] + 20


class _Messages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


def _compile(name: str, options: argparse.Namespace) -> tuple[Row, dict[str, Callable[[], object]]]:
    model, inputs = case = _make(name, options.batch, options.device)
    expected = model(**inputs)
    halves = {key: x.half() if x.is_floating_point() else x for key, x in inputs.items()}
    row = Row(relative_error(_tensors(copy.deepcopy(model).half()(**halves)), _tensors(expected)))

    settings = {"precision": "fp16", "effort": options.effort}
    forms: dict[str, Callable[[], Any]] = {
        "compile": lambda: quenchrt.compile(model, inputs, **settings),
        "backend": lambda: torch.compile(model, backend="quench", options=settings),
    }
    log = logging.getLogger("quenchrt")
    log.setLevel(logging.INFO)
    calls: dict[str, Callable[[], object]] = {}
    for form in *_FORMS, "onnx":
        log.handlers = [messages := _Messages()]
        try:
            if form == "onnx":
                calls[form] = _from_onnx_file(case, settings, options.device)
                continue
            call = partial(forms[form](), **inputs)
            results = [call(), call()]
            if type(results[0]) is not type(expected):
                raise TypeError(f"the result is a {type(results[0])}")
            row.errors[form] = max(relative_error(_tensors(r), _tensors(expected)) for r in results)
            calls[form] = call
        except Exception as failure:
            row.notes.append((form, repr(failure)))
        row.engines[form] = sum("is compiling" in r.getMessage() for r in messages.records)
        row.notes += [(form, r.getMessage()) for r in messages.records if r.levelno > logging.INFO]
    row.notes += [("backend", reason) for reason in torch._dynamo.utils.counters["graph_break"]]
    if "backend" in calls:
        calls["floor"] = partial(torch.compile(model, backend=_idle_backend), **inputs)
    return row, calls


def _microseconds(
    calls: dict[str, Callable[[], object]], device: str, in_a_row: int
) -> dict[str, float]:
    """The forms take turns, so that a change of the GPU's clock meets them alike."""
    times: dict[str, list[float]] = {form: [] for form in calls}
    for _ in range(_ROUNDS if device == "cuda" else 1):
        for form, call in calls.items():
            call()
            for _ in range(max(4 // in_a_row, 1)):
                synchronize(device)
                start = time.perf_counter()
                for _ in range(in_a_row):
                    call()
                synchronize(device)
                times[form].append(1e6 * (time.perf_counter() - start) / in_a_row)
    return {form: statistics.median(each) for form, each in times.items()}


def _work(name: str, options: argparse.Namespace, parent: Connection) -> None:
    """Compiles, and then waits for its turn to be timed."""
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        row, calls = _compile(name, options)
        for call in calls.values():
            call()
        gc.collect()
        parent.send(row)
        parent.recv()
        row.waited = _microseconds(calls, options.device, 1)
        row.in_a_row = _microseconds(calls, options.device, options.burst)
    parent.send(row)
    parent.recv()  # Leaving the GPU would disturb the next model's times.


def _rows(options: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    """No model is timed until all are compiled, and then one at a time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "onnxscript.function_libs.torch_lib.ops"])
    pending, end = list(options.names), time.monotonic() + options.timeout
    compiling: dict[Any, tuple[str, Any]] = {}
    ready: dict[str, Connection] = {}
    while (pending or compiling) and time.monotonic() < end:
        while pending and len(compiling) < options.jobs:
            ours, theirs = context.Pipe()
            name = pending.pop(0)
            worker = context.Process(target=_work, args=(name, options, theirs), daemon=True)
            worker.start()
            theirs.close()
            compiling[ours] = name, worker
        for pipe in wait(compiling, end - time.monotonic()):
            assert isinstance(pipe, Connection)
            ready[compiling.pop(pipe)[0]] = pipe
    for _, worker in compiling.values():
        worker.kill()
        worker.join()

    for name in options.names:
        try:
            ready[name].recv()
            ready[name].send("go")
            row = ready[name].recv()
        except (KeyError, EOFError, OSError):
            row = Row(notes=[("process", "crashed" if name in ready else "ran out of time")])
        yield name, row
    for pipe in ready.values():
        with suppress(OSError):
            pipe.send("end")
    for child in multiprocessing.active_children():
        child.join()


def _line(name: str, row: Row) -> str:
    cells = [f"{name[:22]:22} {row.half_error:7.1e}"]
    for form in _FORMS:
        cells.append(f"{row.errors.get(form, float('nan')):7.1e}{' !'[not row.is_right(form)]}")
    cells.append("/".join(str(row.engines.get(form, 0)) for form in _FORMS))
    for times in row.waited, row.in_a_row:
        cells.append(f"| {times.get('onnx', 0):6.0f}")
        cells += [f"{times.get(f, 0):6.0f}{' !'[not _keeps_up(times, f)]}" for f in _FORMS]
    cells.append(f"| {row.in_a_row.get('floor', 0):6.0f}")
    notes = [f"\n    {form}: {' '.join(note.split())[:200]}" for form, note in row.notes[:3]]
    return " ".join(cells) + "".join(notes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(_MODELS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--burst", type=int, default=20, help="how many calls are in a row")
    parser.add_argument("--effort", type=int, default=0, help="above 0, give --jobs 1 too")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="models compiled at once")
    parser.add_argument("--timeout", type=float, default=1800, help="for compiling them all")
    options = parser.parse_args()
    if unknown := set(options.names) - set(_MODELS):
        parser.error(f"there is no model {min(unknown)}")
    options.names = options.names or list(_MODELS)

    print(
        f"{'':23}{'Errors':22}{'Engines':8}{'| One call, us':25}{'| Calls in a row, us':25}| Dynamo"
    )
    print(f"{'':23}torch   compile  backend      " + "|   onnx compile backend " * 2, flush=True)
    rows = []
    for name, row in _rows(options):
        print(_line(name, row), flush=True)
        rows.append(row)
    for form in _FORMS:
        print(
            f"{form}: of {len(rows)}, {sum(row.is_right(form) for row in rows)} are right and "
            f"{sum(row.is_one_engine(form) for row in rows)} are one engine. Within 5% and 20 us: "
            f"{sum(_keeps_up(row.waited, form) for row in rows)} in one call, "
            f"{sum(_keeps_up(row.in_a_row, form) for row in rows)} in calls in a row"
        )
    return int(not all(row.is_right(form) for row in rows for form in _FORMS))


if __name__ == "__main__":
    sys.exit(main())
