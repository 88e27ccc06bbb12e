"""PyTorch's side: the exact answers, its own FP16 error, and its speed eager and compiled."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.measure import median_ms, relative_error, synchronize
from bench.models import WORKLOADS
from bench.workload import Feeds, Sizes, Workload

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Reference(NamedTuple):
    outputs: list[Tensor]
    """From float32 with TF32 off."""
    half_error: float


def references(workload: Workload, sweep: Iterable[Sizes], device: str) -> Iterator[Reference]:
    _allow_tf32(False)
    exact = workload.module().to(device).float()
    half = copy.deepcopy(exact).half()
    for sizes in sweep:
        feeds = {name: feed.to(device) for name, feed in workload.feeds(sizes).items()}
        outputs = _run(exact, workload.converted(feeds, torch.float32))
        half_error = relative_error(_run(half, workload.converted(feeds, torch.float16)), outputs)
        yield Reference([output.cpu() for output in outputs], half_error)


def exact_outputs(workload: Workload, module: nn.Module, feeds: Feeds) -> list[Tensor]:
    """As in a Reference, for a module with weights of its own. It becomes float32."""
    _allow_tf32(False)
    return list(_run(module.float(), workload.converted(feeds, torch.float32)))


class Peer:
    """One case in PyTorch, at the workload's precision and channels-last."""

    def __init__(self, workload: str, small: bool, sizes: Sizes, device: str) -> None:
        self._name, self._small, self._sizes, self._device = workload, small, sizes, device

    def load(self) -> None:
        # Compiling must not take the cores from a Quench build, whose duration is reported.
        os.nice(10)
        # The fused form of nn.MultiheadAttention is opaque to the compiler.
        torch.backends.mha.set_fastpath_enabled(False)
        workload = WORKLOADS[self._name](self._small)
        _allow_tf32(workload.precision == "tf32")
        self._module = workload.module().to(self._device)
        feeds = {name: feed.to(self._device) for name, feed in workload.feeds(self._sizes).items()}
        if workload.precision == "fp16":
            self._module.half()
            feeds = workload.converted(feeds, torch.float16)
        for layer in self._module.modules():
            if isinstance(layer, nn.modules.conv._ConvNd) and layer.weight.dim() in _CHANNELS_LAST:
                layout = _CHANNELS_LAST[layer.weight.dim()]
                layer.weight.data = layer.weight.data.to(memory_format=layout)
        # Without convolutions, an input of rank 4 is a KV cache, which that layout would slow.
        if any(isinstance(layer, nn.Conv2d) for layer in self._module.modules()):
            feeds = {
                name: feed.to(memory_format=torch.channels_last) if feed.dim() == 4 else feed
                for name, feed in feeds.items()
            }
        self._feeds = feeds
        _run(self._module, self._feeds)

    def compile(self, cache: Path, max_autotune: bool) -> int:
        """Returns the number of graphs that the compiler made of the model."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        # Every case has a process, and each would otherwise start a compiler per core. But the
        # others wait for one that autotunes.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "12" if max_autotune else "4")
        from torch._inductor import config  # It reads the environment when first imported.

        config.freezing = True
        if WORKLOADS[self._name](self._small).makes_constants_on_cpu:
            config.pre_grad_custom_pass = partial(_make_constants_on, self._device)
        mode = "max-autotune-no-cudagraphs" if max_autotune else "default"
        self._compiled = torch.compile(self._module, dynamic=False, mode=mode)
        call = partial(_run, self._compiled, self._feeds)
        call()
        self._call_compiled = _as_graph(call) if self._device == "cuda" else call
        synchronize(self._device)
        # Every case's process stays on the GPU until it is timed.
        torch.cuda.empty_cache()
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def eager_ms(self) -> float:
        return median_ms(lambda: _run(self._module, self._feeds), self._device)

    def compiled_ms(self) -> float:
        return median_ms(self._call_compiled, self._device)


def _make_constants_on(device: str, graph: torch.fx.Graph) -> None:
    """A CUDA graph cannot copy constants that are made on the CPU on every call."""
    for node in graph.nodes:
        if node.target is torch.tensor:
            node.target, node.args = torch.full, ((), *node.args)
        if node.target in (torch.arange, torch.linspace, torch.full):
            node.update_kwarg("device", device)


def _as_graph(call: Callable[[], object]) -> Callable[[], object]:
    # Libraries set up each stream on first use, which they cannot do during a capture.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def _run(module: Callable[..., Tensor | tuple[Tensor, ...]], feeds: Feeds) -> list[Tensor]:
    with torch.no_grad():
        result = module(*feeds.values())
    return list(result) if isinstance(result, tuple) else [result]


def _allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed
