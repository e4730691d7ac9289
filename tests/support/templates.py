"""Chat templates with the traits that models' own have, written for these tests."""

import re
from pathlib import Path

import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers

import llmft
from tests.support.models import CHATML

_ASKS = "{% if add_generation_prompt %}ASKING{% endif %}"
_TOOLS = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
_CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
# `is_current` says that no user speaks later.
_EACH = (
    "{% set last = namespace(user=-1) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.user = loop.index0 %}"
    "{% endif %}{% endfor %}{% for m in messages %}"
    "{% set is_current = m.role == 'assistant' and loop.index0 > last.user %}"
    "{% set answer = m.content.split('</think>')[-1] if m.role == 'assistant' else m.content %}"
    "{% set thought = (m.reasoning_content or m.content.rpartition('</think>')[0].split('<think>')[-1]) | trim %}"
)


def _template(turn, asking, start=_TOOLS, each="{% for m in messages %}"):
    return start + each + turn + "{% endfor %}" + _ASKS.replace("ASKING", asking)


def _thinking(asking):
    turn = "{% if is_current %}<think>\n{{ thought }}\n</think>\n\n{% endif %}{{ answer }}" + _CALLS
    return _template(
        f"<|im_start|>{{{{ m.role }}}}\n{turn}<|im_end|>\n", f"<|im_start|>assistant\n{asking}", each=_EACH
    )


_HEADERS = _template(
    "<|head|>{{ m.role }}<|/head|>\n\n{{ m.content }}<|eot_id|>", "<|head|>assistant<|/head|>\n\n", "{{ bos_token }}"
)
_WITH_CALLS = _template(
    "<|im_start|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|im_end|>\n", "<|im_start|>assistant\n"
)
_AS_TEXT = _WITH_CALLS.replace("call.function | tojson", "call.function.name + ' ' + call.function.arguments")
_IM_END = ("<|im_end|>",) * 2

# With each, what ends a plain reply, and what ends a call if it has any.
TEMPLATES = {
    "chatml": (CHATML, "<|im_end|>", None),
    "llmft's own": ((Path(llmft.__file__).parent / "data/tokenize/chat/chatml.jinja").read_text(), *_IM_END),
    "headers": (_HEADERS, "<|eot_id|>", None),
    "trims": (_HEADERS.replace("m.content", "m.content | trim"), "<|eot_id|>", None),
    "always asks": (_HEADERS.replace("if add_generation_prompt", "if true"), "<|eot_id|>", None),
    "never asks": (_HEADERS.replace("if add_generation_prompt", "if false"), "<|eot_id|>", None),
    "ends the text too": (CHATML + "{{ '' if add_generation_prompt else eos_token }}", "<|im_end|>", None),
    "inst": (
        _template(
            "{{ ' ' + m.content + eos_token if m.role == 'assistant' else '[INST] ' + m.content + ' [/INST]' }}", "", ""
        ),
        "</s>",
        None,
    ),
    "moves the system prompt": (
        _template(
            "{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% elif m.role == 'user' %}[INST] "
            "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
            "{% endif %}",
            "",
            "",
        ),
        "</s>",
        None,
    ),
    "plain names": (
        _template(
            "### {{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' }}\n\n", "### assistant: ", ""
        ),
        "</s>",
        None,
    ),
    "ends with no token": (_template("{{ m.role }}: {{ m.content }}\n", "assistant:", ""), "</s>", None),
    "wraps its answers": (
        _template(
            "{{ '<|answer|>' + m.content + '<|/answer|><|over|>' if m.role == 'assistant' "
            "else '<|ask|>' + m.content }}",
            "",
            "",
        ),
        "<|over|>",
        None,
    ),
    "calls": (_WITH_CALLS, *_IM_END),
    "arguments as text": (_AS_TEXT, *_IM_END),
    "calls have their own stop": (
        _TOOLS + _HEADERS.replace("<|eot_id|>", _CALLS + "{{ '<|eom_id|>' if m.tool_calls else '<|eot_id|>' }}"),
        "<|eot_id|>",
        "<|eom_id|>",
    ),
    "drops earlier reasoning": (_thinking("{{ '<think>\\n\\n</think>\\n\\n' if thinks is false }}"), *_IM_END),
    "opens the reasoning": (_thinking("<think>\n"), *_IM_END),
    "closes the reasoning": (_thinking("<think>\n{{ '' if thinks else '\\n</think>\\n\\n' }}"), *_IM_END),
    "opens what it never renders": (
        _template(
            "<|{{ 'bot' if m.role == 'assistant' else 'ask' }}|>{{ answer }}{{ eos_token if m.role == 'assistant' }}",
            "<|bot|><think>\n",
            "{# <|ask|> #}",
            _EACH,
        ),
        "</s>",
        None,
    ),
    "the next header ends a turn": (
        _template(
            "{{ {'assistant': '<|bot|>', 'tool': '<|seen|>', 'user': '<|ask|>', 'system': '<|rule|>'}[m.role] }}\n"
            "{% if m.role == 'assistant' %}<think>{{ thought if is_current }}</think>{% endif %}{{ answer }}" + _CALLS,
            "<|bot|>",
            each=_EACH,
        ),
        "<|ask|>",
        "<|seen|>",
    ),
    "channels": (
        _template(
            "{% if m.role != 'assistant' %}<|from|>{{ m.role }}<|says|>{{ m.content | tojson }}<|over|>{% else %}"
            "{% set is_answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant') "
            "| rejectattr('tool_calls') | list %}"
            "{% if m.thinking and (not is_answered if m.tool_calls else loop.last) %}"
            "<|from|>assistant thinks<|says|>{{ m.thinking }}<|over|>{% endif %}<|from|>assistant"
            "{% if m.tool_calls %} calls<|says|>{{ m.content }}{{ m.tool_calls[0].function | tojson }}<|call|>"
            "{% else %} answers<|says|>{{ m.content }}{{ '<|done|>' if loop.last else '<|over|>' }}{% endif %}"
            "{% endif %}",
            "<|from|>assistant",
            "effort: {{ effort or 'some' }}\n" + _TOOLS,
        ),
        "<|done|>",
        "<|call|>",
    ),
    "results stay in the turn": (
        _template(
            "{% if m.role == 'tool' %}{{ '<|result|>' if loop.previtem.role == 'tool' }}"
            "{{ m.content }}<|/result|>{% else %}"
            "{% if m.role != 'assistant' or loop.previtem.role != 'tool' %}<|turn|>{{ m.role }}\n{% endif %}"
            "{% if m.tool_calls and m.reasoning and is_current %}<|muse|>{{ m.reasoning }}<|/muse|>{% endif %}"
            + _CALLS
            + "{{ m.content }}{{ '<|result|>' if m.tool_calls else '<|/turn|>' }}{% endif %}",
            "{% if messages[-1].role != 'tool' %}<|turn|>assistant\n"
            "{{ '' if thinks else '<|muse|><|/muse|>' }}{% endif %}",
            each=_EACH,
        ),
        "<|/turn|>",
        "<|result|>",
    ),
}
NULL_BESIDE_CALLS = _AS_TEXT.replace("in m.tool_calls", "in m.tool_calls if m.content is none").replace(
    "{{ m.content }}", "{{ m.content or '' }}"
)

_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<\w+_of_\w+>|<sop>|\[gMASK\]")
_TAG = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
_WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+"
STYLES = ("bytes", "words", "prefix_space")


def tokenizer_for(template, style="words", texts=()):
    """With the control tokens that the template spells. But for `bytes`, it has merges, such as two line ends."""
    special = ["<unk>", "<s>", "</s>", *sorted(set(_SPECIAL.findall(template)))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    if style == "prefix_space":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(33, 127)), "\n", "é"]
    else:
        steps = (
            pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        )
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(list(steps)), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    size = 0 if style == "bytes" else 1000
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    prose = (_SPECIAL.sub(" ", text) for text in [template, "hello, user\n\nassistant ab ab", *texts])
    inner.train_from_iterator(prose, trainer)
    inner.add_tokens(sorted(set(_TAG.findall(template))))
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **named)
