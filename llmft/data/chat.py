"""Finds the assistant's replies in what a chat template renders, with no markers in the template."""

from os.path import commonprefix
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from llmft.data.rows import RowError
from llmft.errors import first_line

# A private-use character: no template treats it specially.
_STAND_IN = "\ue000"


def render_chat(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]]) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise RowError(
            f"the chat template refuses this row ({first_line(error)}); mend the row or set tokenizer.chat_template."
        ) from None


def reply_span(
    tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]], turn: int, text: str
) -> tuple[int, int]:
    """Where the content of `messages[turn]` stands in `text`, the whole chat's rendering.

    It is what changes when that content alone is replaced. Rendering the chat turn by turn would go wrong with
    templates that rewrite earlier turns.
    """
    replaced = render_chat(
        tokenizer, [*messages[:turn], messages[turn] | {"content": _STAND_IN}, *messages[turn + 1 :]]
    )
    if replaced == text:
        raise RowError(
            f"the chat template drops message {turn + 1}, a reply; set tokenizer.chat_template to one that keeps it."
        )
    start = len(commonprefix([text, replaced]))
    after = len(commonprefix([text[start:][::-1], replaced[start:][::-1]]))
    return start, len(text) - after
