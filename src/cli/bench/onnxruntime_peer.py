"""Times ONNX Runtime for `quench bench --against onnxruntime`.

Its arguments are a folder, which holds `request.json` and the inputs, and the model. It leaves the
outputs in that folder, and `reply.json`, which has either the times or an `error`.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

LEAST_RUNS = 10


def measure(folder: Path, model: str, request: dict[str, Any]) -> dict[str, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import numpy as np
    import onnxruntime

    gpu = request["cuda_ordinal"]
    on_gpu = gpu >= 0 and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = request["threads"]
    options.log_severity_level = 3
    provider = ("CUDAExecutionProvider", {"device_id": gpu}) if on_gpu else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(model, options, providers=[provider])
    # It falls back to the CPU where CUDA's libraries are missing.
    on_gpu = session.get_providers()[0] == "CUDAExecutionProvider"
    place = ("cuda", gpu) if on_gpu else ("cpu", 0)

    # As in Quench's own times, inputs and outputs stay on the device.
    binding = session.io_binding()
    arrays = [np.load(folder / f"input-{i}.npy") for i in range(len(request["inputs"]))]
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array, *place) for array in arrays]
    for name, value in zip(request["inputs"], values, strict=True):
        binding.bind_ortvalue_input(name, value)
    for name in request["outputs"]:
        binding.bind_output(name, *place)

    def time_runs(seconds: float, least: int) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < least or time.perf_counter() < end:
            start = time.perf_counter()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            times.append(1000 * (time.perf_counter() - start))
        return times

    time_runs(request["seconds"] / 5, 1)
    latencies = time_runs(request["seconds"], LEAST_RUNS)
    for i, output in enumerate(binding.copy_outputs_to_cpu()):
        np.save(folder / f"output-{i}.npy", output)
    device = f"cuda:{gpu}" if on_gpu else "cpu"
    return {"version": onnxruntime.__version__, "device": device, "latencies": latencies}


def main() -> None:
    folder = Path(sys.argv[1])
    try:
        reply = measure(folder, sys.argv[2], json.loads((folder / "request.json").read_bytes()))
    except ImportError as error:
        remedy = "Install onnxruntime there, or name another interpreter in QUENCH_PYTHON"
        reply = {"error": f"{sys.executable}: {error}. {remedy}"}
    except Exception as error:  # Its exceptions have no narrower base in common.
        reply = {"error": str(error)}
    (folder / "reply.json").write_text(json.dumps(reply))


if __name__ == "__main__":
    main()
