"""Ollama's `Modelfile`. Its template language is its own, so the chat template is rendered and cut up for it."""

import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from llmft.data.read.values import RowError
from llmft.data.tokenize.chat.template import Template

_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": f"llmft{role}text"} for role in ("system", "user", "assistant"))
_TEMPLATE = (
    "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}{{ range $at, $_ := .Messages }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if eq (len (slice $.Messages $at)) 1 }}%s{{ else }}%s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}%s{{ end }}{{ end }}'
)


def modelfile(name: str, tokenizer: Any, stops: Sequence[int], generation: dict[str, Any]) -> str:
    """`name` is that of the GGUF file beside it."""
    # Where transformers has none, Ollama has a penalty, and samples.
    settings = {"repeat_penalty": generation.get("repetition_penalty", 1), "temperature": 0}
    if generation.get("do_sample"):
        settings |= {
            key: generation.get(key, default) for key, default in (("temperature", 1), ("top_p", 1), ("top_k", 50))
        }
    texts = (text for token in stops if (text := tokenizer.decode([token])).isprintable() and '"' not in text)
    lines = [f'FROM "./{name}"']
    try:
        lines.append(f'TEMPLATE """{_template(tokenizer)}"""')
    except (RowError, ValueError):
        warnings.warn(
            "Modelfile: it has no TEMPLATE, because the chat template does not render a plain chat of several turns; "
            "write one there before you use Ollama.",
            stacklevel=1,
        )
    lines += [f'PARAMETER stop "{text}"' for text in texts]
    return "\n".join([*lines, *(f"PARAMETER {key} {value}" for key, value in settings.items())]) + "\n"


def _template(tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        return "{{ .Prompt }}"
    start, asking = _around(tokenizer, _USER)
    _, before_answer, after_answer, _ = _around(tokenizer, _USER, _ASSISTANT, _USER)
    try:
        before_system, after_system, _ = _around(tokenizer, _SYSTEM, _USER)
    except (RowError, ValueError):
        before_system, after_system = start, "\n\n"
    parts = before_system, after_system, start, asking, before_answer, after_answer
    # As strings, so that no text of the model's is read as a template's.
    return _TEMPLATE % tuple(f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" for part in parts)


def _around(tokenizer: Any, *messages: dict[str, str]) -> list[str]:
    """What the template writes before, between and after the messages, when it asks for an answer."""
    text = Template(tokenizer).render(list(messages), prompts=True)
    # Ollama adds it where the tokenizer does.
    if tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        text = text.removeprefix(tokenizer.bos_token)
    return re.split("|".join(message["content"] for message in messages), text)
