"""The tokens of texts to score, and of prompts to answer."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from llmft import ConfigError
from llmft.config import DatasetConfig
from llmft.data.questions import read_questions
from llmft.data.shape.labels import SINGLE, Classes
from llmft.data.shape.prompts import Prompts
from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.other_kinds import Seq2SeqMaker
from llmft.data.tokenize.samples import SampleMaker
from llmft.data.tokenize.scored import EncoderScoredMaker, ScoredMaker
from llmft.data.tokenize.summary import Summary
from llmft.dry_run import preview
from tests.support.models import tiny_tokenizer

SIZES = {"max_seq_len": 12, "vocab_size": 999}
CLASSES = Classes(labels=("tea", "coffee"), problem_type=SINGLE)


def scored(kind, tokenizer, summary, **record):
    maker = kind(DatasetConfig(), "dataset", tokenizer, keys=CLASSES, **SIZES)
    [example] = maker.examples("line 1", maker.row("line 1", record | {"label": "coffee"}), summary)
    return example


@pytest.mark.parametrize("kind", [ScoredMaker, EncoderScoredMaker])
@pytest.mark.parametrize(
    ("text", "pair", "is_cut"),
    [
        ("ab " * 30, " hello", True),
        ("ab", " say" * 30, True),
        ("ab " * 30, "", True),
        ("", "ab", False),
        *((" ab" * 40, " say" * count, True) for count in (39, 40, 41)),
    ],
    ids=["first", "second", "alone", "empty", "longer", "equal", "shorter"],
)
def test_texts_are_cut_as_the_tokenizer_cuts_them_and_it_keeps_no_limit(kind, text, pair, is_cut):
    tokenizer, summary = tiny_tokenizer(), Summary()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )

    example = scored(kind, tokenizer, summary, text=text, text_pair=pair)

    assert tokenizer.backend_tokenizer.truncation is None
    assert example.input_ids.tolist() == tokenizer(text, pair or None, truncation=True, max_length=12)["input_ids"]
    assert summary.truncated == is_cut


def test_of_two_long_texts_only_one_is_truncated_at_its_length(monkeypatch):
    tokenizer, truncated = tiny_tokenizer(), []
    call = type(tokenizer).__call__

    def noting(self, *texts, **options):
        truncated.extend(texts * options.get("truncation", False))
        return call(self, *texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", noting)
    scored(EncoderScoredMaker, tokenizer, Summary(), text=" ab" * 999, text_pair=" say" * 500)

    assert [len(text.split()) for text in truncated] == [999, 24]


def test_inspect_shows_a_scored_text_with_its_label_and_no_targets(capsys):
    example = scored(ScoredMaker, tokenizer := tiny_tokenizer(), Summary(), text="say hello")

    preview.show(Dataset.of([example]), [example], ScoredMaker.kind, CLASSES, tokenizer)

    output = capsys.readouterr().out
    assert "in texts to score" in output
    assert output.endswith('Example 1, label "coffee":\n<s>say hello\n')


def test_a_special_token_that_is_meant_as_text_is_so_in_all_of_a_prompt():
    tokenizer, config = tiny_tokenizer(), DatasetConfig(special_tokens="text")
    maker = SampleMaker(config, "dataset", tokenizer, keys=Prompts(), **SIZES | {"max_seq_len": 99})

    [question], _ = read_questions(maker, [("line 1", {"system": "a</s>", "prompt": "b</s>"})])

    assert tokenizer.decode(question.ids) == "<s>a</s>\n\nb</s>\n"
    assert tokenizer.eos_token_id not in question.ids
    with pytest.raises(ConfigError, match=r"dataset\.special_tokens: an encoder-decoder"):
        Seq2SeqMaker(config, "dataset", tokenizer, **SIZES)


@pytest.mark.parametrize("kind", [ScoredMaker, EncoderScoredMaker])
def test_a_unigram_tokenizers_special_tokens_can_be_text_to_score(kind):
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in [*special.values(), *"▁</>abs"]], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    names = ["input_ids", "token_type_ids"]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **special)
    maker = kind(
        DatasetConfig(special_tokens="text"), "dataset", tokenizer, keys=CLASSES, **SIZES | {"max_seq_len": 99}
    )
    row = maker.row("line 1", {"text": "a</s>é", "text_pair": "<s>b", "label": "tea"})

    [example] = maker.examples("line 1", row, Summary())

    assert tokenizer.convert_ids_to_tokens(example.input_ids) == ["<s>", *"▁a</s>", "<unk>", "</s>", *"▁<s>b", "</s>"]
    assert example.labels.tolist() == [0] * 9 + [1] * 6


def test_a_choice_of_replies_is_refused_for_a_model_that_scores():
    with pytest.raises(ConfigError, match=r"dataset\.target_responses: a model that scores reads the whole chat"):
        ScoredMaker(DatasetConfig(target_responses="last"), "dataset", tiny_tokenizer(), **SIZES)
