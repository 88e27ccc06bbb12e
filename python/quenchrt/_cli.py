"""The `quench` and `trtexec` commands, which live in the native module, but for `quench serve`."""

import os
import signal
import sys
from collections.abc import Callable, Sequence

from . import _native


def main() -> int:
    if sys.argv[1:2] == ["serve"]:
        from . import _serve

        return _serve.main(sys.argv[2:])
    os.environ.setdefault("QUENCH_PYTHON", sys.executable)  # For `bench --against`.
    return _run(_native.run_cli)


def trtexec() -> int:
    return _run(_native.run_trtexec)


def _run(command: Callable[[Sequence[bytes]], int]) -> int:
    # Python's handlers would run only after the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return command([os.fsencode(argument) for argument in sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
