"""The README's chart of a benchmark's speeds."""

from html import escape
from typing import Any

_TITLES = {
    "llmft": "llmft",
    "llmft-full-shard": "llmft, FULL_SHARD forced",
    "trl-tuned": "TRL, tuned",
    "trl-default": "TRL, defaults",
    "composer": "Composer, stock",
}
_WIDTH, _LEFT, _LONGEST_BAR, _TOP, _ROW = 680, 200, 400, 44, 30


def bar_chart(work: str, results: dict[str, dict[str, Any]]) -> str:
    """On a white ground, so that it reads the same on a dark page."""
    rates = {
        name: results[name]["tokens_per_second"] for name in [name for name in _TITLES if name in results] or results
    }
    heading = escape(f"Tokens a second: {work} on one {next(iter(results.values()))['device']}")
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_TOP + _ROW * len(rates) + 8}" '
        'font-family="sans-serif" font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="12" y="26" font-weight="bold">{heading}</text>',
    ]
    for row, (name, rate) in enumerate(rates.items()):
        top, length = _TOP + _ROW * row, round(_LONGEST_BAR * rate / max(rates.values()))
        colour = "#0969da" if name.startswith("llmft") else "#afb8c1"
        parts += [
            f'<text x="{_LEFT - 8}" y="{top + 16}" text-anchor="end">{_TITLES.get(name, name)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length}" height="22" fill="{colour}"/>',
            f'<text x="{_LEFT + length + 8}" y="{top + 16}">{rate:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>"]) + "\n"
