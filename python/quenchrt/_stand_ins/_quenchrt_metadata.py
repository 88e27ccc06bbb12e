"""Lets `importlib.metadata` find `tensorrt`. quenchrt.pth imports this as Python starts, so it
imports nothing until it is asked.

Only a search by that name is answered. Installers list all distributions instead, so to them
`tensorrt` is not installed.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` is slow.
if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder


class Finder:
    @staticmethod
    def find_spec(*arguments: object) -> None:
        """It has no modules."""

    @staticmethod
    def find_distributions(context: "DistributionFinder.Context") -> "list[Distribution]":
        if (context.name or "").lower() != "tensorrt" or context.path != sys.path:
            return []
        from quenchrt._distribution import StandInDistribution

        return [StandInDistribution()]


def install() -> None:
    """Behind NVIDIA's package, except under `python -m quenchrt`."""
    takes_over = os.path.dirname(__file__) in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if Finder in sys.meta_path:
        sys.meta_path.remove(Finder)
    sys.meta_path.insert(0 if takes_over else len(sys.meta_path), Finder)
