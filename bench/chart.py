"""Draws the ratios in a result of `python -m bench speed` as an SVG bar chart, on stdout."""

import argparse
import json
from pathlib import Path
from xml.sax.saxutils import escape

_LEFT, _TOP, _ROW, _BARS, _WIDTH = 130, 40, 24, 400, 600


def chart(hardware: str, ratios: dict[str, float]) -> str:
    unit = _BARS / max(ratios.values())
    bottom = _TOP + _ROW * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="22" font-weight="bold">'
        f"Speed over torch.compile, {escape(hardware)}</text>",
    ]
    for row, (case, ratio) in enumerate(ratios.items()):
        y, length = _TOP + _ROW * row, round(unit * ratio)
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(case)}</text>'
            f'<rect x="{_LEFT}" y="{y}" width="{length}" height="18" fill="#3b7dd8"/>'
            f'<text x="{_LEFT + length + 6}" y="{y + 14}">{ratio:.2f}</text>'
        )
    even = _LEFT + round(unit)
    parts.append(
        f'<path d="M{even} {_TOP - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>'
        f'<text x="{even}" y="{bottom + 16}" text-anchor="middle">torch.compile = 1</text></svg>'
    )
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the JSON file")
    run = json.loads(parser.parse_args().result.read_text())
    print(chart(run["hardware"], {row["case"]: row["ratio"] for row in run["results"]}))


if __name__ == "__main__":
    main()
