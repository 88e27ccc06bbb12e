"""What `quench serve` does, once its arguments are checked."""

import logging
import math
import os
import re
import signal
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address  # type: ignore[attr-defined]

from .._native import Error
from ._http import OpenInference, bind
from ._listener import Listener
from ._loopback import start_local_ray
from ._replica import deployment

_APPLICATION = "quench"
_MODEL = "model-"
"""Starts the name of each model's deployment."""
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_QUICKER = {
    # Each spares a request two hops between threads.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Up to this size, copying a tensor costs less than the object store's round trips.
    "RAY_max_direct_call_object_size": str(1 << 20),
}
"""For the workers of a Ray of our own. This process has no event loop, and keeps Serve's own."""


def run_server(plans: Mapping[str, Path], options: Namespace) -> None:
    """Serves until SIGINT or SIGTERM, either of which raises KeyboardInterrupt."""
    with _ray(options.address):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        placement = place(nodes, len(plans), options.replicas, options.device)
        application = _application(plans, placement, options)
        with _serve(options):
            parsers = _deploy(application)
            url = f"http://{build_address(options.host, options.port)}"
            device = "GPU" if placement["gpus"] else "CPU"
            print(f"Serving {', '.join(plans)} on the {device} at {url}", flush=True)
            try:
                while True:
                    time.sleep(1)
            finally:
                if options.address == "local":
                    parsers.broadcast("close").results(return_exceptions=True)


@contextmanager
def _ray(address: str) -> Iterator[None]:
    if address == "local":
        for name, value in _QUICKER.items():
            os.environ.setdefault(name, value)
        start_local_ray(logging_level=logging.WARNING)
    else:
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise Error(f'cannot join Ray at "{address}": {error}') from None
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _serve(options: Namespace) -> Iterator[None]:
    if serve.status().proxies or serve.status().applications:
        raise Error(
            "Ray Serve already runs on that cluster, with a host and a port of its own. Add the "
            "plans to it with quenchrt.ray.open_inference, or end it with `serve shutdown`"
        )
    try:
        if options.address == "local":
            serve.start(proxy_location="Disabled", logging_config=_QUIET)
        else:
            http = {"host": options.host, "port": options.port}
            serve.start(http_options=http, logging_config=_QUIET)
        yield
    finally:
        serve.delete(_APPLICATION)  # This lets the requests in flight finish.
        # A cluster outlives this process, and others may have added applications since.
        if options.address != "local" and not serve.status().applications:
            serve.shutdown()


def _deploy(application: serve.Application) -> Any:
    """Gives the handle of the processes that parse requests."""
    try:
        return serve.run(application, name=_APPLICATION, logging_config=_QUIET)
    except RuntimeError as error:
        for name, status in serve.status().applications[_APPLICATION].deployments.items():
            # A replica's failure comes as the text of its traceback.
            if cause := re.search(r"^quenchrt\.Error: (.*)", status.message, re.MULTILINE):
                model = name.removeprefix(_MODEL)
                raise Error(f'cannot serve "{model}": {cause[1]}') from None
        raise Error(str(error)) from None


def _application(
    plans: Mapping[str, Path], placement: dict[str, Any], options: Namespace
) -> serve.Application:
    models = {
        name: deployment(
            plan,
            **placement,
            max_batch_size=options.max_batch_size,
            batch_wait=options.batch_wait,
            ship=options.address != "local",
            ignore_code=options.ignore_code,
            name=_MODEL + name,
            max_constructor_retry_count=1,
        )
        for name, plan in plans.items()
    }
    limits = options.max_request_bytes, options.timeout, options.model_control
    if options.address != "local":
        return bind(OpenInference, models, *limits, {"num_replicas": options.parsers or 1})
    parsers = options.parsers or min(math.ceil(ray.cluster_resources()["CPU"] / 4), 4)
    return bind(Listener, models, *limits, {"num_replicas": parsers}, options.host, options.port)


def place(
    nodes: list[dict[str, float]], models: int, replicas: int | None, device: str
) -> dict[str, Any]:
    """Arguments of `deployment` with which all the models' replicas fit on nodes that have these
    resources. Ray would wait for ever for one that did not."""
    with_gpus = [node for node in nodes if node.get("GPU")] if device != "cpu" else []
    if device == "cuda" and not with_gpus:
        raise Error("Ray finds no GPU. Leave out --device, or name a cluster in --address")
    hosts = with_gpus or [node for node in nodes if node.get("CPU")]
    if not hosts:
        raise Error("the cluster has no CPUs. Start a worker node")
    replicas = replicas or max(int(sum(node["GPU"] for node in with_gpus)), 1)
    on_each = math.ceil(models * replicas / len(hosts))
    cpus, gpus = (min(node.get(kind, 0) for node in hosts) for kind in ("CPU", "GPU"))
    return {
        "replicas": replicas,
        "cpus": _share(cpus, on_each),
        "gpus": min(_share(gpus, on_each), 1) if with_gpus else 0,
    }


def _share(units: float, takers: int) -> float:
    """Ray grants whole units, or ten-thousandths of one."""
    if units >= takers or not units:
        return units // takers
    return 10_000 // math.ceil(takers / units) / 10_000
