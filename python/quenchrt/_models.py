"""The forms in which a model may be given.

onnx and torch are never imported here. A caller who has their objects has imported them.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ._arguments import Source
from ._native import Error, Model

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram
    from torch.onnx import ONNXProgram

ModelSource: TypeAlias = "Source | ModelProto | ExportedProgram | ONNXProgram"


@contextmanager
def opened(model: Any) -> Iterator[Model]:
    if _is_a(model, "torch.export", "ExportedProgram"):
        from ._torch.translation import to_onnx

        model = to_onnx(model)

    if isinstance(model, str | os.PathLike):
        yield Model.read(Path(model))
    elif isinstance(model, bytes | bytearray | memoryview):
        yield Model.parse(np.frombuffer(model, np.uint8), None)
    elif _is_a(model, "onnx", "ModelProto"):
        yield Model.parse(np.frombuffer(_serialize(model), np.uint8), None)
    elif _is_a(model, "torch.onnx", "ONNXProgram"):
        with TemporaryDirectory(prefix="quench-") as folder:
            path = Path(folder, "model.onnx")
            model.save(path, external_data=True)  # A protobuf holds at most 2 GB.
            yield Model.read(path)
    elif _is_a(model, "torch.nn", "Module"):
        raise Error("a module needs example inputs. Call quenchrt.compile(module, example_inputs)")
    else:
        raise Error(
            "the model must be a path, bytes, an onnx.ModelProto, an ExportedProgram or an "
            f"ONNXProgram, not {type(model).__name__}"
        )


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _serialize(model: "ModelProto") -> bytes:
    try:
        content: bytes = model.SerializeToString()
    except Exception as error:  # Its class differs between protobuf's implementations.
        raise Error(
            f"cannot serialize the model: {error}. If it is larger than 2 GB, give the path of "
            "onnx.save(model, path, save_as_external_data=True)"
        ) from error
    return content
