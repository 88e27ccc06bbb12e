"""Loggers, through which failures are reported."""

import os
import re
import time
import traceback

from .. import _native
from . import _enums
from ._basics import Scoped
from ._enums import Severity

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


class Log:
    """Quench's side of a user's logger."""

    def __init__(self, logger: ILogger) -> None:
        if not callable(getattr(logger, "log", None)):
            raise TypeError(f"expected a Logger or an ILogger, not {type(logger).__name__}")
        self.logger = logger

    def write(self, severity: Severity, message: object) -> None:
        try:
            self.logger.log(severity, str(message))
        except Exception:  # A faulty logger should not undo a build.
            traceback.print_exc()

    def error(self, message: object) -> bool:
        """Gives False, which is how most calls fail."""
        self.write(Severity.ERROR, message)
        return False

    def warning(self, message: object) -> None:
        self.write(Severity.WARNING, message)

    def introduce(self) -> None:
        self.write(Severity.INFO, _native.tensorrt_introduction())

    def engine_options(self) -> _native.Options:
        """Options whose messages come here."""
        options = _native.Options()
        options.set_log(self._write_native)
        return options

    def _write_native(self, level: int, message: str) -> None:
        severity = Severity(level + 1)
        # A script that passes device pointers cannot survive this, so it must not go unseen.
        if message.startswith("using the CPU") and not os.environ.get("QUENCH_DEVICE"):
            severity = Severity.WARNING
            message += ". Addresses must be of host memory. QUENCH_DEVICE=cpu silences this"
        self.write(severity, message)
