"""An object that lives in a process of its own, so that its crash or hang harms nothing else."""

import faulthandler
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Concatenate, Generic, ParamSpec, TypeVar

State = TypeVar("State")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# Workers are forked from a server that has imported torch but never touched CUDA.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["bench.cases"])
_STARTING = threading.Lock()


class WorkerError(Exception):
    """A call raised, crashed or ran out of time."""


class Worker(Generic[State]):
    """Holds a copy of `state` and calls its methods. Whatever it prints goes to `log`."""

    def __init__(self, state: State, log: Path, timeout: float) -> None:
        self._log, self._timeout = log, timeout
        log.parent.mkdir(parents=True, exist_ok=True)
        with _STARTING:
            self._pipe, theirs = _CONTEXT.Pipe()
            self._process = _CONTEXT.Process(target=_serve, args=(state, theirs, log))
            self._process.start()
            theirs.close()

    def __enter__(self) -> "Worker[State]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def call(
        self,
        method: Callable[Concatenate[State, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        try:
            self._pipe.send((method, args, kwargs))
            if not self._pipe.poll(self._timeout):
                self.close()
                raise self._error(method, f"no answer in {self._timeout:g} s")
            answer: tuple[Result, str | None] = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise self._error(method, f"ended with status {self._process.exitcode}") from None
        result, failure = answer
        if failure is not None:
            raise self._error(method, failure)
        return result

    def _error(self, method: Callable[..., object], cause: str) -> WorkerError:
        return WorkerError(f"{method.__qualname__}: {cause} (see {self._log})")


def _serve(state: object, pipe: Connection, log: Path) -> None:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    while True:
        try:
            method, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((method(state, *args, **kwargs), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, f"{type(error).__name__}: {str(error)[:600]}"))
