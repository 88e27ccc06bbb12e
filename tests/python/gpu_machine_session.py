"""Builds and runs a model on several of the null driver's GPUs, and prints how each went.

Arguments: the model, then the architectures.
"""

import json
import os
import sys

import numpy as np

import quenchrt


def attempt(model, architecture):
    os.environ["NULL_DRIVER_ARCHITECTURE"] = architecture
    try:
        engine = quenchrt.build(model, "fp16", device="cuda", effort=0)
        engine(np.ones((32, 64), np.float32))
    except quenchrt.Error as error:
        return str(error)
    return "built"


print(json.dumps({gpu: attempt(sys.argv[1], gpu) for gpu in sys.argv[2:]}))
