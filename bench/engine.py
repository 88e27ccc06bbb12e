"""Quench's side: one engine, built or loaded in a worker, and what is measured of it."""

import gc
import math
import os
import shutil
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from bench.cases import EngineSpec
from bench.measure import call_ms, error_limit, median_ms, relative_error, synchronize
from bench.report import Row
from bench.store import Store
from bench.workload import Feeds, Sizes

_MEBIBYTE = 1 << 20
_POINTER_STEP = 256
"""Elements between one call's inputs and the next one's. It keeps an allocator's alignment."""


class Engine:
    def __init__(self, store: Store, spec: EngineSpec) -> None:
        self._store, self._spec = store, spec
        self._held_feeds: dict[tuple[int, ...], Feeds] = {}
        self._plan = store.root / "plans" / f"{spec.name}.plan"

    def start(self, caches: Path, cold: bool) -> None:
        """Brings CUDA up, which is no part of a build's time. If `cold`, caches start empty."""
        if cold:
            shutil.rmtree(caches, ignore_errors=True)
        os.environ["QUENCH_CACHE"] = str(caches / "quench")
        os.environ["CUDA_CACHE_PATH"] = str(caches / "cuda")
        self._quench = import_module("quenchrt")
        self._workload = self._store.workload(self._spec.workload)
        torch.zeros(1, device=self._store.device)
        synchronize(self._store.device)
        # A collection of all that torch has imported would look like a stall of the engine.
        gc.freeze()

    def hold_feeds(self, sweep: Sequence[Sizes]) -> None:
        """Makes these inputs once, ahead of the build's turn. A large KV cache takes seconds."""
        self._held_feeds = {tuple(sizes.values()): self._feeds(sizes) for sizes in sweep}

    def build(self, effort: int | None = None) -> Row:
        profiles = [self._workload.profile(ranges) for ranges in self._spec.profiles if ranges]
        start = time.perf_counter()
        self._engine = self._quench.build(
            str(self._store.model_path(self._spec.workload)),
            precision=self._spec.precision,
            shapes=profiles or None,
            device=self._store.device,
            **({} if effort is None else {"effort": effort}),
        )
        return {"build_s": time.perf_counter() - start}

    def save(self) -> None:
        self._plan.parent.mkdir(parents=True, exist_ok=True)
        self._engine.save(str(self._plan))

    def load(self) -> Row:
        start = time.perf_counter()
        self._engine = self._quench.load(str(self._plan), self._store.device, ignore_code=False)
        return {"first_load_s": time.perf_counter() - start}

    def time_load(self) -> Row:
        """In the process that has built it, where CUDA's libraries are up."""
        start = time.perf_counter()
        loaded = self._quench.load(str(self._plan), self._store.device, ignore_code=False)
        seconds = time.perf_counter() - start
        del loaded  # Freeing it is not timed.
        return {"load_s": seconds}

    def check(self, sizes: Sizes) -> Row:
        reference = self._store.reference(self._spec.workload, sizes)
        outputs = self._engine.run(self._feeds(sizes))
        row: Row = {
            "error": relative_error(outputs.values(), reference.outputs),
            "error_limit": error_limit(self._workload, self._spec.precision, reference.half_error),
        }
        if self._spec.precision == "fp16":
            row["pytorch_fp16_error"] = reference.half_error
        return row

    def time(self, sizes: Sizes) -> Row:
        feeds = self._feeds(sizes)
        return {"quench_ms": median_ms(lambda: self._engine.run(feeds), self._store.device)}

    def differing_replays(self, sizes: Sizes, count: int) -> int:
        """How many of that many calls do not give the bits of the first."""
        feeds = self._feeds(sizes)
        first = self._engine.run(feeds).values()
        return sum(
            not all(map(torch.equal, first, self._engine.run(feeds).values())) for _ in range(count)
        )

    def footprint(self, sizes: Sizes) -> Row:
        shapes = {entry.name: entry.shape(sizes) for entry in self._workload.inputs}
        facts = self._engine.inspect(shapes)
        return {
            "kernels": facts["kernels"],
            "weights_mib": facts["weight_bytes"] / _MEBIBYTE,
            "arena_mib": facts["arena_bytes"] / _MEBIBYTE,
        }

    def profile(self, sizes: Sizes) -> list[dict[str, Any]]:
        return list(self._engine.profile(self._feeds(sizes)))

    def time_changing_shapes(self, sequence: Sequence[Sizes]) -> Row:
        """Calls with each of the sizes in turn, then times each again after a call of the same
        shape. No two calls in a row have their inputs at the same address."""
        device = self._store.device
        largest = {axis: max(sizes[axis] for sizes in sequence) for axis in sequence[0]}
        slack = _POINTER_STEP * (len(sequence) + 1)
        pools = {
            name: feed.flatten().repeat(1 + math.ceil(slack / feed.numel()))
            for name, feed in self._feeds(largest).items()
        }

        def timed(sizes: Sizes, place: int) -> float:
            feeds = {}
            for entry in self._workload.inputs:
                shape = entry.shape(sizes)
                window = pools[entry.name].narrow(0, place * _POINTER_STEP, math.prod(shape))
                feeds[entry.name] = window.view(shape)
            return call_ms(lambda: self._engine.run(feeds), device)

        self.time(self._workload.opt_sizes())
        changing = [timed(sizes, i) for i, sizes in enumerate(sequence)]
        repeated = []
        for i, sizes in enumerate(sequence):
            timed(sizes, len(sequence))
            repeated.append(timed(sizes, i))
        return {
            "changing_ms": sum(changing),
            "repeated_ms": sum(repeated),
            "slowdown": sum(changing) / sum(repeated),
            "longest_call_ms": max(changing),
            "longest_stall_ms": max(a - b for a, b in zip(changing, repeated, strict=True)),
        }

    def load_and_measure_memory(self, sizes: Sizes) -> Row:
        """What loading the plan and running it takes from the device, beyond the weights. On a
        GPU that is read from the driver, so no other process may allocate meanwhile."""
        feeds = self._feeds(sizes)
        free_before = self._free_gpu_bytes()
        self.load()
        self._engine.run(feeds)
        row = self.footprint(sizes)
        if self._store.device == "cuda":
            taken = (free_before - self._free_gpu_bytes()) / _MEBIBYTE
            row["beyond_weights_mib"] = taken - row["weights_mib"]
        return row

    def _free_gpu_bytes(self) -> int:
        synchronize(self._store.device)
        return torch.cuda.mem_get_info()[0] if self._store.device == "cuda" else 0

    def _feeds(self, sizes: Sizes) -> Feeds:
        if held := self._held_feeds.get(tuple(sizes.values())):
            return held
        feeds = self._workload.feeds(sizes)
        return {name: feed.to(self._store.device) for name, feed in feeds.items()}
