"""Finds the token that ends a turn, from how a template renders made-up ones."""

from dataclasses import dataclass

from llmft.data.read.values import RowError
from llmft.data.tokenize.chat.template import (
    CALLING,
    EARLIER,
    LATER,
    QUESTION,
    REPLY,
    RESULT,
    STAND_IN,
    USE_OURS,
    Template,
)
from llmft.data.tokenize.text.positions import TextTokenizer


@dataclass(frozen=True)
class Ending:
    token: int
    spelling: str
    added: str | None = None
    """Where the template ends a last reply with no token: what must follow the reply, up to that token."""

    def split(self, rendered: str) -> tuple[str, str]:
        """A last reply up to its ending, and what the template writes after that."""
        if self.added is not None:
            return rendered + self.added, ""
        reply, found, rest = rendered.rpartition(self.spelling)
        if not found:
            raise RowError(f"the chat template ends this reply without its usual {self.spelling}; {USE_OURS}.")
        return reply + found, rest


def find_ending(template: Template, text: TextTokenizer, has_calls: bool) -> Ending:
    reply, follower = (CALLING, RESULT) if has_calls else (REPLY, QUESTION | {"content": LATER})
    if STAND_IN not in (last := template.probe(QUESTION, reply)) and has_calls:
        return find_ending(template, text, has_calls=False)
    closing, eos = last.rpartition(STAND_IN)[2], text.tokenizer.eos_token_id
    own = control_tokens(text, closing)
    # A template may go on past a turn's end, as with the next header. What ends any turn, or all text, shows the place.
    sure = {eos, *control_tokens(text, template.probe(QUESTION, prompts=True).rpartition(EARLIER)[2])[:1]}
    if (token := next(filter(sure.__contains__, own), None)) is not None:
        return Ending(token, text.spelling(token))
    if has_calls:
        twice = template.probe(QUESTION, CALLING | {"tool_calls": CALLING["tool_calls"] * 2})
        # What closes each call must not stop the model after the first.
        own = [token for token in own if twice.count(text.spelling(token)) <= last.count(text.spelling(token))]
    if own:
        return Ending(own[-1], text.spelling(own[-1]))

    in_history = template.probe(QUESTION, reply, follower).partition(LATER)[0].rpartition(STAND_IN)[2]
    if in_history.startswith(closing) and (header := opening_token(text, in_history[len(closing) :])):
        return header
    if eos is None:
        raise RowError(f"the chat template ends a reply with no special token, and there is no EOS token; {USE_OURS}.")
    return Ending(eos, text.spelling(eos), added=text.spelling(eos))


def control_tokens(text: TextTokenizer, rendered: str) -> list[int]:
    return [token for token in text.ids(rendered) if token in text.control_ids]


def opening_token(text: TextTokenizer, rendered: str) -> Ending | None:
    """The control token that `rendered` starts with, after any blanks."""
    for token in control_tokens(text, rendered)[:1]:
        blanks, spelling, _ = rendered.partition(text.spelling(token))
        if spelling and not blanks.strip():
            return Ending(token, spelling, blanks + spelling)
    return None
