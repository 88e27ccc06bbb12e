"""New weights for an engine, by name or from an ONNX model."""

import os
from pathlib import Path
from typing import Any

from .. import _native
from .._arguments import PathLike
from ._basics import Scoped, to_address, to_buffer
from ._engine import ICudaEngine
from ._enums import DataType, TensorLocation, WeightsRole
from ._logging import ErrorRecorder, ILogger, Log
from ._parser import ParserError
from ._weights import Weights, WeightsLike


class Refitter(Scoped):
    """Weights that are set stay borrowed until they are unset, and every refit reads them."""

    __slots__ = ("__weakref__", "_given", "_log", "_native", "max_threads", "weights_validation")
    error_recorder = ErrorRecorder()

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        if not isinstance(engine, ICudaEngine):
            raise TypeError(f"expected an ICudaEngine, not {type(engine).__name__}")
        self._log = Log(logger)
        self._native = _native.Refitter(engine._native)
        self._given: dict[str, Weights] = {}
        self.max_threads, self.weights_validation = 1, True

    @property
    def logger(self) -> ILogger:
        return self._log.logger

    def get_all_weights(self) -> list[str]:
        return _names(self._native.all_uses())

    def get_missing_weights(self) -> list[str]:
        return _names(self._native.missing_uses())

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        return _layers_and_roles(self._native.all_uses())

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        return _layers_and_roles(self._native.missing_uses())

    def get_weights_prototype(self, weights_name: str) -> Weights:
        with self._log.catching():
            dtype, count = self._native.prototype(weights_name)
            return Weights(DataType(dtype), 0, count)
        return Weights(DataType.FLOAT, 0, -1)

    def set_named_weights(
        self, name: str, weights: WeightsLike, location: TensorLocation = TensorLocation.HOST
    ) -> bool:
        given = weights if isinstance(weights, Weights) else Weights(weights)
        on_device = TensorLocation(location) is TensorLocation.DEVICE
        with self._log.catching():
            self._native.set(name, int(given.dtype), given._address, given.size, on_device)
            self._given[name] = given
            return True
        return False

    def set_weights(self, layer_name: str, role: WeightsRole, weights: WeightsLike) -> bool:
        with self._log.catching():
            name = self._native.name_of(layer_name, int(WeightsRole(role)))
            return self.set_named_weights(name, weights)
        return False

    def get_named_weights(self, weights_name: str) -> Weights:
        self.get_weights_location(weights_name)  # Logs an error if they are not set.
        return self._given.get(weights_name, Weights())

    def get_weights_location(self, weights_name: str) -> TensorLocation:
        with self._log.catching():
            if self._native.is_on_device(weights_name):
                return TensorLocation.DEVICE
        return TensorLocation.HOST

    def unset_named_weights(self, weights_name: str) -> bool:
        was_set = self._native.unset(weights_name)
        self._given.pop(weights_name, None)
        return was_set

    def refit_cuda_engine(self) -> bool:
        return self._refit(None)

    def refit_cuda_engine_async(self, stream_handle: Any) -> bool:
        """Reads the weights in the stream's order, and has finished when it returns."""
        return self._refit(to_address(stream_handle))

    def _refit(self, stream: int | None) -> bool:
        with self._log.catching():
            self._native.refit(stream)
            return True
        return False


class OnnxParserRefitter(Scoped):
    """Refits at once, so that `refit_cuda_engine` has nothing left to do."""

    __slots__ = ("__weakref__", "_errors", "_log", "_refitter")

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        self._refitter, self._log = refitter, Log(logger)
        self._errors: list[ParserError] = []

    def refit_from_bytes(self, model: Any, path: PathLike | None = None) -> bool:
        content = to_buffer(model, "the model (unless refit_from_file reads it)")
        return self._take(self._refitter._native.refit_from_bytes(content, Path(path or "")))

    def refit_from_file(self, model: PathLike) -> bool:
        return self._take(self._refitter._native.refit_from_file(Path(os.fsdecode(model))))

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError | None:
        return self._errors[index] if 0 <= index < len(self._errors) else None

    def clear_errors(self) -> None:
        self._errors.clear()

    def _take(self, errors: "list[_native._ParserError]") -> bool:
        for facts in errors:
            self._errors.append(ParserError(*facts))
            self._log.error(self._errors[-1])
        return not errors


def _names(uses: list[tuple[str, str, int]]) -> list[str]:
    return list(dict.fromkeys(name for name, _, _ in uses))


def _layers_and_roles(uses: list[tuple[str, str, int]]) -> tuple[list[str], list[WeightsRole]]:
    return [layer for _, layer, _ in uses], [WeightsRole(role) for _, _, role in uses]
