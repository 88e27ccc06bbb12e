"""Runs engines from many threads for a long time, as a server does, and watches their memory.

Every call has a new random shape and is checked against NumPy. Half of the calls go to engines
that live throughout, and half to engines that are replaced all the while.
"""

import argparse
import ctypes
import gc
import math
import mmap
import os
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from onnx import numpy_helper, parser

import quenchrt

Array = NDArray[Any]

ROUNDS = 20
CALLS_PER_ENGINE = 100
FILLING_CALLS = 1000
ERROR_LIMITS = {"fp32": 1e-4, "fp16": 2e-2}
GROWTH_LIMIT_MIB = 8


@dataclass
class Model:
    content: bytes
    profile: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
    draw: Callable[[np.random.Generator], Array]
    answer: Callable[[Array], Array]


def onnx_file(graph: str, **weights: Array) -> bytes:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    content: bytes = model.SerializeToString()
    return content


def normal(random: np.random.Generator, *shape: int) -> Array:
    return random.standard_normal(shape, np.float32)


def attention(random: np.random.Generator) -> Model:
    table, w = normal(random, 500, 32), normal(random, 32, 32) / 32
    graph = """(int64[batch,tokens] x) => (float[batch,tokens,32] y) {
        e = Gather(table, x)  q = MatMul(e, w)  k = Transpose<perm = [0,2,1]>(e)
        s = MatMul(q, k)  p = Softmax(s)  a = MatMul(p, e)  r = Add(a, e)
        y = LayerNormalization(r, ones)
    }"""

    def answer(x: Array) -> Array:
        e = table[x]
        p = np.exp(e @ w @ e.transpose(0, 2, 1))
        r: Array = e + p / p.sum(-1, keepdims=True) @ e
        r -= r.mean(-1, keepdims=True)
        r /= np.sqrt(r.var(-1, keepdims=True) + 1e-5)
        return r

    return Model(
        onnx_file(graph, table=table, w=w, ones=np.ones(32, np.float32)),
        ((1, 1), (2, 32), (4, 96)),
        lambda random: random.integers(500, size=random.integers(1, (5, 129))),
        answer,
    )


def convolution(random: np.random.Generator) -> Model:
    w = normal(random, 16, 3, 3, 3)
    graph = "(float[batch,3,h,w] x) => (float[batch,16,i,j] y) { c = Conv(x, w)  y = Relu(c) }"

    def answer(x: Array) -> Array:
        windows = sliding_window_view(x, (3, 3), (2, 3))
        return np.tensordot(windows, w, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2).clip(0)

    return Model(
        onnx_file(graph, w=w),
        ((1, 3, 3, 3), (2, 3, 16, 16), (3, 3, 28, 28)),
        lambda random: normal(random, *random.integers((1, 3, 3, 3), (4, 4, 33, 33))),
        answer,
    )


def selection(random: np.random.Generator) -> Model:
    """The size of its result depends on the data."""
    table = normal(random, 100, 8)
    graph = """(int64[n] x) => (float[kept,8] y) {
        keep = Less(x, half)  rows = Compress<axis = 0>(x, keep)  y = Gather(table, rows)
    }"""
    return Model(
        onnx_file(graph, table=table, half=np.array(50)),
        ((1,), (300,), (1500,)),
        lambda random: random.integers(100, size=random.integers(1, 2000)),
        lambda x: table[x[x < 50]],
    )


def relative_error(got: Array, expected: Array) -> float:
    if got.shape != expected.shape:
        return math.inf
    return float(np.linalg.norm(got - expected) / max(float(np.linalg.norm(expected)), 1e-30))


class Server:
    def __init__(self, device: str, threads: int) -> None:
        random = np.random.default_rng(0)
        self.all_threads = threading.Barrier(threads)
        self.device = device
        self.models = [make(random) for make in (attention, convolution, selection)]
        self.lasting = [self.make_engine(model, random) for model in self.models]
        self.passing = list(self.lasting)

    def make_engine(self, model: Model, random: np.random.Generator) -> quenchrt.Engine:
        precision = random.choice(list(ERROR_LIMITS))
        shapes = {"x": model.profile} if random.integers(2) else None
        engine = quenchrt.build(model.content, str(precision), shapes, self.device)
        return quenchrt.load(engine.serialize(), self.device) if random.integers(2) else engine

    def serve(self, seed: int, calls: int) -> tuple[int, int]:
        """Gives the numbers of wrong results and of engines made."""
        random = np.random.default_rng(seed)
        wrong = made = 0
        for _ in range(calls):
            which = int(random.integers(len(self.models)))
            model = self.models[which]
            if random.integers(CALLS_PER_ENGINE) == 0:
                # Other threads may still be running the one that this replaces.
                self.passing[which] = self.make_engine(model, random)
                made += 1
            engine = (self.lasting if random.integers(2) else self.passing)[which]
            x = model.draw(random)
            error = relative_error(engine.run({"x": x})["y"], model.answer(x))
            if not error <= ERROR_LIMITS[engine.precision]:
                print(f"wrong: {engine} at {x.shape} has the error {error:.2g}", file=sys.stderr)
                wrong += 1
        return wrong, made

    def fill_pools(self, seed: int) -> None:
        """An engine keeps a context for each call that has overlapped others. When all threads do
        this together that number is reached at once, rather than whenever the machine stalls."""
        random = np.random.default_rng(seed)
        for model, engine in zip(self.models, self.lasting, strict=True):
            inputs = [model.draw(random) for _ in range(FILLING_CALLS)]
            self.all_threads.wait()
            for x in inputs:
                engine.run({"x": x})

    def drop_passing_engines(self) -> None:
        self.passing = list(self.lasting)
        gc.collect()


def host_mib() -> float:
    ctypes.CDLL(None).malloc_trim(0)  # What malloc keeps for later is no leak.
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def device_mib(device: str) -> float:
    """What this process holds on GPUs. In a container the driver may not tell, and then it is what
    all processes hold on that one."""
    if device == "cpu":
        return 0
    return own_device_mib() or used_device_mib(device)


def own_device_mib() -> float:
    if shutil.which("nvidia-smi") is None:
        return 0
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True).stdout
    return sum(map(float, re.findall(rf"^{os.getpid()}, (\d+)$", listing, re.MULTILINE)))


def used_device_mib(device: str) -> float:
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    statuses = [
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(device.split(":")[1])),
        driver.cuCtxSetCurrent(context),
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)),
    ]
    if any(statuses):
        raise RuntimeError(f"the driver does not tell its memory: statuses {statuses}")
    return (total.value - free.value) / 2**20


def growth(samples: list[float]) -> float:
    """From the second quarter of the run to the last. In the first, pools and caches fill."""
    quarter = len(samples) // 4
    return statistics.median(samples[-quarter:]) - statistics.median(samples[quarter : 2 * quarter])


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--device", default="auto")
    options.add_argument("--calls", type=int, default=100_000)
    options.add_argument("--threads", type=int, default=8)
    arguments = options.parse_args()
    os.environ.setdefault("QUENCH_LOG", "warning")

    server = Server(arguments.device, arguments.threads)
    device, threads = server.lasting[0].device, arguments.threads
    share = math.ceil(arguments.calls / ROUNDS / threads)
    host: list[float] = []
    gpu: list[float] = []
    wrong = made = 0
    start = time.perf_counter()
    print(f"{'calls':>8} {'engines':>8} {'wrong':>6} {'host MiB':>9} {'GPU MiB':>8} {'s':>6}")
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(server.fill_pools, range(threads)))
        for done in range(1, ROUNDS + 1):
            seeds = range(done * threads, (done + 1) * threads)
            for more_wrong, more_made in pool.map(server.serve, seeds, [share] * threads):
                wrong, made = wrong + more_wrong, made + more_made
            server.drop_passing_engines()
            host.append(host_mib())
            gpu.append(device_mib(device))
            print(
                f"{done * share * threads:8} {made:8} {wrong:6} {host[-1]:9.1f} {gpu[-1]:8.1f} "
                f"{time.perf_counter() - start:6.1f}",
                flush=True,
            )
    print(
        f"{device}: {wrong} wrong results; memory grew by {growth(host):.1f} MiB on the host "
        f"and {growth(gpu):.1f} MiB on the GPU"
    )
    return int(wrong > 0 or max(growth(host), growth(gpu)) > GROWTH_LIMIT_MIB)


if __name__ == "__main__":
    sys.exit(main())
