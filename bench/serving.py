"""`quench serve` under load, beside the most that its engine gives in batches.

The model is BERT-base in FP16, with 128 tokens a row and the pooled output. Clients on this machine
send binary tensors, each as soon as its last request is answered.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

import quenchrt

_LENGTH = 128
_OUTPUT = "pooler_output"
_HEADER_LENGTH = "inference-header-content-length"
_CLIENT_PROCESSES = 2
_WARM_UP_SECONDS = 0.5

Arrays = dict[str, NDArray[Any]]


def _build(folder: Path, batch: int, small: bool) -> quenchrt.Engine:
    import onnx

    from bench.export import export
    from bench.models import bert

    path = folder / "bert.onnx"
    export(bert.workload(small), path)
    model = onnx.load(path)
    del model.graph.output[0]  # The hidden states, at 393 kB a row, would measure only copying.
    ranges = (1, _LENGTH), (batch, _LENGTH), (batch, _LENGTH)
    return quenchrt.build(model, "fp16", shapes={port.name: ranges for port in model.graph.input})


def _feeds(rows: int) -> Arrays:
    words = np.random.default_rng(rows).integers(100, size=(rows, _LENGTH))
    return {"input_ids": words, "attention_mask": np.ones_like(words), "token_type_ids": words % 2}


def _engine_rate(engine: quenchrt.Engine, batch: int, seconds: float) -> float:
    """Rows a second, with the inputs on the device and no wait between runs."""
    import torch

    feeds = {name: torch.from_numpy(x).to(engine.device) for name, x in _feeds(batch).items()}

    def rate(seconds: float) -> float:
        runs, start = 0, time.perf_counter()
        while time.perf_counter() < start + seconds:
            outputs = [engine.run(feeds)[_OUTPUT] for _ in range(20)]
            outputs[-1].cpu()
            runs += len(outputs)
        return runs * batch / (time.perf_counter() - start)

    rate(_WARM_UP_SECONDS)
    return rate(seconds)


@contextmanager
def _server(plan: Path, flags: list[str]) -> Iterator[int]:
    """Gives its port."""
    command = [sys.executable, "-m", "quenchrt._cli", "serve", str(plan), "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next((line for line in process.stdout or () if line.startswith("Serving")), "")
            if not ready:
                sys.exit("The server did not start.")
            yield int(ready.rpartition(":")[2])
        finally:
            process.terminate()
            process.communicate()


def _request(feeds: Arrays) -> bytes:
    inputs = [
        {
            "name": name,
            "datatype": "INT64",
            "shape": x.shape,
            "parameters": {"binary_data_size": x.nbytes},
        }
        for name, x in feeds.items()
    ]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([header, *(x.tobytes() for x in feeds.values())])
    lines = "POST /v2/models/bert/infer HTTP/1.1", "host: 127.0.0.1", f"content-length: {len(body)}"
    return "\r\n".join([*lines, f"{_HEADER_LENGTH}: {len(header)}", "", ""]).encode() + body


async def _output(reader: asyncio.StreamReader) -> NDArray[Any]:
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().splitlines()
    headers = dict(line.split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers["content-length"]))
    if " 200 " not in status:
        raise RuntimeError(f"the server answered {status}: {body.decode()}")
    return np.frombuffer(body[int(headers[_HEADER_LENGTH]) :], np.float32)


def _load(
    port: int, expected: NDArray[Any], clients: int, start: float, seconds: float
) -> list[float]:
    """The latency of each answer that came in the `seconds` from `start`. All are checked."""
    request, limit = _request(_feeds(len(expected))), 1e-2 * np.abs(expected).max()
    latencies = []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.monotonic()) < start + seconds:
            writer.write(request)
            output = await _output(reader)
            if start <= (answered := time.monotonic()) < start + seconds:
                latencies.append(answered - sent)
            if not np.abs(output - expected.ravel()).max() <= limit:
                raise RuntimeError("an answer differs from the engine's")
        writer.close()

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(all_clients())
    return latencies


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `quench serve`.", allow_abbrev=False
    )
    parser.add_argument("--batch", type=int, default=64, help="the most rows of one run")
    parser.add_argument("--rows", type=int, nargs="+", default=[64, 32, 8, 1], help="of a request")
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    parser.add_argument("--small", action="store_true", help="a small model, which suits a CPU")
    options, flags = parser.parse_known_args()

    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(_CLIENT_PROCESSES, get_context("spawn")) as pool,
    ):
        engine = _build(Path(folder), options.batch, options.small)
        engine.save(plan := Path(folder, "bert.plan"))
        best = _engine_rate(engine, options.batch, options.seconds)
        print(f"The engine on {engine.device}, in batches of {options.batch}: {best:.0f} rows/s")
        with _server(plan, ["--trust-code", f"--max-batch-size={options.batch}", *flags]) as port:
            print("Rows  Clients  Requests/s  Rows/s  Of the engine's  Median ms  p99 ms")
            for rows in options.rows:
                # Enough for six batches to be on their way.
                clients = max(3 * options.batch // rows, 8)
                job = _load, port, engine.run(_feeds(rows))[_OUTPUT], clients
                for seconds in _WARM_UP_SECONDS, options.seconds:
                    start = time.monotonic() + _WARM_UP_SECONDS / 2
                    loads = [pool.submit(*job, start, seconds) for _ in range(_CLIENT_PROCESSES)]
                    latencies = [1e3 * latency for load in loads for latency in load.result()]
                rate = len(latencies) / options.seconds
                median, p99 = np.percentile(latencies or np.nan, [50, 99])
                print(
                    f"{rows:4} {clients * _CLIENT_PROCESSES:8} {rate:11.0f} {rate * rows:7.0f} "
                    f"{rate * rows / best:16.0%} {median:10.1f} {p99:7.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
