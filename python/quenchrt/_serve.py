"""The arguments of `quench serve`. They are checked before Ray is imported, which reads its
settings then, and is slow to start."""

import argparse
import math
import os
import re
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import _native
from ._native import Error

_DEVICES = ("auto", "cpu", "cuda")


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    try:
        plans = _name_plans(options.plans)
        if options.device not in _DEVICES:
            raise Error(
                f'"{options.device}" is not a device to serve on. Use auto, cpu or cuda, and '
                "choose GPUs with CUDA_VISIBLE_DEVICES"
            )
        if options.address == "local":
            options.port = _free_port(options.host, options.port)
            # Despite its name, this keeps Ray's own ports on loopback on any system.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        elif options.port == 0:
            raise Error("with --address, --port must name a port")
        try:
            from .ray._server import run_server
        except ImportError as error:
            raise Error(str(error)) from None
        run_server(plans, options)
    except Error as error:
        print(f"quench: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "quench serve",
        description="Serves plans over HTTP, to Triton's and KServe's clients, until interrupted.",
        allow_abbrev=False,
    )

    def option(
        flag: str, form: str, kind: Callable[[str], object], default: object, text: str
    ) -> None:
        usual = "" if default is None else "; %(default)s by default"
        parser.add_argument(flag, metavar=form, type=kind, default=default, help=text + usual)

    parser.add_argument(
        "plans", nargs="+", metavar="[NAME=]PLAN", help="Served as NAME, or as the file's stem"
    )
    device = os.environ.get("QUENCH_DEVICE") or "auto"
    option("--host", "H", str, "127.0.0.1", "Where to listen. There is no authentication")
    option("--port", "P", _number(int, 0, 65535), 8000, "0 takes a free one")
    option("--address", "RAY", str, "local", "A Ray cluster to join")
    option("--device", "D", str.lower, device, "auto, cpu or cuda")
    option("--replicas", "N", _number(int, 1), None, "Of each plan; by default one for each GPU")
    option("--max-batch-size", "ROWS", _number(int, 0), 0, "Join requests up to this size")
    option("--batch-wait", "S", _number(float, 0), 0.002, "How long a request waits for others")
    option("--parsers", "N", _number(int, 1), None, "Processes that decode and encode requests")
    option("--max-request-bytes", "N", _number(int, 1), 64 << 20, "The largest request")
    option("--timeout", "S", _number(float, 0.001), 60, "How long a request waits for its answer")
    parser.add_argument(
        "--model-control", action="store_true", help="Let clients unload and reload these plans"
    )
    code = parser.add_mutually_exclusive_group()
    for flag, ignore, text in [
        ("--trust-code", False, "Run the machine code in the plans, rather than compile it"),
        ("--ignore-code", True, "Leave that code unread, even if QUENCH_TRUST_CODE is 1"),
    ]:
        code.add_argument(flag, dest="ignore_code", action="store_const", const=ignore, help=text)
    return parser


def _number(
    kind: Callable[[str], float], least: float, most: float = math.inf
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if kind(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is more than {most}")
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number from {least} on")
        return kind(text)

    return number


def _name_plans(arguments: Sequence[str]) -> dict[str, Path]:
    plans: dict[str, Path] = {}
    for argument in arguments:
        named = re.fullmatch(r"([^/=]+)=(.+)", argument)
        path = Path(named[2] if named else argument)
        name = named[1] if named else path.stem
        if not path.is_file():
            raise Error(f'there is no file "{path}"')
        if not _native.is_plan(path):
            raise Error(f'"{path}" is not a Quench plan. Make one with `quench build`')
        if name in plans or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise Error(
                f'cannot serve "{path}" as "{name}": each plan needs a name of its own, of '
                'letters, digits, "_", "." and "-". Write it as NAME=PLAN'
            )
        plans[name] = path
    return plans


def _free_port(host: str, port: int) -> int:
    """Ray would share a port with another Ray's server, and each would get some of the requests."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise Error(f"cannot listen: {error.strerror}. Give another --host or --port") from None
