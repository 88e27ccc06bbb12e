"""Reads the project's own #include lines."""

import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_SEARCHED = [ROOT / "src", ROOT / "include", ROOT / "include/tensorrt", ROOT / "tests"]


@cache
def includes_of(file: Path) -> list[Path]:
    """The project's files that this one includes directly."""
    names = re.findall(r'^#\s*include ["<]([^">]+)[">]', file.read_text(), re.MULTILINE)
    found = (
        next(
            (folder / name for folder in (file.parent, *_SEARCHED) if (folder / name).is_file()),
            None,
        )
        for name in names
    )
    return [path.resolve() for path in found if path]


def with_includes(file: Path) -> list[Path]:
    """The file, and all of the project's that it includes at any depth."""
    files = [file]
    for known in files:
        files += [path for path in dict.fromkeys(includes_of(known)) if path not in files]
    return files
