"""Loggers, through which failures are reported."""

import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import _native
from .._native import Error
from . import _enums
from ._basics import Scoped
from ._enums import ErrorCodeTRT, Severity

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


class ILogger(Scoped):
    """Subclass this and override `log`. Any thread may call it."""

    Severity = _enums.Severity
    INTERNAL_ERROR = _enums.Severity.INTERNAL_ERROR
    ERROR = _enums.Severity.ERROR
    WARNING = _enums.Severity.WARNING
    INFO = _enums.Severity.INFO
    VERBOSE = _enums.Severity.VERBOSE

    def log(self, severity: _enums.Severity, msg: str) -> None:
        raise NotImplementedError("a subclass of ILogger must define log(severity, msg)")


class Logger(ILogger):
    """Prints to stdout."""

    def __init__(self, min_severity: Severity = Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Severity, msg: str) -> None:
        if int(severity) > int(self.min_severity):
            return
        # Names from a model must not drive the terminal.
        text = _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", msg)
        stamp = time.strftime("%m/%d/%Y-%H:%M:%S")
        print(f"[{stamp}] [TRT] [{'FEWIV'[severity]}] {text}\n", end="", flush=True)


class IErrorRecorder:
    """Subclass this to be told of an object's errors, in place of its logger."""

    MAX_DESC_LENGTH = 127

    def report_error(self, val: ErrorCodeTRT, desc: str) -> bool:
        raise NotImplementedError("an IErrorRecorder must define report_error")


class ErrorRecorder:
    """The property `error_recorder`, of an object that has a Log of its own."""

    def __get__(self, owner: Any, kind: object = None) -> IErrorRecorder | None:
        return None if owner is None else owner._log.recorder

    def __set__(self, owner: Any, recorder: IErrorRecorder | None) -> None:
        owner._log.recorder = recorder


class Log:
    """Quench's side of a user's logger and error recorder."""

    def __init__(self, logger: ILogger, recorder: IErrorRecorder | None = None) -> None:
        if not callable(getattr(logger, "log", None)):
            raise TypeError(f"expected a Logger or an ILogger, not {type(logger).__name__}")
        self.logger, self.recorder = logger, recorder

    def inherited(self) -> "Log":
        """For an object that this one's owner makes, whose recorder may then be changed."""
        return Log(self.logger, self.recorder)

    def write(self, severity: Severity | int, message: object) -> None:
        try:
            if self.recorder is not None and int(severity) <= int(Severity.ERROR):
                self.recorder.report_error(ErrorCodeTRT.UNSPECIFIED_ERROR, str(message))
            else:
                self.logger.log(Severity(severity), str(message))
        except Exception:  # A faulty logger should not undo a build.
            traceback.print_exc()

    def error(self, message: object) -> bool:
        """Gives False, which is how most calls fail."""
        self.write(Severity.ERROR, message)
        return False

    def catching(self) -> "_Catching":
        """Logs an Error, after which the code that follows the block gives the failure's result."""
        return _Catching(self)

    @contextmanager
    def raising(self) -> Iterator[None]:
        """For the few calls that in TensorRT also raise RuntimeError."""
        try:
            yield
        except Error as error:
            self.error(error)
            raise RuntimeError(str(error)) from None

    def introduce(self) -> None:
        self.write(Severity.INFO, _native.tensorrt_introduction())


class _Catching:
    """A class, since type checkers take it that a generator's block swallows no exception."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Error):
            self._log.error(error)
        return isinstance(error, Error)
