"""Reads ONNX into a network."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import _native
from .._arguments import PathLike
from .._native import Error
from ._basics import Scoped, bit, to_buffer
from ._enums import ErrorCode, OnnxParserFlag
from ._logging import ILogger, Log
from ._network import INetworkDefinition


class ParserError:
    def __init__(
        self, code: ErrorCode, desc: str, node: int = -1, name: str = "", operator: str = ""
    ) -> None:
        self._code, self._desc = code, desc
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
        return (
            f"In node {self._node} with name: {self._name} and operator: {self._operator} "
            f"({self.func()}): {self._code.name}: {self._desc}"
        )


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
        folder = Path(path or Path.cwd())
        if not folder.is_dir():
            folder = folder.parent
        return self._take(lambda: _native.Model.parse(content, folder))

    def parse_from_file(self, model: PathLike) -> bool:
        return self._take(lambda: _native.Model.read(Path(os.fsdecode(model))))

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

    def _take(self, read: Callable[[], _native.Model]) -> bool:
        if self._network._model is not None:
            message = "the network holds a model already. Create another network"
            return self._fail(ParserError(ErrorCode.INVALID_VALUE, message))
        try:
            model = read()
            model.own_weights()  # Scripts export to one file name again and again.
        except Error as error:
            return self._fail(ParserError(ErrorCode.MODEL_DESERIALIZE_FAILED, str(error)))

        problems, types = model.survey()
        if not problems:
            self._network._fill(model, types)
            return True
        nodes = model.nodes()
        for node, unsupported, message in problems:
            if node is None:
                self._fail(ParserError(ErrorCode.INVALID_GRAPH, message))
            else:
                code = ErrorCode.UNSUPPORTED_NODE if unsupported else ErrorCode.INVALID_NODE
                self._fail(ParserError(code, message, node, *nodes[node][:2]))
        return False

    def _fail(self, error: ParserError) -> bool:
        self._errors.append(error)
        return self._log.error(error)
