"""What a plugin that is written in Python derives from, and what it is given.

The base classes have only the methods that a plugin may leave out.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._basics import Dims
from ._enums import DataType, DimensionOperation, PluginFieldType, TensorFormat

NUMPY_FIELDS = {
    PluginFieldType.FLOAT16: "float16",
    PluginFieldType.FLOAT32: "float32",
    PluginFieldType.FLOAT64: "float64",
    PluginFieldType.INT8: "int8",
    PluginFieldType.INT16: "int16",
    PluginFieldType.INT32: "int32",
    PluginFieldType.INT64: "int64",
}


class PluginField:
    """`data` is an array or another buffer. Without a `type`, it has an array's own."""

    def __init__(
        self, name: str = "", data: Any = None, type: PluginFieldType | None = None
    ) -> None:
        self.name, self.data = name, data
        if type is None:
            own = data.dtype.name if isinstance(data, np.ndarray | np.generic) else ""
            matches = (kind for kind, dtype in NUMPY_FIELDS.items() if dtype == own)
            type = next(matches, PluginFieldType.UNKNOWN)
        self.type = PluginFieldType(type)

    @property
    def size(self) -> int:
        if self.data is None or self.type in (PluginFieldType.CHAR, PluginFieldType.UNKNOWN):
            return len(self._bytes())
        return np.size(memoryview(self.data))

    def _bytes(self) -> bytes:
        if isinstance(self.data, str):
            return self.data.encode()
        return b"" if self.data is None else memoryview(self.data).tobytes()


class PluginFieldCollection(list[PluginField]):
    pass


def native_fields(fields: Iterable[PluginField]) -> list[tuple[str, bytes, int, int]]:
    return [(each.name, each._bytes(), int(each.type), each.size) for each in fields]


@dataclass
class PluginTensorDesc:
    dims: Dims
    type: DataType
    format: TensorFormat = TensorFormat.LINEAR
    scale: float = 1.0


@dataclass
class DynamicPluginTensorDesc:
    desc: PluginTensorDesc
    min: Dims
    opt: Dims
    max: Dims


# Sizes as expressions


class IDimensionExpr:
    def __init__(self, term: int, value: int | None, is_measured: bool = False) -> None:
        self._term, self._value, self._is_measured = term, value, is_measured

    def is_constant(self) -> bool:
        return self._value is not None

    def get_constant_value(self) -> int:
        if self._value is None:
            raise ValueError("this size is not a constant")
        return self._value

    def is_size_tensor(self) -> bool:
        return self._is_measured


class DimsExprs(list[Any]):
    """Made from expressions, or from how many it has room for."""

    def __init__(self, sizes: int | Iterable[IDimensionExpr] = 0) -> None:
        super().__init__([None] * sizes if isinstance(sizes, int) else sizes)


# By DimensionOperation.
_OPERATIONS: list[Callable[[int, int], int]] = [
    operator.add,
    operator.mul,
    max,
    min,
    operator.sub,
    operator.eq,
    operator.lt,
    operator.floordiv,
    lambda a, b: -(-a // b),
]


class IExprBuilder:
    """Terms are numbered from the inputs' sizes on. A step's length says which call made it."""

    def __init__(self, shapes: list[list[int]]) -> None:
        self._count = 0
        self._steps: list[list[int]] = []
        self._inputs = [
            DimsExprs(self._new(n if n >= 0 else None) for n in each) for each in shapes
        ]

    def constant(self, value: int) -> IDimensionExpr:
        self._steps.append([int(value)])
        return self._new(int(value))

    def operation(
        self, op: DimensionOperation, first: IDimensionExpr, second: IDimensionExpr
    ) -> IDimensionExpr:
        a, b = first._value, second._value
        value = None if a is None or b is None else int(_OPERATIONS[op](a, b))
        self._steps.append([int(op), first._term, second._term])
        return self._new(value)

    def declare_size_tensor(
        self, output_index: int, opt: IDimensionExpr, upper: IDimensionExpr
    ) -> IDimensionExpr:
        self._steps.append([output_index, upper._term])
        return self._new(None, is_measured=True)

    def _new(self, value: int | None, is_measured: bool = False) -> IDimensionExpr:
        self._count += 1
        return IDimensionExpr(self._count - 1, value, is_measured)


# Plugins and their creators


class IPluginV2:
    plugin_namespace = ""


class IPluginV2DynamicExt(IPluginV2):
    def initialize(self) -> int:
        return 0

    def terminate(self) -> None:
        pass

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        pass

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return 0


class IPluginV3:
    pass


class IPluginV3OneCore:
    plugin_namespace = ""


class IPluginV3OneBuild:
    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        pass

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return 0

    def get_valid_tactics(self) -> list[int]:
        return []


class IPluginV3OneRuntime:
    def set_tactic(self, tactic: int) -> None:
        pass

    def on_shape_change(self, inputs: Any, outputs: Any) -> None:
        pass


class IPluginResource:
    """What plugins share through the registry, which keeps a clone."""

    def clone(self) -> "IPluginResource":
        raise NotImplementedError("an IPluginResource must define clone")

    def release(self) -> Any:
        raise NotImplementedError("an IPluginResource must define release")


class IPluginCreatorInterface:
    name: str
    plugin_version: str
    plugin_namespace = ""
    field_names: PluginFieldCollection


class IPluginCreator(IPluginCreatorInterface):
    pass


class IPluginCreatorV3One(IPluginCreatorInterface):
    pass
