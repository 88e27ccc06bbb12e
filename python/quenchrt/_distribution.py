"""What `importlib.metadata` says of `tensorrt`, where Quench stands in for it."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from . import _native


class StandInDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        return (
            "Metadata-Version: 2.1\n"
            "Name: tensorrt\n"
            f"Version: {_native.tensorrt_version()}\n"
            f"Summary: {_native.tensorrt_introduction()}\n"
        )

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / "_stand_ins" / path
