"""The memo of words gives the tokenizer's own ids and positions, or is not used."""

import random

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from llmft.data.tokenize.text.word_memo import WordMemo

PARTS = [
    *"ab  \n\t.'-1éя字😀\xa0\x04▁",
    "the",
    " the",
    " and ",
    "'s",
    "e\u0301",
    "각",
    "2024",
    "<|end|>",
    "   ",
    "\r\n",
]
BY_CLASS = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randint(0, 40))) for _ in range(count)]


def split_bytes(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def trained(pre_tokenizer, normalizer=None, trained_with=None, lacks="", added=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, trained_with or pre_tokenizer
    alphabet = [letter for letter in pre_tokenizers.ByteLevel.alphabet() if letter not in lacks]
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text.replace("\x04" if lacks else "?", "") for text in texts(300, 0)], trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    if not isinstance(pre_tokenizer, pre_tokenizers.Metaspace):
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=normalizer is None)
    tokenizer.add_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


APART = {
    "bytes": lambda: trained(pre_tokenizers.ByteLevel(add_prefix_space=False), added=["   "]),
    "bytes after a space": lambda: trained(pre_tokenizers.ByteLevel(), added=[AddedToken("2024", lstrip=True)]),
    "a byte missing": lambda: trained(pre_tokenizers.ByteLevel(add_prefix_space=False), lacks="Ĥ"),
    "a pattern and NFC": lambda: trained(split_bytes(BY_CLASS), normalizers.NFC()),
    "words": lambda: trained(pre_tokenizers.Metaspace()),
    "whole text": lambda: trained(
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False), trained_with=pre_tokenizers.Metaspace()
    ),
}
JOINED = {
    "tokens of several words": lambda: trained(pre_tokenizers.Metaspace(split=False)),
    "lines": lambda: trained(split_bytes(r"[^\n]+")),
    "a pattern that looks back": lambda: trained(split_bytes(rf"(?<=the) a|{BY_CLASS}")),
    "a phrase": lambda: trained(pre_tokenizers.ByteLevel(), added=["the and"]),
    "a token that takes the next space": lambda: trained(
        pre_tokenizers.ByteLevel(), added=[AddedToken("zz", rstrip=True)]
    ),
    "a replacement": lambda: trained(pre_tokenizers.ByteLevel(), normalizers.Replace("b a", "x")),
}


@pytest.mark.sweep(quick="bytes")
@pytest.mark.parametrize("kind", APART)
def test_the_memo_gives_the_tokenizers_own_tokens(kind):
    tokenizer = APART[kind]()
    memo = WordMemo.if_exact(tokenizer)

    for text in texts(2000, 1):
        ids, starts, ends = (part.tolist() for part in memo.tokens_of(text))
        expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        assert (ids, list(zip(starts, ends, strict=True))) == (expected["input_ids"], expected["offset_mapping"]), text
        tokenizer(text, truncation=True, max_length=1)


@pytest.mark.parametrize("kind", JOINED)
def test_a_tokenizer_that_may_join_words_gets_no_memo(kind):
    assert WordMemo.if_exact(JOINED[kind]()) is None
