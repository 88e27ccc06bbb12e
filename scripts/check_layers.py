"""Checks that includes in src/ run one way, in the order of the table in docs/architecture.md."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from includes import ROOT, includes_of

SOURCES = ROOT / "src"


@dataclass(frozen=True)
class Layer:
    position: int
    folder: Path
    barred: list[Path]
    """Folders above it that it may not include all the same."""


def read_layers() -> list[Layer]:
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.split("## Folders")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([\w/]+)` \|.*\|(.*)\|$", section, re.MULTILINE)
    return [
        Layer(position, SOURCES / name, [SOURCES / n for n in re.findall(r"`([\w/]+)`", barred)])
        for position, (name, barred) in enumerate(rows)
    ]


def faults_of(file: Path, layers: list[Layer]) -> list[str]:
    def around(path: Path) -> list[Layer]:
        """The layers that hold it, the innermost first."""
        holding = (layer for layer in layers if path.is_relative_to(layer.folder))
        return sorted(holding, key=lambda layer: -len(layer.folder.parts))

    own = around(file)
    if not own:
        return ["its folder is not in the table"]
    barred = [folder for layer in own for folder in layer.barred]
    return [
        f"it may not include {included.relative_to(SOURCES)}"
        for included in includes_of(file)
        if (other := around(included))
        and (other[0].position > own[0].position or any(map(included.is_relative_to, barred)))
    ]


def main() -> int:
    layers = read_layers()
    files = [file for file in sorted(SOURCES.rglob("*")) if file.suffix in (".h", ".cpp", ".inc")]
    faults = [f"{file.relative_to(ROOT)}: {f}" for file in files for f in faults_of(file, layers)]
    faults += [f"{layer.folder} does not exist" for layer in layers if not layer.folder.is_dir()]
    print(*faults, f"layers: {len(files)} files, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
