"""Reads ONNX into a network."""

import os
from pathlib import Path
from typing import Any

from .. import _native
from .._arguments import PathLike
from ._basics import Scoped, bit, to_address, to_buffer
from ._config import IBuilderConfig
from ._enums import ErrorCode, OnnxParserFlag
from ._logging import ILogger, Log
from ._network import INetworkDefinition
from ._tensor import ITensor


class ParserError:
    def __init__(
        self, code: int, desc: str, node: int, name: str, operator: str, text: str
    ) -> None:
        self._code, self._desc, self._text = ErrorCode(code), desc, text
        self._node, self._name, self._operator = node, name, operator

    def code(self) -> ErrorCode:
        return self._code

    def desc(self) -> str:
        return self._desc

    def node(self) -> int:
        """Its position in the graph, or -1 if the fault is no one node's."""
        return self._node

    def node_name(self) -> str:
        return self._name

    def node_operator(self) -> str:
        return self._operator

    # In TensorRT these three are a place in the parser's own source.

    def file(self) -> str:
        return "quench"

    def line(self) -> int:
        return 0

    def func(self) -> str:
        return "parse"

    def __repr__(self) -> str:
        return self._text


class OnnxParser(Scoped):
    __slots__ = ("__weakref__", "_errors", "_log", "_native", "_network", "_parsed", "flags")

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._network = network
        self._log = Log(logger)
        self._native = _native.Parser()
        self._parsed = False
        self._errors: list[ParserError] = []
        self.flags = bit(OnnxParserFlag.NATIVE_INSTANCENORM)

    def parse(self, model: Any, path: PathLike | None = None) -> bool:
        """External weights are looked for beside `path`, or else in the working directory."""
        return self.load_model_proto(model, path) and self.parse_model_proto()

    def parse_from_file(self, model: PathLike) -> bool:
        loaded = self._take(self._native.load_file(Path(os.fsdecode(model))))
        return loaded and self.parse_model_proto()

    # The same in steps, between which weights can be replaced.

    def load_model_proto(self, model: Any, path: PathLike | None = None) -> bool:
        content = to_buffer(model, "the model (unless parse_from_file reads it)")
        return self._take(self._native.load(content, Path(path or "")))

    def load_initializer(self, name: str, data: Any, size: int) -> bool:
        """Copies `size` bytes from the address `data`."""
        with self._log.catching():
            self._native.replace_initializer(name, to_address(data), size)
            return True
        return False

    def parse_model_proto(self) -> bool:
        self._parsed = self._take(self._native.parse(self._network._native))
        return self._parsed

    def set_builder_config(self, builder_config: IBuilderConfig) -> bool:
        """No effect: TensorRT's parser reads it only for a DLA."""
        return True

    # What Quench has

    def supports_operator(self, op_name: str) -> bool:
        return _native.supports_operator(op_name)

    supports_model_v2 = parse

    @property
    def num_subgraphs(self) -> int:
        """The runs of nodes between those that are at fault."""
        return len(self._native.subgraphs())

    def get_subgraph_nodes(self, index: int) -> list[int]:
        return self._native.subgraphs()[index] if 0 <= index < self.num_subgraphs else []

    def is_subgraph_supported(self, index: int) -> bool:
        """As in TensorRT, only a whole model is vouched for."""
        return self._parsed and 0 <= index < self.num_subgraphs

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        id = self._network._native.node_output(name, i)
        return None if id is None else self._network._tensors[id]

    # Errors and flags

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError | None:
        return self._errors[index] if 0 <= index < len(self._errors) else None

    def clear_errors(self) -> None:
        self._errors.clear()

    def get_flag(self, flag: OnnxParserFlag) -> bool:
        return bool(self.flags & bit(flag))

    def set_flag(self, flag: OnnxParserFlag) -> None:
        self.flags |= bit(flag)

    def clear_flag(self, flag: OnnxParserFlag) -> None:
        self.flags &= ~bit(flag)

    def _take(self, errors: "list[_native._ParserError]") -> bool:
        self._network._wrap_tensors()
        for facts in errors:
            self._errors.append(ParserError(*facts))
            self._log.error(self._errors[-1])
        return not errors
