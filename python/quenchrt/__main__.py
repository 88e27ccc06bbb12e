"""Runs a TensorRT script on Quench, even where NVIDIA's package is installed.

usage: python -m quenchrt SCRIPT [ARGS...]
       python -m quenchrt -m MODULE [ARGS...]
"""

import os
import runpy
import shutil
import sys
import sysconfig
from importlib import import_module
from pathlib import Path

from . import _native
from ._takeover import stand_in

_STAND_INS = str(Path(__file__).parent / "_stand_ins")


def _put_first(variable: str, folder: str) -> None:
    rest = os.environ.get(variable)
    os.environ[variable] = os.pathsep.join([folder, rest]) if rest else folder


def _take_over() -> None:
    """In this process, and in those that it starts."""
    sys.path.insert(1, _STAND_INS)
    _put_first("PYTHONPATH", _STAND_INS)
    import_module("_quenchrt_metadata").install()
    # Now, since the script may put another package's folder first.
    for name in "tensorrt", "pytrt":
        stand_in(name)
    scripts = sysconfig.get_path("scripts")
    if shutil.which("trtexec", path=scripts) not in (None, shutil.which("trtexec")):
        _put_first("PATH", scripts)


def main() -> int:
    is_module = sys.argv[1:2] == ["-m"]
    arguments = sys.argv[2 if is_module else 1 :]
    if not arguments or arguments[0].startswith("-"):
        asked = arguments[:1] in (["-h"], ["--help"])
        print(__doc__, end="", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    target = arguments[0]
    if not is_module and not os.path.exists(target):
        print(f'quench: error: there is no script "{target}"', file=sys.stderr)
        return 2

    _take_over()
    print(f"quench: {_native.tensorrt_introduction()}", file=sys.stderr)
    sys.argv = arguments
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(target, run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main())
