"""Quench compiles an ONNX model into an engine tuned for this machine, and runs it.

engine = quenchrt.build("model.onnx", precision="fp16")
outputs = engine.run({"x": x})
"""

from ._build import build, load
from ._check import CheckReport, Fault, check
from ._compile import compile
from ._engine import Engine, TensorInfo
from ._native import Error
from ._native import version as __version__
from ._refit import RefitReport
from ._sequence import Sequence

__all__ = [
    "CheckReport",
    "Engine",
    "Error",
    "Fault",
    "RefitReport",
    "Sequence",
    "TensorInfo",
    "__version__",
    "build",
    "check",
    "compile",
    "load",
]
