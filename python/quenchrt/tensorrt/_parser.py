"""Reads ONNX into a network."""

import os
from pathlib import Path
from typing import Any

from .. import _native
from .._arguments import PathLike
from ._basics import Scoped, bit, to_buffer
from ._enums import ErrorCode, OnnxParserFlag
from ._logging import ILogger, Log
from ._network import INetworkDefinition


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
    __slots__ = ("__weakref__", "_errors", "_log", "_network", "flags")

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._network = network
        self._log = Log(logger)
        self._errors: list[ParserError] = []
        self.flags = bit(OnnxParserFlag.NATIVE_INSTANCENORM)

    def parse(self, model: Any, path: PathLike | None = None) -> bool:
        """External weights are looked for beside `path`, or else in the working directory."""
        content = to_buffer(model, "the model (unless parse_from_file reads it)")
        return self._take(self._network._native.parse(content, Path(path or "")))

    def parse_from_file(self, model: PathLike) -> bool:
        return self._take(self._network._native.parse_file(Path(os.fsdecode(model))))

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
        self._network._wrap_additions()
        for facts in errors:
            self._errors.append(ParserError(*facts))
            self._log.error(self._errors[-1])
        return not errors
