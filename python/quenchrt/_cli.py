"""The `quench` command, which lives in the native module."""

import os
import signal
import sys

from . import _native


def main() -> int:
    # Python's handlers would run only after the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return _native.run_cli([os.fsencode(argument) for argument in sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
