"""Rows that hold several answers to one prompt, or a number, as an objective asks for them."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from os.path import commonprefix
from typing import Any

from llmft.data.read.values import RowError, shown, with_plain_keys
from llmft.data.shape.rows import ChatRow, Row


@dataclasses.dataclass(frozen=True)
class Answered:
    rows: list[Row]
    """One for each answer."""
    number: float = 0


@dataclasses.dataclass(frozen=True)
class ObjectiveKeys:
    answers: tuple[str, ...] = ()
    number: str | None = None

    @property
    def names(self) -> list[str]:
        return list(filter(None, [*self.answers, self.number]))

    def split(self, record: Mapping[str, Any], parse: Callable[[Mapping[str, Any]], Row]) -> Answered:
        if not self.names:
            return Answered([parse(record)])
        rest = with_plain_keys(record, self.names)
        own = {name: rest.pop(name, None) for name in self.names}
        if missing := [name for name, value in own.items() if value is None]:
            raise RowError(f"the objective needs {missing[0]}; add it to the row, or make it with preprocessing_fn.")
        if self.answers and "response" in with_plain_keys(rest, ["response"]):
            raise RowError(f"the row has response beside {self.answers[0]}; remove it with preprocessing_fn.")
        rows = [parse(rest | {"response": own[name]}) for name in self.answers] or [parse(rest)]
        chats = [row.messages for row in rows if isinstance(row, ChatRow)]
        # Earlier replies are part of the prompt.
        shared = len(commonprefix([[str(message) for message in chat[:-1]] for chat in chats])) if self.answers else 0
        for chat in chats:
            chat[:shared] = [each | {"weight": 0} if each["role"] == "assistant" else each for each in chat[:shared]]
        return Answered(rows, _as_number(own[self.number], self.number) if self.number else 0)


def _as_number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))):
            return number
    except (TypeError, ValueError):
        pass
    raise RowError(f"{name} is {shown(value)}; write a number, true or false.")
