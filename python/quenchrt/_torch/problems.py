"""What to say when PyTorch code cannot run on an engine."""

import logging

from .._native import Error

log = logging.getLogger("quenchrt")


class Unsupported(Error):
    """The code cannot be exported or built. Nothing has run, so PyTorch may still run it."""


def root_cause(error: BaseException) -> str:
    """The exporter wraps an error in several others, each with a page of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
