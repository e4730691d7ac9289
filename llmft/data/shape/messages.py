"""Chats in OpenAI's and ShareGPT's spellings, to the one that chat templates expect."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from llmft.data.read.values import RowError, as_structure, as_text, plain_key, shown, with_plain_keys
from llmft.runtime import listed

Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool", "developer")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THINK, END_THINK = "<think>", "</think>"
_TEXT_TYPES = ("text", "input_text", "output_text")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_KEYS = {"role", "content", "from", "value", "weight", "tool_calls", "function_call", *REASONING_KEYS}
# With single quotes too, as pandas writes a list: that is to be refused, and not trained on as it stands.
_OPENS_A_MESSAGE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|tool_calls|annotations)["']""")
_ROLE, _CONTENT = re.compile(r"""["']role["']\s*:"""), re.compile(r"""["'](content|tool_calls)["']\s*:""")
_SPEAKER = re.compile(r"""["']from["']\s*:\s*["'](human|gpt|function_call)["']""")
_BY_ROLE, _BY_SPEAKER = (re.compile(rf"""["']{key}["']\s*:\s*["'](\w+)""") for key in ("role", "from"))


def spells_messages(value: Any) -> bool:
    """Whether it is text that holds one or a list of them, as a table's cell does, and not just any JSON."""
    if not isinstance(value, str) or not _OPENS_A_MESSAGE.match(value):
        return False
    return bool((_ROLE.search(value) and _CONTENT.search(value)) or _SPEAKER.search(value))


def spelled_roles(value: Any) -> list[str]:
    """Of text that holds messages, with no words after them."""
    if not spells_messages(value) or not re.search(r"\}\s*\]?$", value.rstrip()):
        return []
    return [
        _OTHER_ROLES.get(role, role) for role in map(plain_key, _BY_ROLE.findall(value) or _BY_SPEAKER.findall(value))
    ]


def spells_an_open_chat(value: Any) -> bool:
    """One that ends with a reply is a transcript to talk about."""
    return spelled_roles(value)[-1:] in (["user"], ["tool"]) and value.rstrip().endswith("]")


def reply_out_of_cell(value: Any, prompt: Any, name: str) -> Any:
    """The messages that it spells, if they answer the prompt. Any other chat is text for the model to write."""
    if (roles := spelled_roles(value))[:1] == ["assistant"] and "user" not in roles:
        return out_of_cell(value, name)
    with contextlib.suppress(RowError):
        if roles and any(each["content"].strip() == str(prompt).strip() for each in parse_messages(value, name)):
            return out_of_cell(value, name)
    return value


def out_of_cell(value: Any, name: str) -> Any:
    """The list of messages that it spells, or else itself."""
    if not spells_messages(value):
        return value
    return parsed if isinstance(parsed := as_structure(value, name), list) else [parsed]


def parse_messages(value: Any, name: str) -> list[Message]:
    turns = as_structure(value, name)
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise RowError(f'{name} is not a list of objects; write [{{"role": "user", "content": "..."}}, ...].')
    return [_message(turn, f"message {number}") for number, turn in enumerate(turns, start=1)]


def reasoning_field(message: Message) -> str:
    return next(filter(None, map(message.get, REASONING_KEYS)), "")


def reasoning_of(message: Message) -> str:
    """From a key of its own, or else from the content."""
    return reasoning_field(message) or message["content"].rpartition(END_THINK)[0].rpartition(THINK)[2]


def answer_of(message: Message) -> str:
    """The content without the reasoning."""
    return message["content"].rpartition(END_THINK)[2]


def parse_tools(value: Any) -> list[dict[str, Any]]:
    tools = as_structure(value or [], "tools")
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise RowError('tools is not a list of objects; write [{"name": "...", "parameters": {...}}, ...].')
    return [dict(tool) if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(turn: Mapping[str, Any], name: str) -> Message:
    # Most are as we would write them.
    if len(turn) == 2 and type(turn.get("role")) is type(turn.get("content")) is str and turn["role"] in ROLES:
        return {"role": turn["role"], "content": _content(turn["content"], name)}
    message = {key: value for key, value in with_plain_keys(turn, _KEYS).items() if value is not None}
    written = message.pop("role" if "role" in message else "from", None)
    role = _OTHER_ROLES.get(plain_key(written), plain_key(written))
    if role not in ROLES:
        raise RowError(f"role {shown(written)} is unknown; use {listed(ROLES)}.")
    if message.get("weight") in ("0", "1"):
        message["weight"] = int(message["weight"])
    if message.get("weight", 1) not in (0, 1):
        raise RowError(f"weight {shown(message['weight'])} is not valid; use 0 to leave a turn untrained, or 1.")

    message |= {key: as_text(message[key], f"{key} in {name}") for key in REASONING_KEYS if key in message}
    content = message.pop("content" if "content" in message else "value", None)
    calls = next(filter(None, [message.pop(key, None) for key in ("tool_calls", "function_call")]), None)
    if plain_key(written) == "function_call":
        content, calls = None, content
    if calls:
        calls = as_structure(calls, f"the tool call in {name}")
        message["tool_calls"] = [_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise RowError(f"{name} has no content; give it some, or remove it.")
    if role == "tool" and isinstance(content, dict | list) and not _is_text_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    return {"role": role, "content": "" if content is None else _content(content, name), **message}


def _is_text_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, Mapping) and part.get("type") in _TEXT_TYPES for part in content)
    )


def _content(content: Any, name: str) -> str:
    if not isinstance(content, list):
        return as_text(content, f"the content of {name}")
    for part in content:
        if isinstance(part, Mapping) and part.get("type") not in (None, *_TEXT_TYPES):
            raise RowError(f"{name} has a part of type {shown(part['type'])}, and only text trains; remove that part.")
    return "".join(_part(part, name) for part in content)


def _part(part: Any, name: str) -> str:
    if isinstance(part, Mapping):
        if not (keys := [key for key in ("text", "value", "content") if part.get(key) is not None]):
            raise RowError(f"a part of {name} has no text, only {listed(part, 'and')}; put its text under text.")
        part = part[keys[0]]
    return as_text(part, f"a part of {name}")


def _call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RowError(f'a tool call in {name} has no name; write {{"name": "...", "arguments": {{...}}}}.')
    # As text, a template would encode them a second time.
    arguments = as_structure(next(filter(None, map(function.get, _ARGUMENT_KEYS)), {}), f"arguments in {name}")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
