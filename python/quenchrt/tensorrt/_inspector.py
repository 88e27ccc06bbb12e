"""Shows an engine's layers, which are Quench's fused steps."""

from typing import TYPE_CHECKING

from ._basics import Scoped
from ._enums import LayerInformationFormat

if TYPE_CHECKING:
    from ._context import IExecutionContext
    from ._engine import ICudaEngine


class EngineInspector(Scoped):
    """Gives only names, unless the engine was built with ProfilingVerbosity.DETAILED."""

    __slots__ = ("__weakref__", "_engine", "execution_context")

    def __init__(self, engine: "ICudaEngine") -> None:
        self._engine = engine
        self.execution_context: IExecutionContext | None = None

    def get_layer_information(self, layer_index: int, format: LayerInformationFormat) -> str | None:
        with self._engine._log.catching():
            return self._engine._inspect().layer_information(layer_index, int(format))
        return None

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        return self._engine._inspect().engine_information(int(format))
