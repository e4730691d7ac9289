"""Draws the README's chart from the ratios in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "speed.svg"
_WORKS = {
    "1b-full": "1B, all weights",
    "8b-lora": "8B, LoRA",
    "8b-qlora": "8B, QLoRA",
    "qwen3.5-2b-lora": "Qwen3.5-2B, LoRA",
    "gpt-oss-20b-lora": "gpt-oss-20b, LoRA",
}
_COLOURS = {"llmft": "#0969da", "Unsloth": "#6e7781", "Tuned TRL": "#afb8c1"}
_WIDTH, _LEFT, _LONGEST_BAR, _TOP, _ROW, _GAP = 680, 230, 390, 44, 24, 12


def speeds_of(work: str, manual: str) -> dict[str, float]:
    """As shares of llmft's. A table's `Ratio` column follows its peer's."""
    speeds = {"llmft": 1.0}
    for table in re.findall(r"(?:^\|.*\n)+", manual, re.MULTILINE):
        header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows:
            if "Ratio" in header and row[0] == f"`{work}`":
                speeds[header[header.index("Ratio") - 1]] = 1 / float(row[header.index("Ratio")])
    return dict(sorted(speeds.items(), key=lambda item: -item[1]))


def chart() -> str:
    """On a white ground, so that it reads the same on a dark page."""
    manual, parts, top = (DOCS / "performance.md").read_text(encoding="utf-8"), [], _TOP
    speeds = {title: speeds_of(work, manual) for work, title in _WORKS.items()}
    best = max(max(own.values()) for own in speeds.values())
    for title, own in speeds.items():
        parts.append(f'<text x="12" y="{top + 15}" font-weight="bold">{title}</text>')
        for name, speed in own.items():
            length = round(_LONGEST_BAR * speed / best)
            parts += [
                f'<text x="{_LEFT - 8}" y="{top + 15}" text-anchor="end">{name}</text>',
                f'<rect x="{_LEFT}" y="{top}" width="{length}" height="20" fill="{_COLOURS[name]}"/>',
                f'<text x="{_LEFT + length + 8}" y="{top + 15}">{speed:.0%}</text>',
            ]
            top += _ROW
        top += _GAP
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}" font-family="sans-serif" '
        'font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="12" y="26">Tokens a second on one NVIDIA H100 or H200, as a share of llmft\'s</text>',
    ]
    return "\n".join([*frame, *parts, "</svg>"]) + "\n"


if __name__ == "__main__":
    CHART.write_text(chart(), encoding="utf-8")
