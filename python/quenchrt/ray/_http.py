"""The HTTP routes of the Open Inference protocol, in front of some deployments."""

import asyncio
import copy
import re
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .. import _native
from .._arguments import to_count
from .._native import Error
from . import _protocol
from ._batching import Answer, Arrays, Batcher, send_group
from ._loopback import confine_replica
from ._statistics import Statistics, prometheus_text

_NAME = r"[\w.-]+"
_MODEL = r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_REPOSITORY_MODEL = r"/v2/repository/models/(?P<name>[^/]+)"
_HEADER_LENGTH = "Inference-Header-Content-Length"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]
_ATTEMPTS = 3


class OpenInference:
    def __init__(
        self, models: Mapping[str, Any], max_request_bytes: int, timeout: float, model_control: bool
    ) -> None:
        confine_replica()
        self._models = models
        self._limit = max_request_bytes
        self._timeout = timeout
        self._model_control = model_control
        self._statistics = {name: Statistics() for name in models}
        self._answerers: dict[str, Callable[[Arrays], Awaitable[Answer]]] = {}
        own = serve.get_replica_context()
        self._parsers = serve.get_deployment_handle(
            own.deployment, own.app_name, _check_exists=False
        )
        routes: list[tuple[str, str, Callable[..., Awaitable[Response]]]] = [
            ("POST", _MODEL + "/infer", self._infer),
            ("GET", "/v2", self._server_metadata),
            ("GET", "/v2/health/live", self._server_live),
            ("GET", "/v2/health/ready", self._server_ready),
            ("GET", "/v2/models/stats", self._model_statistics),
            ("GET", _MODEL, self._model_metadata),
            ("GET", _MODEL + "/config", self._model_config),
            ("GET", _MODEL + "/ready", self._model_ready),
            ("GET", _MODEL + "/stats", self._model_statistics),
            ("POST", "/v2/repository/index", self._index),
            ("POST", _REPOSITORY_MODEL + "/load", self._load),
            ("POST", _REPOSITORY_MODEL + "/unload", self._unload),
            ("GET", "/metrics", self._metrics),
        ]
        self._routes = [(method, re.compile(path), handler) for method, path, handler in routes]

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except HTTPException as error:
            return JSONResponse({"error": _printable(error.detail)}, error.status_code)
        except Error as error:
            return JSONResponse({"error": _printable(str(error))}, 400)

    async def _route(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope["root_path"]).rstrip("/")
        for method, pattern, handler in self._routes:
            if match := pattern.fullmatch(path):
                if request.method != method:
                    raise HTTPException(405, f"{path} takes {method}")
                return await handler(request, *self._model_in(match))
        raise HTTPException(404, f"there is no route {path}. They start at /v2")

    def _model_in(self, route: re.Match[str]) -> list[str]:
        """Its name, if the route has one."""
        if (name := route.groupdict().get("name")) is None:
            return []
        if name not in self._models:
            raise HTTPException(404, f'there is no model "{name}", only {", ".join(self._models)}')
        if route.groupdict().get("version") not in (None, "1"):
            raise HTTPException(404, f'the model "{name}" has only version 1')
        return [name]

    # Health and metadata

    async def _server_metadata(self, _: Request) -> Response:
        about = {"name": "quench", "version": _native.version, "extensions": _EXTENSIONS}
        return JSONResponse(about)

    async def _server_live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def _server_ready(self, _: Request) -> Response:
        """A model that was unloaded on purpose is no obstacle, if its replicas answer."""
        await asyncio.gather(*(self._call(name, "is_loaded") for name in self._models))
        return JSONResponse({"ready": True})

    async def _model_ready(self, _: Request, name: str) -> Response:
        ready = await self._call(name, "is_loaded")
        return JSONResponse({"name": name, "ready": ready}, 200 if ready else 400)

    async def _model_metadata(self, _: Request, name: str) -> Response:
        inputs, outputs = map(_protocol.describe, await self._call(name, "describe"))
        about = {"name": name, "platform": "quench_plan", "versions": ["1"]}
        return JSONResponse({**about, "inputs": inputs, "outputs": outputs})

    async def _model_config(self, _: Request, name: str) -> Response:
        inputs, outputs = map(_protocol.describe, await self._call(name, "describe"))
        sides = {"input": list(map(_config, inputs)), "output": list(map(_config, outputs))}
        # To Triton's clients, a size of 0 means that `dims` has every axis.
        return JSONResponse({"name": name, "platform": "quench_plan", "max_batch_size": 0, **sides})

    # Statistics

    async def own_statistics(self) -> dict[str, Statistics]:
        return copy.deepcopy(self._statistics)

    async def _all_statistics(self) -> dict[str, Statistics]:
        """Each process that parses requests counts its own."""
        replies = self._parsers.broadcast("own_statistics")
        results = await replies.results_async(timeout_s=self._timeout, return_exceptions=True)
        # A sum that left out a living process would look like a restart to Prometheus.
        shares = [result for result in results if not isinstance(result, RayActorError)]
        if any(isinstance(share, Exception) for share in shares):
            raise HTTPException(503, "not all the statistics could be gathered. Try again")
        return {name: sum((share[name] for share in shares), Statistics()) for name in self._models}

    async def _model_statistics(self, _: Request, *names: str) -> Response:
        statistics = await self._all_statistics()
        entries = [statistics[name].for_triton(name) for name in names or self._models]
        return JSONResponse({"model_stats": entries})

    async def _metrics(self, _: Request) -> Response:
        text = prometheus_text(await self._all_statistics())
        return Response(text, media_type="text/plain; version=0.0.4")

    # The repository

    async def _index(self, request: Request) -> Response:
        only_ready, _ = _protocol.decode_control(await self._body(request))
        entries = await asyncio.gather(*map(self._index_entry, self._models))
        return JSONResponse([e for e in entries if e["state"] == "READY" or not only_ready])

    async def _index_entry(self, name: str) -> dict[str, str]:
        try:
            reason = "" if await self._call(name, "is_loaded") else "unloaded"
        except HTTPException as error:
            reason = _printable(error.detail)
        state = "UNAVAILABLE" if reason else "READY"
        return {"name": name, "version": "1", "state": state, "reason": reason}

    async def _load(self, request: Request, name: str) -> Response:
        _, parameters = _protocol.decode_control(await self._body(request))
        if parameters:
            raise Error("a model is loaded only from its own plan. Leave out the config and files")
        return await self._control(name, "load")

    async def _unload(self, _: Request, name: str) -> Response:
        return await self._control(name, "unload")

    async def _control(self, name: str, method: str) -> Response:
        """There is no timeout, since a load may have to tune."""
        if not self._model_control:
            remedy = "Start the server with --model-control, or pass model_control=True"
            raise HTTPException(403, f"clients may not {method} models. {remedy}")
        with _as_http_errors(name):
            try:
                await self._models[name].broadcast(method).results_async()
            except RayActorError:
                raise HTTPException(503, f'a replica of "{name}" died. Try again') from None
        return Response()

    # Inference

    async def _infer(self, request: Request, name: str) -> Response:
        statistics = self._statistics[name]
        with statistics.request():
            body, length = await self._body(request), request.headers.get(_HEADER_LENGTH)
            ports = await self._call(name, "describe") if length == "0" else None
            start = time.perf_counter_ns()
            if ports is None:
                inference = _protocol.decode(body, length)
            else:
                inference = _protocol.decode_raw(body, ports.inputs)
            decoded = time.perf_counter_ns()
            answer = await self._answer(name, inference.feeds)
            answered = time.perf_counter_ns()
            response = _response(*_protocol.encode(name, inference, answer))
            encoded = time.perf_counter_ns()
            statistics.add_answer(answer, decoded - start, answered - decoded, encoded - answered)
        return response

    async def _answer(self, name: str, feeds: Arrays) -> Answer:
        """A call through Ray costs a millisecond, so requests that can be joined share one."""
        if name not in self._answerers:
            most_rows, wait, busy_at = await self._call(name, "batching")
            send = partial(self._call, name, "answer_each")
            batcher = Batcher(partial(send_group, send), most_rows, busy_at=busy_at)
            joined, alone = partial(batcher.answer, wait=wait), partial(self._call, name, "answer")
            self._answerers.setdefault(name, joined if most_rows else alone)
        return await self._answerers[name](feeds)

    async def _body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("Content-Length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            self._check_size(len(body))

        encoding = request.headers.get("Content-Encoding", "identity")
        if encoding == "identity":
            return bytes(body)
        if encoding not in ("gzip", "deflate"):
            raise HTTPException(415, f'the encoding "{encoding}" is neither gzip nor deflate')
        try:
            either_header = 32 + zlib.MAX_WBITS
            plain = zlib.decompressobj(either_header).decompress(body, self._limit + 1)
        except zlib.error as error:
            raise Error(f"the request is not {encoding} data: {error}") from None
        self._check_size(len(plain))
        return plain

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            remedy = "Send fewer rows, or raise max_request_bytes"
            raise HTTPException(413, f"the request is over {self._limit} bytes. {remedy}")

    async def _call(self, name: str, method: str, *arguments: Any) -> Any:
        """Running a model changes nothing, so a call whose replica dies is made again."""
        for _ in range(_ATTEMPTS):
            pending = getattr(self._models[name], method).remote(*arguments)
            try:
                with _as_http_errors(name):
                    return await asyncio.wait_for(pending, self._timeout)
            except RayActorError:
                continue
            except asyncio.TimeoutError:
                pending.cancel()
                problem = f"gave no answer in {self._timeout:g} s"
                raise HTTPException(504, f'the model "{name}" {problem}. Try again') from None
        raise HTTPException(503, f'replicas of "{name}" died in {_ATTEMPTS} attempts. Try again')


@contextmanager
def _as_http_errors(name: str) -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        raise HTTPException(400 if isinstance(error, Error) else 500, str(error.cause)) from None
    except (BackPressureError, DeploymentUnavailableError) as error:
        raise HTTPException(503, f'the model "{name}" takes no requests: {error}') from None


def _response(header: bytes, tensors: list[bytes]) -> Response:
    if not tensors:
        return Response(header, media_type="application/json")
    content = b"".join([header, *tensors])
    return Response(content, 200, {_HEADER_LENGTH: str(len(header))}, "application/octet-stream")


def _config(port: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": port["name"], "data_type": f"TYPE_{port['datatype']}", "dims": port["shape"]}


def _printable(message: str) -> str:
    """JSON text may hold lone surrogates, which UTF-8 cannot."""
    return message.encode(errors="backslashreplace").decode()


def open_inference(
    models: Mapping[str, serve.Application],
    *,
    max_request_bytes: int = 64 << 20,
    timeout: float = 60,
    model_control: bool = False,
    **options: Any,
) -> serve.Application:
    """Gives a Ray Serve application with the HTTP routes that Triton's and KServe's clients speak.

    It has no authentication. `serve.run` listens on 127.0.0.1:8000 unless Serve was started with
    other `http_options`.

    Args:
        models: By the name that clients use, what `deployment` gave.
        max_request_bytes: The largest request, both as sent and uncompressed.
        timeout: The most seconds that a request waits for its answer.
        model_control: Whether clients may unload these models, and load them again.
        options: For the `serve.deployment` that parses requests, such as `num_replicas`.
    """
    return bind(OpenInference, models, max_request_bytes, timeout, model_control, options)


def bind(
    routes: type[OpenInference],
    models: Mapping[str, serve.Application],
    max_request_bytes: int,
    timeout: float,
    model_control: bool,
    options: Mapping[str, Any],
    *more: Any,
) -> serve.Application:
    """`more` goes to the constructor of `routes`."""
    to_count(max_request_bytes, "max_request_bytes")
    if not timeout > 0:
        raise Error(f"timeout is {timeout}, which is not a number of seconds")
    for name, model in models.items():
        if not re.fullmatch(_NAME, name, re.ASCII):
            raise Error(f'the name "{name}" must have only letters, digits, "_", "." and "-"')
        if not isinstance(model, serve.Application):
            raise Error(f'the model "{name}" must come from quenchrt.ray.deployment')
    defaults: dict[str, Any] = {"max_ongoing_requests": 1024, "ray_actor_options": {"num_cpus": 0}}
    made = serve.deployment(**{**defaults, **options})(routes)
    application: serve.Application = made.bind(
        dict(models), max_request_bytes, timeout, model_control, *more
    )
    return application
