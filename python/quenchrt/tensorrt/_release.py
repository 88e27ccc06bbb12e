"""The release of TensorRT that scripts are told they run on, and what release 11 removed."""

from typing import TypeVar

from .. import _native

VERSION = _native.tensorrt_version()
RELEASE = int(VERSION.partition(".")[0])

_Class = TypeVar("_Class", bound=type)


class GoneIn11:
    """Decorates a class. Scripts probe for these names, to learn whether types are strong."""

    def __init__(self, *names: str) -> None:
        self._names = names if RELEASE >= 11 else ()

    def __call__(self, owner: _Class) -> _Class:
        for name in self._names:
            delattr(owner, name)
        return owner
