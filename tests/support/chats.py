"""Generated chats, and the definition of their targets in transformers' terms alone."""

import copy
import itertools
import re

from llmft.config import DatasetConfig
from llmft.data.tokenize.samples import SampleMaker
from llmft.data.tokenize.summary import Summary

_PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "What."}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": _PARAMETERS}}
    for name in ("count", "price")
]
_WORDS = ["hello", "assistant", "user", "model", "ab", "a", "é", "[INST]", "###", "{", '"', "\n", "\n\n", " ", "."]


def user(content):
    return {"role": "user", "content": content}


def reply(content="", reasoning=None, calls=()):
    """`calls` are pairs of a tool's name and its argument."""
    made = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": {"item": item}}}
        for number, (name, item) in enumerate(calls)
    ]
    thoughts = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning) if reasoning else {}
    return {"role": "assistant", "content": content} | thoughts | ({"tool_calls": made} if made else {})


def results(message, *contents):
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call, content in zip(message["tool_calls"], contents, strict=True)
    ]


def parts_of(message):
    """What a model that writes this reply must have written."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    called = [text for function in functions for text in (function["name"], function["arguments"]["item"])]
    return [
        part.strip() for part in [message.get("reasoning", ""), *re.split("</?think>", message["content"]), *called]
    ]


def random_chat(rng, template, rounds):
    """Its texts repeat each other's words, and the template's."""
    words = _WORDS + rng.sample(re.findall(r"[a-z]{3,}", template), 8)
    said = []

    def text():
        is_echo = said and rng.random() < 0.3
        new = "".join(rng.choices(words, k=rng.randint(0, 5))) + rng.choice("ab.") + rng.choice(["", "", " ", "\n"])
        said.append(rng.choice(said) if is_echo else new)
        return said[-1]

    thinks, calls = rng.choice([0, 0, 0.5, 1]), rng.choice([0, 0.4])
    messages = [{"role": "system", "content": text()}] * rng.randint(0, 1)
    for _ in range(rounds):
        messages.append(user(text()))
        while rng.random() < calls:
            made = [
                (rng.choice(["count", "price"]), rng.choice(["tea", "user"])) for _ in range(rng.choice([1, 1, 1, 2]))
            ]
            call = reply(text() * (rng.random() < 0.2), text() * (rng.random() < thinks), made)
            messages += [call, *results(call, *(text() for _ in made))]
        messages.append(reply(text(), text() * (rng.random() < thinks)) | ({"weight": 0} if rng.random() < 0.1 else {}))
    return messages


def encoder(tokenizer, max_seq_len=10**6, **settings):
    """From a row to its example, or None, and its summary."""
    maker = SampleMaker(DatasetConfig(**settings), "dataset", tokenizer, max_seq_len=max_seq_len, vocab_size=10**6)

    def encode(row):
        examples = maker.examples("row", maker.row("row", copy.deepcopy(row)), summary := Summary())
        return next(iter(examples), None), summary

    return encode


def prompt_of(tokenizer, row, turn):
    """The tokens that inference gives the model."""
    options = {"tools": row.get("tools"), "add_generation_prompt": True, **row.get("chat_template_kwargs", {})}
    try:
        text = tokenizer.apply_chat_template(row["messages"][:turn], tokenize=False, **options)
    except TypeError:
        messages = copy.deepcopy(row["messages"][:turn])
        for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
            function["arguments"] = f'{{"item": "{function["arguments"]["item"]}"}}'
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return tokenizer.encode(text, add_special_tokens=False)


def targets_of(example):
    """For each run of targets, the tokens before it and its own."""
    for sequence in example.sequences:
        ids, start = sequence.input_ids.tolist(), None
        for at, label in enumerate([*sequence.labels.tolist(), -100]):
            assert label in (-100, *ids[at : at + 1])
            if start is not None and label == -100:
                yield ids[:start], ids[start:at]
            start = None if label == -100 else at if start is None else start


def assert_holds_the_definition(tokenizer, encode, row):
    """Returns each trained reply's last token."""
    example, summary = encode(row)
    trained = [(turn, m) for turn, m in enumerate(row["messages"]) if m["role"] == "assistant" and m.get("weight") != 0]
    runs = list(targets_of(example)) if example else []
    assert [before for before, _ in runs] == [prompt_of(tokenizer, row, turn) for turn, _ in trained]

    for (_, message), (_, written) in zip(trained, runs, strict=True):
        assert all(part in tokenizer.decode(written) for part in parts_of(message))
        assert [token in summary.stop_token_ids for token in written] == [False] * (len(written) - 1) + [True]

    others = [m if m["role"] == "assistant" else m | {"content": "Other words."} for m in row["messages"]]
    if example:
        assert [run for _, run in targets_of(encode(row | {"messages": others})[0])] == [run for _, run in runs]
        # A new sequence only where the earlier tokens do not stay.
        breaks = [later[: len(before + run)] != before + run for (before, run), (later, _) in itertools.pairwise(runs)]
        assert len(example.sequences) == 1 + sum(breaks)
    return [tokenizer.decode(written[-1:]) for _, written in runs]
