"""One step of a language model through a sequence, in half precision, at batch 1 and 16."""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quenchrt
from bench.measure import call_ms, relative_error

_WIDTH, _HEADS, _KEY_HEADS, _HEAD_SIZE, _HIDDEN, _VOCABULARY = 1024, 16, 8, 128, 3072, 32000
"""Qwen3-0.6B's sizes, with a smaller vocabulary."""
_CACHED = {1: 2047, 16: 1023}
"""By batch size: the tokens in the cache at the last timed step."""
_STEPS = 100
_LARGEST_ERROR = 1e-2


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        queries, keys = _HEADS * _HEAD_SIZE, _KEY_HEADS * _HEAD_SIZE
        sizes = {"q": (_WIDTH, queries), "k": (_WIDTH, keys), "v": (_WIDTH, keys)}
        sizes |= {"o": (queries, _WIDTH), "down": (_HIDDEN, _WIDTH)}
        sizes |= {"gate": (_WIDTH, _HIDDEN), "up": (_WIDTH, _HIDDEN)}
        self.w = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
        self.gains = nn.Parameter(1 + 0.1 * torch.randn(2, _WIDTH))

    def norm(self, x: Tensor, which: int) -> Tensor:
        wide = x.float()
        scaled = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.gains[which] * scaled.to(x.dtype)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        h, half = self.norm(x, 0), _HEAD_SIZE // 2
        q, k, v = (self.w[n](h).view(x.shape[0], 1, -1, _HEAD_SIZE).transpose(1, 2) for n in "qkv")
        q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        sharing = _HEADS // _KEY_HEADS
        keys, values = (t[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2) for t in (k, v))
        attended = F.scaled_dot_product_attention(q, keys, values)
        x = x + self.w["o"](attended.transpose(1, 2).flatten(2))
        h = self.norm(x, 1)
        return x + self.w["down"](F.silu(self.w["gate"](h)) * self.w["up"](h)), k, v


class _Decoder(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer() for _ in range(depth))
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        present = []
        for i, layer in enumerate(self.layers):
            x, *cache = layer(x, cos, sin, *past[2 * i : 2 * i + 2])
            present += cache
        return self.head(x[:, -1]), *present


def _feeds(model: _Decoder, batch: int, cached: int) -> dict[str, Tensor]:
    with model.head.weight.device:
        angles = 6 * torch.rand(1, _HEAD_SIZE)
        feeds = {"x": torch.randn(batch, 1, _WIDTH), "cos": angles.cos(), "sin": angles.sin()}
        for i in range(2 * len(model.layers)):
            feeds[f"past.{i}"] = torch.randn(batch, _KEY_HEADS, cached, _HEAD_SIZE)
    return {name: x.half() for name, x in feeds.items()}


def _export(model: _Decoder, path: Path) -> None:
    feeds = _feeds(model, 2, 3)
    caches = [name for name in feeds if name.startswith("past")]
    torch.onnx.export(
        model,
        tuple(feeds.values()),
        path,
        input_names=list(feeds),
        output_names=["logits", *(name.replace("past", "present") for name in caches)],
        dynamic_axes={"x": {0: "batch"}} | {name: {0: "batch", 2: "cached"} for name in caches},
        opset_version=17,
        dynamo=False,
    )


def _measure(engine: quenchrt.Engine, exact: _Decoder, batch: int, device: str) -> bool:
    """Prints a row, and gives whether the second step, which reads the first's token, is right."""
    feeds = _feeds(exact, batch, _CACHED[batch] - _STEPS - 1)
    token = {name: feeds[name] for name in ("x", "cos", "sin")}
    sequence = engine.sequence()
    sequence.run(feeds)
    _, *present = exact(*(x.float() for x in feeds.values()))
    expected = exact(*(x.float() for x in token.values()), *present)[0]
    error = relative_error([sequence.run(token)["logits"]], [expected])

    step = statistics.median(call_ms(lambda: sequence.run(token), device) for _ in range(_STEPS))
    steps = engine.inspect({name: x.shape for name, x in feeds.items()})["steps"]
    kinds = Counter(entry["kind"] for entry in steps)
    print(f"batch {batch}, {_CACHED[batch]} cached: {step:.3f} ms a step, error {error:.1e}")
    print("  " + ", ".join(f"{count} {kind}" for kind, count in kinds.items()))
    return error <= _LARGEST_ERROR


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=14, help="the number of layers")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    with torch.device(device):
        model = _Decoder(parser.parse_args().depth).half().eval()
    with tempfile.TemporaryDirectory() as folder:
        _export(model, Path(folder, "step.onnx"))
        start = time.perf_counter()
        engine = quenchrt.build(
            Path(folder, "step.onnx"),
            "fp16",
            [
                {"batch": batch, "cached": (cached // 2, cached, 2 * cached)}
                for batch, cached in _CACHED.items()
            ],
            device,
            state={"present.*": "past.*"},
        )
    print(f"built in {time.perf_counter() - start:.1f} s")
    are_right = [_measure(engine, model.float(), batch, device) for batch in _CACHED]
    raise SystemExit(0 if all(are_right) else 1)


if __name__ == "__main__":
    main()
