"""The scorers that have short names. Each gives 1 or 0, or None for a row with nothing to compare with."""

import contextlib
import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from llmft.data.read.values import RowError, as_structure
from llmft.data.shape.messages import THINK, answer_of, parse_messages

# A comma only groups three digits.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
# A hyphen after a word or a number is no sign, except in the scripts that put no space after a word.
_SIGN = r"(?<![^\W\u3040-\u9fff]|\))[-\u2212]\$?"
_NUMBER = re.compile(
    rf"({_SIGN})?((?:{_DIGITS}|(?<![\w.])\.\d+)(?:[eE][-+]?\d{{1,3}}\b)?)(?:/((?=[0.]*[1-9]){_DIGITS}))?"
)
# Models write their sums in LaTeX.
_PLAIN_SPELLINGS = {
    r"\{,\}|,\\!|\\,(?=\d{3})": ",",
    r"\\\$": "$",
    r"\\[dt]?frac\s*(?:\{\s*([-\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))": r"\1\2/\3\4",
}
_LONGEST_NUMBER = 1000
_NAME, _ARGUMENTS = (re.compile(rf"""["']({keys})["']\s*:""") for keys in ("name", "arguments|parameters|args"))

Scores = list[float | None]


def exact_match(completions: list[Any], response: list[Any]) -> Scores:
    return _compared(completions, response, _equals)


def contains(completions: list[Any], response: list[Any]) -> Scores:
    return _compared(completions, response, _stands_in)


def final_number(completions: list[Any], response: list[Any]) -> Scores:
    return _compared(completions, response, lambda *both: _same(*map(_last_number, both)))


def tool_call(completions: list[Any], response: list[Any]) -> Scores:
    """The same calls in any order. Where the row's answer makes none, the model must make none."""
    return _compared(completions, response, lambda ours, theirs: _are_the_same(calls_in(ours), calls_in(theirs)))


def valid_json(completions: list[Any]) -> Scores:
    return [float(_is_json(_text(completion))) for completion in completions]


COMPARING_TEXT = (exact_match, contains, final_number)
BUILT_IN = {each.__name__: each for each in (*COMPARING_TEXT, valid_json, tool_call)}


def problem_with(response: Any, scorer: Any) -> str | None:
    """Why the scorer would misjudge the answers to such a row, and the fix."""
    if scorer in COMPARING_TEXT and isinstance(response, list) and _message(response) is None:
        return f"response is a list, which may be several right answers or one in JSON; give {scorer.__name__} one text"
    if scorer is tool_call and _seems_to_call(response) and not calls_in(response):
        return 'response has a call that cannot be read; write it as JSON alone: {"name": "...", "arguments": {...}}'
    return None


def _compared(completions: list[Any], responses: list[Any], compare: Callable[[Any, Any], bool | None]) -> Scores:
    verdicts = (
        None if theirs is None else compare(ours, theirs) for ours, theirs in zip(completions, responses, strict=True)
    )
    return [None if verdict is None else float(verdict) for verdict in verdicts]


def _same(ours: Any, theirs: Any) -> bool | None:
    return None if theirs is None else ours == theirs


def _message(value: Any) -> dict[str, Any] | None:
    """The reply that it is or ends with. Any other object is an answer in JSON."""
    if not isinstance(last := value[-1] if isinstance(value, list) and value else value, dict):
        return None
    with contextlib.suppress(RowError):
        [last] = parse_messages([last], "response")
    return last if last.get("role") == "assistant" else None


def _text(value: Any) -> str:
    """Without any reasoning before it, or that has not ended."""
    if (message := _message(value)) is not None:
        value = message.get("content") or ""
    if isinstance(value, dict | list | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    # A float from JSON has its digits as they were written.
    text = getattr(value, "text", None) or str(value)
    return answer_of({"content": text}).partition(THINK)[0].strip()


def _whole(value: Any) -> str | None:
    """pandas turns whole numbers into floats, in a column that has a gap."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else None


def _equals(ours: Any, theirs: Any) -> bool | None:
    return _text(ours) in (text, _whole(theirs)) if (text := _text(theirs)) else None


def _stands_in(ours: Any, theirs: Any) -> bool | None:
    if (whole := _whole(theirs)) and whole in re.findall(r"-?\d+(?:\.\d+)?", _text(ours)):
        return True
    return text in _text(ours) if (text := _text(theirs)) else None


def _last_number(value: Any) -> Fraction | None:
    text = _text(value)
    for latex, plain in _PLAIN_SPELLINGS.items():
        text = re.sub(latex, plain, text)
    for sign, digits, divisor in _NUMBER.findall(text)[-1:]:
        if len(digits + divisor) <= _LONGEST_NUMBER:
            return (-1 if sign else 1) * Fraction(digits.replace(",", "")) / Fraction(divisor.replace(",", "") or 1)
    return None


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True


def calls_in(value: Any) -> list[Any]:
    """Of a message, or of one call or several as objects or as JSON."""
    try:
        if (message := _message(value)) is None:
            message = {"role": "assistant", "tool_calls": as_structure(value, "response")}
        [parsed] = parse_messages([message], "response")
    except RowError:
        return []
    return [call["function"] for call in parsed.get("tool_calls", ())]


def _seems_to_call(value: Any) -> bool:
    text = _text(value)
    return bool((_message(value) or {}).get("tool_calls") or (_NAME.search(text) and _ARGUMENTS.search(text)))


def _are_the_same(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(ours.count(call) == theirs.count(call) for call in theirs)
