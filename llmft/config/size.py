"""Amounts of memory, as a config writes them and as messages show them."""

import math
import re

GIB = 2**30
_UNITS = {"kib": 2**10, "kb": 10**3, "mib": 2**20, "gib": 2**30, "tib": 2**40, "mb": 10**6, "gb": 10**9, "tb": 10**12}


def parse_size(text: str) -> int | None:
    """In bytes, or None if `text` is not a positive number with a unit."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", text.strip().lower())
    return (int(float(match[1]) * _UNITS.get(match[2], 0)) or None) if match else None


def shown(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{math.ceil(size / 2**20)} MiB" if size >= 2**20 else f"{math.ceil(size / 2**10)} KiB"
