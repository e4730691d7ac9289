"""Chat templates in the styles that models use, written for these tests, each with its stop tokens."""

from tests.support.models import CHATML

SPECIAL_TOKENS = ["<|head|>", "<|/head|>", "<|eot_id|>", "<|eom_id|>", "<start_of_turn>", "<end_of_turn>"]

_CALLS = "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
_HEADERS = (
    "{{ bos_token }}{% for message in messages %}<|head|>{{ message.role }}<|/head|>\n\n"
    "{{ message.content }}<|eot_id|>{% endfor %}"
)

TEMPLATES = {
    "chatml": (CHATML, "<|im_end|>"),
    "headers": (_HEADERS, "<|eot_id|>"),
    "inst": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
        "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
        "</s>",
    ),
    "no system role": (
        "{% for m in messages if m.role != 'system' %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
        "{{ messages[0].content + '\\n\\n' if loop.first and messages[0].role == 'system' }}"
        "{{ m.content }}<end_of_turn>\n"
        "{% endfor %}",
        "<end_of_turn>",
    ),
    "strips earlier reasoning": (
        CHATML.replace("message.content", "message.content if loop.last else message.content.split('</think>')[-1]"),
        "<|im_end|>",
    ),
    "trims": (_HEADERS.replace("message.content", "message.content | trim"), "<|eot_id|>"),
    "default system prompt": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nhello, assistant<|im_end|>\n{% endif %}" + CHATML,
        "<|im_end|>",
    ),
    "plain names": (
        "{% for m in messages %}### {{ m.role | title }}: {{ m.content }}{{ eos_token if m.role == 'assistant' }}\n\n"
        "{% endfor %}",
        "</s>",
    ),
    "tools": (_TOOLS + CHATML.replace("<|im_end|>", _CALLS + "<|im_end|>"), "<|im_end|>"),
}
CALLS_WITH_THEIR_OWN_STOP = _TOOLS + _HEADERS.replace(
    "<|eot_id|>", _CALLS + "{{ '<|eom_id|>' if message.tool_calls else '<|eot_id|>' }}"
)
ARGUMENTS_AS_TEXT = TEMPLATES["tools"][0].replace(
    "call.function | tojson", "call.function.name + ' ' + call.function.arguments"
)
RESULTS_NEED_THEIR_CALL = TEMPLATES["tools"][0].replace(
    "{{ message.role }}", "{{ loop.previtem.tool_calls[0].function.name if message.role == 'tool' else message.role }}"
)
NULL_BESIDE_CALLS = ARGUMENTS_AS_TEXT.replace(
    "in message.tool_calls", "in message.tool_calls if message.content is none"
).replace("{{ message.content }}", "{{ message.content or '' }}")
LAST_TURN_ENDS_OTHERWISE = _HEADERS.replace("<|eot_id|>", "{{ '<|eot_id|>' if loop.last else '<|eom_id|>' }}")
ALWAYS_OPENS_REASONING = CHATML.replace(
    "{{ message.content }}",
    "{% if loop.last %}<think>\n{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}",
)
