"""Rewrites the table in docs/operators.md from the importer's own tables."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IMPORTER = ROOT / "src" / "import"
PAGE = ROOT / "docs" / "operators.md"
_TABLE = re.compile(r"\| File \| Operators \|\n(\|.*\n)*")


def operators_by_file() -> dict[str, list[str]]:
    files = {}
    for source in sorted(IMPORTER.glob("ops/*.cpp")) + sorted(IMPORTER.glob("contrib/*.cpp")):
        _, _, table = source.read_text().partition("_operators() {")
        if names := re.findall(r'\{"(\w+)",', table):
            files[str(source.relative_to(IMPORTER)).removeprefix("ops/")] = names
    return files


def updated_page() -> str:
    rows = [f"| `{name}` | {', '.join(names)} |" for name, names in operators_by_file().items()]
    table = "\n".join(["| File | Operators |", "| --- | --- |", *rows, ""])
    return _TABLE.sub(table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(updated_page())
