"""The HTTP routes on a port of their own.

Serve's proxy is one process, and passing a request on takes it longer than many models take to
answer one. On one machine it is not needed: each process that parses requests listens itself, and
the kernel shares the connections out.
"""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ._http import OpenInference

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 90
_CLOSING_SECONDS = 10


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are Ray's.


class Listener(OpenInference):
    async def __init__(self, *arguments: Any) -> None:  # type: ignore[misc]
        """Takes those of `OpenInference`, and then a host and a port. Serve awaits it."""
        *arguments_of_routes, host, port = arguments
        super().__init__(*arguments_of_routes)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, reuse_port=True)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            self._asgi,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def check_health(self) -> None:
        if self._serving.done():
            self._serving.result()

    async def close(self) -> None:
        """Takes no more requests, and lets those in flight finish."""
        self._server.should_exit = True
        await self._serving

    async def _asgi(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            response = await self(Request(scope, receive))
            await response(scope, receive, send)
