"""Entries in the cache folder. The library keeps that folder small, and counts these too."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from tempfile import mkstemp

from .problems import log

_EXTENSION = ".quench-cache"
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def find(key: str) -> bytes | None:
    if (path := _path(key)) is None:
        return None
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_SIZE], entry[_CHECKSUM_SIZE:]
    if checksum != hashlib.sha256(content).digest():
        log.warning('Quench is rebuilding the damaged cache entry "%s"', path)
        return None
    with suppress(OSError):
        path.touch()  # The longest unused entries are removed first.
    return content


def store(key: str, content: bytes) -> None:
    if (path := _path(key)) is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = mkstemp(_EXTENSION, "partial-", path.parent)
        with open(descriptor, "wb") as file:
            file.write(hashlib.sha256(content).digest() + content)
        os.replace(partial, path)
    except OSError as error:
        log.warning(
            "Quench cannot store to its cache: %s. QUENCH_CACHE names another folder", error
        )


def _path(key: str) -> Path | None:
    folder = os.environ.get("QUENCH_CACHE")
    if folder is None:
        folder = os.path.join(
            os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "quench"
        )
    return Path(folder, f"torch-{key}{_EXTENSION}") if folder else None
