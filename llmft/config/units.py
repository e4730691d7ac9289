"""Durations such as `3ep` and sizes such as `24GiB`, as a config writes them."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

_PATTERN = re.compile(r"(\d+(?:\.\d+)?(?:e\d{1,2})?)(ep|ba|tok|dur)")


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    unit: str

    @classmethod
    def parse(cls, text: object) -> Self | None:
        """None unless `text` is a duration. Batches and tokens must be whole."""
        match = _PATTERN.fullmatch(str(text).replace("_", ""))
        if match is None:
            return None
        amount, unit = Fraction(match[1]), match[2]
        return None if unit in ("ba", "tok") and amount.denominator != 1 else cls(amount, unit)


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
