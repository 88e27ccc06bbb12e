"""Builds, loads and refits on the null driver, and prints what the host and the driver hold.

Arguments: the model, whose weights are all float32 matrices, and a path for the plan.
"""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

import quenchrt

driver = ctypes.CDLL("libcuda.so.1")
driver.null_driver_bytes_held.restype = ctypes.c_size_t


def private_bytes():
    """The null driver's GPU memory is the host's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024 - driver.null_driver_bytes_held()


def first_weights(engine):
    """As its plan has them."""
    on_cpu = quenchrt.load(engine.serialize(), "cpu")
    return float(on_cpu(np.eye(1, 1024, dtype=np.float32)).sum())


model, plan = map(Path, sys.argv[1:])
quenchrt.build(model, "fp16", effort=0)  # For what the process keeps of any build.
start = private_bytes()
engine = quenchrt.build(model, "fp16", effort=0)
results = {"built": private_bytes() - start, "on_gpu": driver.null_driver_bytes_held()}
model.write_bytes(b"")
engine.save(plan)
engine = quenchrt.load(plan)
plan.write_bytes(b"")
results |= {"loaded": private_bytes() - start, "before": first_weights(engine)}

new = {name: np.eye(*w.shape, dtype=np.float32) / 2 for name, w in engine.weights.items()}
results |= {"rebuilt": engine.refit(new).rebuilt, "after": first_weights(engine)}
results["on_gpu_after"] = driver.null_driver_bytes_held()
print(json.dumps(results))
