"""A plan as a stage of Ray Data."""

from collections.abc import Mapping
from typing import Any

from .._native import Error
from ._plans import Plan, pack


def predictor(plan: Plan, *, ship: bool = True, ignore_code: bool | None = None) -> type[Any]:
    """Gives a class for `Dataset.map_batches`, of which each worker loads the plan once.

    The columns named as the model's inputs are replaced by its outputs, and the others are kept.
    A worker uses a GPU if `map_batches` gives it one with `num_gpus`.

    Args:
        plan: An engine, or the path or the content of a plan.
        ship: As for `deployment`.
        ignore_code: As for `deployment`.
    """
    parcel = pack(plan, ship, ignore_code)

    class Predictor:
        def __init__(self) -> None:
            self._engine = parcel.open()
            self._inputs = {info.name for info in self._engine.inputs}

        def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
            kept = {name: column for name, column in batch.items() if name not in self._inputs}
            outputs = self._engine.run({name: batch[name] for name in batch.keys() - kept.keys()})
            rows = len(next(iter(batch.values())))
            for name, output in outputs.items():
                if name in kept:
                    raise Error(f'the output "{name}" would replace a column. Rename that column')
                if output.shape[:1] != (rows,):
                    raise Error(
                        f'the output "{name}" has the shape {output.shape}, not one row for each '
                        f"of the batch's {rows}. Export the model without it"
                    )
            return kept | outputs

    return Predictor
