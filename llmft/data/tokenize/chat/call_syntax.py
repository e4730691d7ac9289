"""Reads tool calls in the way that a template writes made-up ones: with JSON for arguments, or markup around each."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from llmft.data.shape.messages import END_THINK, Message

_NAME, _OTHER_NAME, _KEY, _TEXT, _SECOND_KEY, _NUMBER = "zqname", "zqother", "zqa", "zqtext", "zqb", 73591
_ARGUMENTS = {_KEY: _TEXT, _SECOND_KEY: _NUMBER}
_BARE_KEY = re.compile(r"([{,]\s*)([^\s{}\[\],:\"][^{}\[\],:\"]*?)(?=\s*:)")
_ARGUMENTS_FIRST = re.compile(r'\{\s*"(?:arguments|parameters)"\s*:')
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class CallSyntax:
    opening: str
    """All before the first call's name."""
    name: re.Pattern[str]
    quote: str | None = None
    """Of strings, where the arguments are one object."""
    argument: re.Pattern[str] | None = None

    def read(self, text: str, tools: Sequence[Any]) -> tuple[str, list[dict[str, Any]]]:
        """The text before the first call, and the calls. One that cannot be read is none."""
        text = _with_names_first(text) if self.quote == '"' else text
        calls, content, at = list[dict[str, Any]](), text, text.rfind(END_THINK) + 1
        while found := self.name.search(text, at):
            at = found.end()
            with contextlib.suppress(ValueError, RecursionError):
                arguments, at = self._object(text, at) if self.quote else self._marked_up(text, at, found[1], tools)
                if not calls:
                    content = re.sub(f"{_loosely(self.opening)}\\s*$", "", before := text[: found.start(1)])
                    content = text[: found.start()] if content == before else content
                calls.append({"type": "function", "function": {"name": found[1], "arguments": arguments}})
        return content, calls

    def _object(self, text: str, at: int) -> tuple[Any, int]:
        if self.quote == '"':
            return json.JSONDecoder().raw_decode(text, at)
        parts = enumerate(text[at:].split(self.quote))
        as_json = "".join(json.dumps(part) if number % 2 else _as_json(part) for number, part in parts)
        return json.JSONDecoder().raw_decode(as_json)[0], at

    def _marked_up(self, text: str, at: int, name: str, tools: Sequence[Any]) -> tuple[Any, int]:
        assert self.argument is not None
        function: Any = next((tool["function"] for tool in tools if tool["function"].get("name") == name), {})
        described, arguments = (function.get("parameters") or {}).get("properties") or {}, {}
        while found := self.argument.match(text, at):
            (key, value), at = found.groups(), found.end()
            arguments[key] = value
            if (described.get(key) or {}).get("type") != "string":
                with contextlib.suppress(ValueError):
                    arguments[key] = json.loads(_CONSTANTS.get(value, value))
        return arguments, at


def find_call_syntax(written: Callable[[Message], str]) -> CallSyntax | None:
    """`written` gives the text of a message."""
    one, two = (written(_calling(*names)).rpartition(END_THINK)[2] for names in ([_NAME], [_NAME, _OTHER_NAME]))
    if not (
        found := re.fullmatch(f"(.*?){_NAME}(.*){_KEY}(.*){_TEXT}(.*){_SECOND_KEY}(.*){_NUMBER}(.*)", one, re.DOTALL)
    ):
        return None
    opening, to_key, to_text, between, to_number, end = found.groups()
    each_opening = opening
    if _OTHER_NAME in two:
        separator = two.partition(_OTHER_NAME)[0].rpartition(str(_NUMBER))[2]
        each_opening, end = commonprefix([opening[::-1], separator[::-1]])[::-1], commonprefix([end, separator])
    name = rf"{_loosely(each_opening)}\s*([\w.-]+)"
    if to_text != to_number and (brace := to_key.rfind("{")) >= 0:
        pattern = rf"{name}\s*{_loosely(to_key[:brace])}\s*(?=\{{)"
        return CallSyntax(opening, re.compile(pattern), quote=to_text.removeprefix(to_number))
    # A value ends where the next argument starts, or the call ends.
    closing = rf"(?={re.escape(between)}|{re.escape(end.rstrip())})"
    argument = rf"(?:{_loosely(to_key, True)}|{re.escape(between)})([^\n<>]+?){re.escape(to_text)}(.*?){closing}"
    return (
        CallSyntax(opening, re.compile(name), argument=re.compile(argument, re.DOTALL))
        if each_opening.strip()
        else None
    )


def _with_names_first(text: str) -> str:
    """A server takes the keys of a call's JSON in any order."""
    for found in reversed(list(_ARGUMENTS_FIRST.finditer(text))):
        with contextlib.suppress(ValueError, RecursionError, KeyError):
            call, end = json.JSONDecoder().raw_decode(text, found.start())
            text = text[: found.start()] + json.dumps({"name": call["name"]} | call, ensure_ascii=False) + text[end:]
    return text


def _as_json(between_strings: str) -> str:
    """Keys are bare there, and a template writes a missing value as Python does."""
    return _BARE_KEY.sub(r'\1"\2"', re.sub(r"(?<=[:,\[])\s*None(?=\s*[,\]}])", "null", between_strings))


def _calling(*names: str) -> Message:
    calls = [
        {"id": "call00001", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}} for name in names
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _loosely(text: str, after_blanks: bool = False) -> str:
    """A pattern for it with any blanks in place of its own."""
    return r"\s*" * after_blanks + r"\s*".join(map(re.escape, text.split()))
