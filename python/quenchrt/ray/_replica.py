"""The Ray Serve deployment that runs a plan."""

import asyncio
from typing import Any, NamedTuple

import ray
from ray import serve

from .._arguments import to_count
from .._engine import Engine, TensorInfo
from .._native import Error
from ._batching import Answer, Arrays, Batcher, check_batchable, run_group
from ._loopback import confine_replica
from ._plans import Parcel, Plan, pack

_RUNS_AT_ONCE = 2
"""One's copies overlap the other's kernels."""


class Description(NamedTuple):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]


class Replica:
    def __init__(self, parcel: Parcel, max_batch_size: int, batch_wait: float) -> None:
        confine_replica()
        self._parcel = parcel
        self._most_rows = max_batch_size
        self._batch_wait = batch_wait
        self._engine: Engine | None = self._open()
        self._changing = asyncio.Lock()
        self._batcher = Batcher(self._run, max_batch_size, _RUNS_AT_ONCE)

    async def __call__(self, feeds: Arrays) -> Arrays:
        return (await self.answer(feeds)).outputs

    async def answer(self, feeds: Arrays) -> Answer:
        return await self._batcher.answer(feeds, self._batch_wait)

    async def answer_each(self, requests: list[Arrays]) -> list[Answer | Error]:
        """For requests that have done their waiting."""
        return await self._batcher.answer_each(requests, 0)

    async def batching(self) -> tuple[int, float, int]:
        """The most rows, the wait, and how many runs keep all the replicas busy."""
        replicas = serve.get_replica_context().world_size
        return self._most_rows, self._batch_wait, _RUNS_AT_ONCE * replicas

    async def describe(self) -> Description:
        engine = self._loaded()
        return Description(engine.inputs, engine.outputs)

    async def is_loaded(self) -> bool:
        return self._engine is not None

    async def load(self) -> None:
        """The engine at hand answers until the new one is ready, and stays if that fails."""
        async with self._changing:
            self._engine = await asyncio.to_thread(self._open)

    async def unload(self) -> None:
        async with self._changing:
            self._engine = None

    def _open(self) -> Engine:
        engine = self._parcel.open()
        if self._most_rows:
            check_batchable(engine)
        return engine

    def _loaded(self) -> Engine:
        if self._engine is None:
            raise Error("the model is unloaded. Load it first")
        return self._engine

    async def _run(self, group: list[Arrays]) -> list[Answer | Error]:
        return await asyncio.to_thread(run_group, self._loaded(), group, self._most_rows > 0)


def deployment(
    plan: Plan,
    *,
    replicas: int | None = None,
    gpus: float | None = None,
    cpus: float = 1,
    max_batch_size: int = 0,
    batch_wait: float = 0.002,
    ship: bool = True,
    ignore_code: bool | None = None,
    **options: Any,
) -> serve.Application:
    """Gives a Ray Serve application whose handle takes feeds, as `Engine.run` does.

    Args:
        plan: An engine, or the path or the content of a plan.
        replicas: By default one for each GPU of the cluster, or else one.
        gpus: For each replica. By default 1 if the cluster has any; 0 runs on the CPU.
        cpus: For each replica, which runs that many threads.
        max_batch_size: Joins waiting requests along their first axis, up to this many rows. That is
            right only for a model that treats each row by itself, so it is off by default.
        batch_wait: The most seconds that a request waits for others to join it.
        ship: Whether to send a file through Ray, which keeps it for as long as this process lives.
            If not, each node opens that path.
        ignore_code: As for `quenchrt.load`: False trusts the plan's machine code, which spares each
            node compiling it. An engine's code is trusted by default.
        options: For `serve.deployment`, such as `name` or `autoscaling_config`.
    """
    to_count(max_batch_size, "max_batch_size")
    if not batch_wait >= 0:
        raise Error(f"batch_wait is {batch_wait}, which is not a number of seconds")
    parcel = pack(plan, ship, ignore_code)
    cluster_gpus = ray.cluster_resources().get("GPU", 0)
    if gpus is None:
        gpus = min(cluster_gpus, 1)
    if replicas is None and "autoscaling_config" not in options:
        replicas = max(int(cluster_gpus / gpus), 1) if gpus else 1

    defaults: dict[str, Any] = {
        "name": "Quench",
        # The next run's requests are already there when one ends.
        "max_ongoing_requests": (_RUNS_AT_ONCE + 1) * max(max_batch_size, 2),
        "max_queued_requests": 1024,
    }
    if replicas is not None:
        defaults["num_replicas"] = replicas
    resources = {"num_cpus": cpus, "num_gpus": gpus, **options.pop("ray_actor_options", {})}
    made = serve.deployment(**defaults | options, ray_actor_options=resources)(Replica)
    application: serve.Application = made.bind(parcel, max_batch_size, batch_wait)
    return application
