"""Lengths of training as written in a config, such as `3ep` or `0.03dur`."""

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
