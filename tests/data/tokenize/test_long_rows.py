"""A huge row is tokenised a window at a time, and only as far as it is trained."""

import random

import pytest

from llmft.config import DatasetConfig
from llmft.data.tokenize.other_kinds import MAKERS
from llmft.data.tokenize.summary import Summary
from llmft.data.tokenize.text import positions
from llmft.kinds import CAUSAL, MASKED, SEQ2SEQ
from tests.support.chats import reply, user
from tests.support.models import CHATML
from tests.support.templates import STYLES, tokenizer_for

WORDS = ["hello", " user", "ab", "é", "字", "12", "\n", "\n\n", " ", "   ", ".", "a" * 40]
LONG = "".join(random.Random(0).choices(WORDS, k=3000)) + "."


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("kind", "template", "row"),
    [
        (CAUSAL, None, {"text": LONG}),
        (CAUSAL, None, {"prompt": "Q", "response": LONG}),
        (CAUSAL, None, {"prompt": LONG, "response": "A"}),
        (CAUSAL, CHATML, {"prompt": "Q", "response": LONG}),
        (CAUSAL, CHATML, {"prompt": "Q", "response": f"\n{LONG}"}),
        (CAUSAL, CHATML, {"prompt": LONG, "response": "A"}),
        (CAUSAL, CHATML, {"messages": [user("Q"), reply("A"), user(LONG), reply("B")]}),
        (SEQ2SEQ, None, {"prompt": LONG, "response": LONG}),
        (MASKED, None, {"text": LONG}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_windows_give_the_whole_texts_examples(kind, template, row, style, monkeypatch):
    tokenizer, sizes = tokenizer_for(CHATML, style, [LONG]), []
    tokenizer.chat_template, tokenizer.mask_token = template, "<unk>"
    encode = tokenizer._encode_plus
    tokenizer._encode_plus = lambda text, **more: sizes.append(len(text)) or encode(text, **more)

    def outcome():
        maker = MAKERS[kind](DatasetConfig(), "dataset", tokenizer, max_seq_len=64, vocab_size=9999)
        examples = maker.examples("row", maker.row("row", row), summary := Summary())
        return [(example.input_ids.tolist(), example.labels.tolist()) for example in examples], summary.describe()

    expected = outcome()
    assert max(sizes) >= len(LONG)
    sizes.clear()
    monkeypatch.setattr(positions, "WINDOW", 1500)
    monkeypatch.setattr(positions, "_OVERLAP", 400)

    assert outcome() == expected
    assert max(sizes) <= 1501
    assert "text" in row or sum(sizes) < len(LONG) / 2
