"""Messages of the Open Inference protocol (KServe v2), with Triton's binary tensors."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._engine import TensorInfo
from .._frameworks import numpy_dtype
from .._native import Error
from ._batching import Answer

Kind = TypeVar("Kind")

_NUMPY_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DATATYPES = {name: datatype for datatype, name in _NUMPY_NAMES.items()}
_JSON_NAMES = {dict: "an object", list: "a list", str: "text", int: "an integer", bool: "a boolean"}
_UNSUPPORTED = {"classification", "shared_memory_region"}
# JSON has no such numbers. NumPy, JavaScript and protobuf all read these words.
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


@dataclass(frozen=True)
class Inference:
    """A request."""

    id: str | None
    feeds: dict[str, NDArray[Any]]
    outputs: dict[str, bool]
    """For each that is asked for, whether it is wanted as binary. Empty for all."""
    binary: bool
    """The same, for when all are."""


def describe(ports: Sequence[TensorInfo]) -> list[dict[str, Any]]:
    return [
        {
            "name": port.name,
            "datatype": _datatype(port.dtype, port.name),
            "shape": [size if isinstance(size, int) else -1 for size in port.shape],
        }
        for port in ports
    ]


def decode(body: bytes, header_length: str | None) -> Inference:
    """`header_length` says where the JSON ends and the binary tensors begin."""
    end = len(body)
    if header_length is not None:
        if not (
            header_length.isdecimal() and len(header_length) < 20 and int(header_length) <= end
        ):
            raise Error(f"Inference-Header-Content-Length must be a number from 0 to {end}")
        end = int(header_length)
    request = _parse(body[:end])

    feeds = {}
    rest = memoryview(body)[end:]
    for entry in _field(request, "inputs", list):
        name = _field(entry, "name", str)
        if name in feeds:
            raise Error(f'input "{name}" is given twice')
        try:
            feeds[name], rest = _decode_tensor(entry, rest)
        except (Error, ValueError, OverflowError) as error:
            raise Error(f'input "{name}": {error}') from None
    if len(rest):
        raise Error(f"the request has {len(rest)} bytes more than its binary_data_size fields say")

    binary = _field(_parameters(request), "binary_data_output", bool, False)
    outputs = {
        _field(entry, "name", str): _field(_parameters(entry), "binary_data", bool, binary)
        for entry in _field(request, "outputs", list, [])
    }
    return Inference(_field(request, "id", str, "") or None, feeds, outputs, binary)


def decode_raw(body: bytes, inputs: Sequence[TensorInfo]) -> Inference:
    """A request that is only the bytes of the model's one input."""
    if len(inputs) != 1 or sum(isinstance(size, str) for size in inputs[0].shape) > 1:
        raise Error(
            "a request with no JSON needs a model with one input, of at most one dynamic axis. "
            "Send the shapes in JSON"
        )
    (port,) = describe(inputs)
    unit = inputs[0].dtype.itemsize * math.prod(size for size in port["shape"] if size >= 0)
    count = len(body) // unit if unit and -1 in port["shape"] else 1
    if len(body) != count * unit:
        needed = f"a multiple of {unit}" if -1 in port["shape"] else unit
        raise Error(f'the request has {len(body)} bytes, but "{port["name"]}" takes {needed}')
    port["shape"] = [count if size < 0 else size for size in port["shape"]]
    port["parameters"] = {"binary_data_size": len(body)}
    return Inference(None, {port["name"]: _decode_tensor(port, memoryview(body))[0]}, {}, True)


def decode_control(body: bytes) -> tuple[bool, dict[str, Any]]:
    """The "ready" and the "parameters" of a request to the repository, which may be empty."""
    request = _parse(body or b"{}")
    return _field(request, "ready", bool, False), _parameters(request)


def encode(model: str, request: Inference, answer: Answer) -> tuple[bytes, list[bytes]]:
    """Gives the JSON, and the binary tensors that follow it."""
    entries, tensors = [], []
    for name, binary in (request.outputs or dict.fromkeys(answer.outputs, request.binary)).items():
        if name not in answer.outputs:
            raise Error(f'the model has no output "{name}", only {", ".join(answer.outputs)}')
        array = answer.outputs[name]
        entry = {"name": name, "datatype": _datatype(array.dtype, name), "shape": array.shape}
        if binary:
            tensors.append(array.tobytes())
            entries.append({**entry, "parameters": {"binary_data_size": array.nbytes}})
        else:
            entries.append({**entry, "data": _to_json(array)})
    response = {
        "model_name": model,
        "model_version": "1",
        **({} if request.id is None else {"id": request.id}),
        "parameters": {"batched_with": answer.batched_with},
        "outputs": entries,
    }
    return json.dumps(response).encode(), tensors


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"the request is not JSON: {error}") from None


def _datatype(dtype: np.dtype[Any], port: str) -> str:
    if dtype.name not in _DATATYPES:
        raise Error(f'"{port}" is {dtype}, which the protocol lacks. Export the model with a Cast')
    return _DATATYPES[dtype.name]


def _field(message: Any, key: str, kind: type[Kind], default: Kind | None = None) -> Kind:
    if not isinstance(message, dict):
        raise Error(f'expected an object with "{key}"')
    value = message.get(key)
    if value is None and default is not None:
        return default
    if type(value) is not kind:
        raise Error(f'"{key}" must be {_JSON_NAMES[kind]}')
    return value


def _parameters(message: Any) -> dict[str, Any]:
    parameters = _field(message, "parameters", dict, {})
    for key in _UNSUPPORTED & parameters.keys():
        raise Error(f'the parameter "{key}" is not supported. Leave it out')
    return parameters


def _decode_tensor(entry: dict[str, Any], rest: memoryview) -> tuple[NDArray[Any], memoryview]:
    """Gives the tensor, and the binary data that is left."""
    datatype = _field(entry, "datatype", str)
    if datatype not in _NUMPY_NAMES:
        raise Error(f'the datatype "{datatype}" is not one of {", ".join(_NUMPY_NAMES)}')
    dtype = numpy_dtype(_NUMPY_NAMES[datatype])
    shape = _field(entry, "shape", list)
    if len(shape) > 32 or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise Error('"shape" must be a list of at most 32 sizes')

    parameters = _parameters(entry)
    if "binary_data_size" not in parameters:
        return _from_json(_field(entry, "data", list), dtype).reshape(shape), rest
    size, needed = _field(parameters, "binary_data_size", int), math.prod(shape) * dtype.itemsize
    if size != needed:
        raise Error(f"binary_data_size is {size}, but {datatype} {shape} takes {needed} bytes")
    if size > len(rest):
        raise Error(f"binary_data_size is {size}, but only {len(rest)} bytes are left")
    # Kernels take a bool to be 0 or 1.
    array = np.frombuffer(rest[:size], np.uint8 if datatype == "BOOL" else dtype)
    return array.astype(dtype, copy=False).reshape(shape), rest[size:]


def _to_json(array: NDArray[Any]) -> list[Any]:
    values: list[Any] = array.ravel().tolist()
    for position in np.flatnonzero(~np.isfinite(array)):
        values[position] = _NON_FINITE[str(values[position])]
    return values


def _from_json(data: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """NumPy alone would round floats to integers, and parse text."""
    values = np.array(data, object).ravel().tolist()
    allowed = {bool} if dtype.kind == "b" else {int} if dtype.kind in "iu" else {int, float}
    if float in allowed and str in map(type, values):
        values = [float(value) if value in _NON_FINITE.values() else value for value in values]
    if not set(map(type, values)) <= allowed:
        raise Error(f'"data" must hold only values of {dtype}')
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if values and not limits.min <= min(values) <= max(values) <= limits.max:
            raise Error(f'"data" has a value that {dtype} cannot hold')
        return np.array(values, dtype)
    return np.array(values, np.float64).astype(dtype)
