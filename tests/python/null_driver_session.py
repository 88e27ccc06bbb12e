"""Uses an engine on the null driver, and prints what the driver holds after each round.

Arguments: the model and the precision.
"""

import ctypes
import gc
import json
import sys

import numpy as np

import quenchrt

driver = ctypes.CDLL("libcuda.so.1")
driver.null_driver_bytes_held.restype = driver.null_driver_objects_held.restype = ctypes.c_size_t


def held():
    gc.collect()
    return [driver.null_driver_bytes_held(), driver.null_driver_objects_held()]


def feeds(batch):
    return {"x": np.ones((batch, 32, 16, 16), np.float32)}


def use(model, precision):
    # Calibration needs a device that computes.
    samples, device = ([feeds(2)], "cpu") if precision == "int8" else (None, "cuda")
    shapes = {"x": tuple((batch, 32, 16, 16) for batch in (1, 2, 4))}
    built = quenchrt.build(model, precision, shapes, device, effort=1, samples=samples)
    engine = quenchrt.load(built.serialize(), device="cuda")
    return {
        "shapes": [engine.run(feeds(batch))["y"].shape for batch in (1, 4, 3, 4)],
        "precisions": [step["precision"] for step in engine.profile(feeds(2))],
        "in_use": held(),
    }


print(json.dumps([use(*sys.argv[1:]) | {"afterwards": held()} for _ in range(2)]))
