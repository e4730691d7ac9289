"""The value types that the schema is written in."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from llmft.config.units import Duration, parse_size


@dataclass(frozen=True)
class Rule:
    """A limit on a value, and the words for it in an error."""

    description: str
    holds: Callable[[Any], Any]


@dataclass
class Component:
    """A short name or an import path, with the arguments for what it names. They read as attributes too."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def __getattr__(self, key: str) -> Any:
        try:
            return self.__dict__["arguments"][key]
        except KeyError:
            raise AttributeError(f"the config does not set {key!r} here") from None


def _is_run_length(text: str) -> bool:
    duration = Duration.parse(text)
    return duration is not None and duration.amount > 0 and duration.unit != "dur"


def _is_interval(text: str) -> bool:
    return re.fullmatch(r"[1-9]\d*(ep|ba|tok)", text) is not None


def _is_save_interval(text: str) -> bool:
    wall_time = re.fullmatch(r"(\d+(?:\.\d+)?)(s|sec|min|h)", text)
    return text == "never" or _is_interval(text) or (wall_time is not None and float(wall_time[1]) > 0)


Text = Annotated[str, Rule("text", lambda text: bool(text.strip()))]
Label = Annotated[str, Rule("a name without brackets", re.compile(r"[^\[\]]+").fullmatch)]
FileLabel = Annotated[str, Rule("a name of letters, digits, _, - and .", re.compile(r"\w[\w.-]{0,99}").fullmatch)]
Token = Annotated[str, Rule("text", bool)]
Repository = Annotated[str, Rule("a name such as OWNER/NAME", re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII).fullmatch)]
Count = Annotated[int, Rule("a whole number above 0", lambda number: number > 0)]
Weight = Annotated[float, Rule("a number above 0", lambda number: 0 < number < float("inf"))]
Margin = Annotated[float, Rule("a number from 0", lambda number: 0 <= number < float("inf"))]
Share = Annotated[float, Rule("a share above 0, up to 1", lambda number: 0 < number <= 1)]
Natural = Annotated[int, Rule("a whole number from 0", lambda number: number >= 0)]
Seed = Annotated[int, Rule("a whole number from 0 to 2147483647", lambda number: 0 <= number < 2**31)]
SequenceLength = Annotated[int, Rule("a whole number above 1", lambda number: number > 1)]
RunLength = Annotated[str, Rule("a duration such as 3ep, 500ba or 1000000tok", _is_run_length)]
Interval = Annotated[str, Rule("an interval such as 1ep, 500ba or 1000000tok", _is_interval)]
SaveInterval = Annotated[str, Rule("an interval such as 500ba, 1ep or 15min, or never", _is_save_interval)]
Size = Annotated[str, Rule("a size such as 24GiB", lambda text: parse_size(text) is not None)]
KeepCount = Annotated[int, Rule("a whole number above 0, or -1 for all", lambda number: number > 0 or number == -1)]
Holdout = Annotated[
    float,
    Rule("a fraction below 1, or a count of rows", lambda amount: 0 <= amount < 1 or (amount > 0 and amount % 1 == 0)),
]
