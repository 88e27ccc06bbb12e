"""Draws the ratios in results of `python -m bench speed` as an SVG bar chart, on stdout.

Each set of cases has a panel, and all have one scale.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

from bench.cases import ratios_by_set

_LABELS, _BARS, _WIDTH, _TOP, _ROW = 150, 240, 440, 76, 24
_TITLES = {"ten": "The ten cases", "modern": "The modern set", "general": "The general set"}


class Panel(NamedTuple):
    name: str
    hardware: str
    ratios: dict[str, float]


def chart(panels: Sequence[Panel]) -> str:
    unit = _BARS / max(1, *(ratio for panel in panels for ratio in panel.ratios.values()))
    height = _TOP + _ROW * max(len(panel.ratios) for panel in panels) + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH * len(panels)}" '
        f'height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-weight="bold" font-size="15">Speed over torch.compile</text>',
    ]
    for column, panel in enumerate(panels):
        parts += [f'<g transform="translate({_WIDTH * column})">', *_draw(panel, unit), "</g>"]
    return "\n".join([*parts, "</svg>"])


def _draw(panel: Panel, unit: float) -> list[str]:
    mean = statistics.geometric_mean(panel.ratios.values())
    parts = [
        f'<text x="12" y="46" font-weight="bold">'
        f"{_TITLES[panel.name]}: {mean:.2f}, the geometric mean of {len(panel.ratios)}</text>",
        f'<text x="12" y="63">{escape(panel.hardware)}</text>',
    ]
    for row, (case, ratio) in enumerate(panel.ratios.items()):
        y, length = _TOP + _ROW * row, round(unit * ratio)
        parts.append(
            f'<text x="{_LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(case)}</text>'
            f'<rect x="{_LABELS}" y="{y}" width="{length}" height="18" fill="#3b7dd8"/>'
            f'<text x="{_LABELS + length + 6}" y="{y + 14}">{ratio:.2f}</text>'
        )
    even, bottom = _LABELS + round(unit), _TOP + _ROW * len(panel.ratios)
    parts.append(
        f'<path d="M{even} {_TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>'
        f'<text x="{even}" y="{bottom + 16}" text-anchor="middle">torch.compile = 1</text>'
    )
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="the JSON files")
    runs = [json.loads(path.read_text()) for path in parser.parse_args().results]
    panels = [
        Panel(name, run["hardware"], ratios)
        for run in runs
        for name, ratios in ratios_by_set(run["results"]).items()
    ]
    if not panels:
        parser.error("these results have no ratios. Run `python -m bench speed` without --no-peer")
    print(chart(panels))


if __name__ == "__main__":
    main()
