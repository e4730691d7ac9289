"""A tokenizer's chat template, with the arguments that it is given and the spelling of messages that it wants."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import jinja2.meta
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from llmft.config.schema import OWN_TEMPLATE
from llmft.data.read.values import RowError
from llmft.data.shape.messages import REASONING_KEYS, Message, reasoning_field
from llmft.runtime import compat, first_line, nearest

ARGUMENTS = "chat_template_kwargs"
"""Also the key in the tokenizer's own settings, through which an export keeps them."""
USE_OURS = f"set tokenizer.chat_template={OWN_TEMPLATE} (llmft's own, with tools and reasoning) or to a .jinja file"

# Private-use characters: no template treats them specially.
STAND_IN, EARLIER, LATER = "\ue000", "\ue001", "\ue002"
_CALL_ID = "call00001"
QUESTION, REPLY = {"role": "user", "content": EARLIER}, {"role": "assistant", "content": STAND_IN}
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": STAND_IN, "arguments": {"key": STAND_IN}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "content": LATER, "tool_call_id": _CALL_ID, "name": "tool"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "tool", "description": "A tool.", "parameters": _PARAMETERS}}

_NOT_ARGUMENTS = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {
    "documents"
}
# transformers' own, which says nothing here.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Some templates want a call's arguments as JSON text, and some its empty content as null.
_SPELLINGS = ((False, ""), (True, ""), (True, None))


class Template:
    """For rows that all have tools, or all have none. `arguments` come on top of the tokenizer's own."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any] | None = None, has_tools: bool = False):
        self.tokenizer, self.made_up_tools = tokenizer, [_TOOL] * has_tools
        self.arguments = {**tokenizer.init_kwargs.get(ARGUMENTS, {}), **(arguments or {})}
        self._source = tokenizer.get_chat_template(tools=[_TOOL] if has_tools else None)
        if day := getattr(tokenizer, "template_date", None):
            # Or a run that resumes on the next day would have other examples.
            self._source = _TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), self._source)

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), prompts: bool = False) -> str:
        """With `prompts`, it ends in the generation prompt."""
        if (
            messages
            and not tools
            and self._is_direct
            and all(len(each) == 2 and type(each["content"]) is str for each in messages)
        ):
            # What fails is left for the usual way to word.
            with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
                return self._render_directly(messages, prompts)
        spelled = [message if len(message) == 2 else self._spelled(message) for message in messages]
        return self._render(spelled, tools, prompts)

    def probe(self, *messages: Message, prompts: bool = False) -> str:
        """How it renders made-up messages. Nothing, if it refuses them."""
        with contextlib.suppress(RowError):
            return self.render(messages, self.made_up_tools, prompts)
        return ""

    def _render(self, messages: Sequence[Message], tools: Sequence[Any], prompts: bool) -> str:
        given = {"chat_template": self._source, "tools": tools or None, "add_generation_prompt": prompts}
        try:
            if any(message["content"] is None for message in messages):
                # The tokenizer's method would drop the key, which the template needs to be null.
                given |= self.tokenizer.special_tokens_map | self.arguments
                return render_jinja_template([list(messages)], **given)[0][0]
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **given, **self.arguments)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError(
                f"the chat template refuses this row ({first_line(error)}); mend the row, or {USE_OURS}."
            ) from None

    def _render_directly(self, messages: Sequence[Message], prompts: bool) -> str:
        """transformers copies the messages three times first, which takes longer than most templates do."""
        template, variables = self._compiled
        context = template.new_context(
            variables | {"messages": messages, "add_generation_prompt": prompts}, shared=True
        )
        return "".join(template.root_render_func(context))

    @functools.cached_property
    def _compiled(self) -> tuple[jinja2.Template, dict[str, Any]]:
        template, unset = compat.compile_chat_template(self._source), {"tools": None, "documents": None}
        return template, {**template.globals, **unset, **self.tokenizer.special_tokens_map, **self.arguments}

    @functools.cached_property
    def _is_direct(self) -> bool:
        """Whether plain chats render the same without the tokenizer's method."""
        if type(self.tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
            return False
        chats = ([QUESTION], True), ([QUESTION, REPLY], False)
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
            return all(
                self._render_directly(chat, prompts) == self._render(chat, (), prompts) for chat, prompts in chats
            )
        return False

    def _spelled(self, message: Message) -> Message:
        if reasoning := reasoning_field(message):
            # Each template reads one of them.
            message = message | dict.fromkeys(REASONING_KEYS, reasoning)
        return _with_spelling(message, *self._call_spelling) if "tool_calls" in message else message

    @functools.cached_property
    def _call_spelling(self) -> tuple[bool, str | None]:
        for spelling in _SPELLINGS:
            with contextlib.suppress(RowError):
                messages = [QUESTION, _with_spelling(CALLING, *spelling)]
                if STAND_IN in self._render(messages, self.made_up_tools, prompts=False):
                    return spelling
        return _SPELLINGS[0]


def source_of(tokenizer: Any) -> str:
    template = tokenizer.chat_template or ""
    return "".join(template.values()) if isinstance(template, dict) else template


@functools.lru_cache(16)
def argument_names(source: str) -> list[str]:
    """Those that a template reads and may be given."""
    with contextlib.suppress(jinja2.TemplateError):
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
        return sorted(jinja2.meta.find_undeclared_variables(tree) - _NOT_ARGUMENTS)
    return []


def unread_argument(tokenizer: Any, arguments: Mapping[str, Any]) -> str | None:
    """What to say, if the template would take no notice of one."""
    names = argument_names(source_of(tokenizer))
    for name in arguments:
        if name not in names:
            fix = f"write {close}" if (close := nearest(str(name), names)) else "remove it"
            return f"the chat template has no argument {name}; {fix}"
    return None


def _with_spelling(message: Message, as_text: bool, empty: str | None) -> Message:
    def with_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    if not as_text:
        return message
    calls = [call | {"function": with_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message["content"] or empty, "tool_calls": calls}
