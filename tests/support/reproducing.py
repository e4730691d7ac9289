"""Fits a tiny model to a few chats under one template, and asks its export as any user would."""

import re

import torch
import transformers

import llmft
from tests.support.chats import TOOLS, encoder, parts_of, prompt_of, reply, results, user
from tests.support.jobs import job_config, train
from tests.support.models import tiny_config
from tests.support.reference import load_plain
from tests.support.templates import tokenizer_for

_ONE, _TWO = reply(calls=[("count", "tea")]), reply(calls=[("count", "jam"), ("price", "rye")])
CHATS = {
    "a plain reply": [user("Hello there"), reply("Hi, friend.")],
    "reasoning": [user("Tea?"), reply("Shelf four.", "It was moved.")],
    "one call": [user("Count the tea."), _ONE, *results(_ONE, "9"), reply("Nine tins.")],
    "two calls": [user("Jam and rye?"), _TWO, *results(_TWO, "2", "5"), reply("Two jars, five coins.")],
    "a second turn": [user("Milk?"), reply("In the cold room."), user("And salt?"), reply("By the door.")],
}
_MOST_NEW_TOKENS = 150


def as_accepted(messages, encode):
    """The row, with the argument that a refusal names, or without its tools. Else the refusal's words."""
    has_calls = any("tool_calls" in message for message in messages)
    row = {"messages": messages} | ({"tools": TOOLS} if has_calls else {})
    while True:
        try:
            encode(row)
            return row
        except llmft.ConfigError as error:
            named = re.search(r"chat_template_kwargs: \{(\w+): (\w+)\}", str(error))
            if named and "chat_template_kwargs" not in row:
                row["chat_template_kwargs"] = {named[1]: named[2] == "true"}
            elif "the row's tools" in str(error):
                del row["tools"]
            else:
                return str(error).removeprefix("row: ").partition(";")[0]


def reproduce(template, folder, steps=150):
    """By chat: the refusal's words, or for each reply what the model wrote and whether that is right and stops."""
    texts = [part for chat in CHATS.values() for message in chat for part in parts_of(message)]
    (tokenizer := tokenizer_for(template, texts=texts)).save_pretrained(folder / "model")
    rows = {name: as_accepted(messages, encoder(tokenizer)) for name, messages in CHATS.items()}
    accepted = {name: row for name, row in rows.items() if isinstance(row, dict)}
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "max_position_embeddings": 2048}
    tiny_config("llama", vocab_size=len(tokenizer), **sizes).save_pretrained(folder / "model")
    config = job_config(folder, folder / "model", list(accepted.values()))
    config |= {"optimizer": {"name": "adamw", "lr": 5e-3}, "max_duration": f"{steps}ba", "save_interval": "never"}
    config["algorithms"] = {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}}
    export = train(config, "model.pretrained=false", recipe=llmft.Recipe).folder / "hf"

    model, tokenizer = load_plain(export), transformers.AutoTokenizer.from_pretrained(export)
    return rows | {name: list(_answers(model, tokenizer, row)) for name, row in accepted.items()}


def _answers(model, tokenizer, row):
    for turn, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            prompt = torch.tensor([prompt_of(tokenizer, row, turn)])
            output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=_MOST_NEW_TOKENS)
            text = tokenizer.decode(written := output[0, prompt.shape[1] :])
            others = [part for chat in CHATS.values() for other in chat for part in parts_of(other) if len(part) > 6]
            is_right = all((part in text) == (part in parts_of(message)) for part in [*others, *parts_of(message)])
            yield text, is_right and len(written) < _MOST_NEW_TOKENS
