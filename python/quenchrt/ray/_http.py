"""The HTTP routes of the Open Inference protocol, in front of some deployments."""

import asyncio
import re
import zlib
from collections.abc import Mapping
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

_NAME = r"[\w.-]+"
_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(ready|config|infer))?")
_HEADER_LENGTH = "Inference-Header-Content-Length"
_ATTEMPTS = 3


class OpenInference:
    def __init__(self, models: Mapping[str, Any], max_request_bytes: int, timeout: float) -> None:
        self._models = models
        self._limit = max_request_bytes
        self._timeout = timeout

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except HTTPException as error:
            return JSONResponse({"error": _printable(error.detail)}, error.status_code)
        except Error as error:
            return JSONResponse({"error": _printable(str(error))}, 400)

    async def _route(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope["root_path"]).rstrip("/")
        match = _MODEL_ROUTE.fullmatch(path)
        if match is None and path not in ("/v2", "/v2/health/live", "/v2/health/ready"):
            raise HTTPException(404, f"there is no route {path}. They start at /v2")
        method = "POST" if match and match[3] == "infer" else "GET"
        if request.method != method:
            raise HTTPException(405, f"{path} takes {method}")
        if match is None:
            return await self._about_server(path)

        name, version, action = match.groups()
        if name not in self._models:
            raise HTTPException(404, f'there is no model "{name}", only {", ".join(self._models)}')
        if version not in (None, "1"):
            raise HTTPException(404, f'the model "{name}" has only version 1')
        if action == "infer":
            return await self._infer(name, request)
        return await self._about_model(name, action)

    async def _about_server(self, path: str) -> Response:
        if path == "/v2":
            extensions = ["binary_tensor_data", "model_configuration"]
            about = {"name": "quench", "version": _native.version, "extensions": extensions}
            return JSONResponse(about)
        if path == "/v2/health/ready":
            await asyncio.gather(*(self._call(name, "describe") for name in self._models))
        return Response()

    async def _about_model(self, name: str, action: str | None) -> Response:
        ports = await self._call(name, "describe")
        if action == "ready":
            return Response()
        inputs, outputs = map(_protocol.describe, ports)
        about = {"name": name, "platform": "quench_plan"}
        if action is None:
            return JSONResponse({**about, "versions": ["1"], "inputs": inputs, "outputs": outputs})
        # To Triton's clients, a size of 0 means that `dims` has every axis.
        sides = {"input": list(map(_config, inputs)), "output": list(map(_config, outputs))}
        return JSONResponse({**about, "max_batch_size": 0, **sides})

    async def _infer(self, name: str, request: Request) -> Response:
        inference = _protocol.decode(await self._body(request), request.headers.get(_HEADER_LENGTH))
        answer = await self._call(name, "answer", inference.feeds)
        header, tensors = _protocol.encode(name, inference, answer)
        if not tensors:
            return Response(header, media_type="application/json")
        content = b"".join([header, *tensors])
        return Response(
            content, 200, {_HEADER_LENGTH: str(len(header))}, "application/octet-stream"
        )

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
                return await asyncio.wait_for(pending, self._timeout)
            except RayActorError:
                continue
            except RayTaskError as error:
                raise HTTPException(
                    400 if isinstance(error, Error) else 500, str(error.cause)
                ) from None
            except asyncio.TimeoutError:
                pending.cancel()
                problem = f"gave no answer in {self._timeout:g} s"
                raise HTTPException(504, f'the model "{name}" {problem}. Try again') from None
            except (BackPressureError, DeploymentUnavailableError) as error:
                raise HTTPException(503, f'the model "{name}" takes no requests: {error}') from None
        raise HTTPException(503, f'replicas of "{name}" died in {_ATTEMPTS} attempts. Try again')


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
    **options: Any,
) -> serve.Application:
    """Gives a Ray Serve application with the HTTP routes that Triton's and KServe's clients speak.

    It has no authentication. `serve.run` listens on 127.0.0.1:8000 unless Serve was started with
    other `http_options`.

    Args:
        models: By the name that clients use, what `deployment` gave.
        max_request_bytes: The largest request, both as sent and uncompressed.
        timeout: The most seconds that a request waits for its answer.
        options: For the `serve.deployment` that parses requests, such as `num_replicas`.
    """
    to_count(max_request_bytes, "max_request_bytes")
    if not timeout > 0:
        raise Error(f"timeout is {timeout}, which is not a number of seconds")
    for name, model in models.items():
        if not re.fullmatch(_NAME, name, re.ASCII):
            raise Error(f'the name "{name}" must have only letters, digits, "_", "." and "-"')
        if not isinstance(model, serve.Application):
            raise Error(f'the model "{name}" must come from quenchrt.ray.deployment')
    defaults: dict[str, Any] = {"max_ongoing_requests": 1024, "ray_actor_options": {"num_cpus": 0}}
    made = serve.deployment(**defaults | options)(OpenInference)
    application: serve.Application = made.bind(dict(models), max_request_bytes, timeout)
    return application
