"""Shows an engine's layers, which are Quench's fused steps."""

import json
from typing import TYPE_CHECKING, Any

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
        layers = self._engine._layer_information()["Layers"]
        if not 0 <= layer_index < len(layers):
            self._engine._log.error(f"there is no layer {layer_index} among {len(layers)}")
            return None
        spell = json.dumps if format is LayerInformationFormat.JSON else _one_line
        return spell(layers[layer_index]) + "\n"

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        information = self._engine._layer_information()
        if format is LayerInformationFormat.JSON:
            return json.dumps(information, indent=1) + "\n"
        return "\n".join(
            f"{title}:\n" + "".join(_one_line(item) + "\n" for item in items)
            for title, items in information.items()
        )


def _one_line(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_one_line(item)}" for key, item in value.items())
    if isinstance(value, list):
        items = (f"{{ {_one_line(x)} }}" if isinstance(x, dict) else str(x) for x in value)
        return f"[{', '.join(items)}]"
    return str(value)
