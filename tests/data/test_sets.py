"""What a run says about its data, `llmft inspect`, holding out, and borrowed templates."""

import datetime
import json
import secrets

import numpy as np
import pytest
import torch
import transformers
import yaml

from llmft import ConfigError, cli
from llmft.batches.sample import Sample, trained_on
from llmft.data.holdout import hold_out
from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.loading import set_template_date
from tests.support.jobs import job_config, token_rows, train, write_rows
from tests.support.models import CHATML, save_with_tokenizer, tiny_model, tiny_tokenizer
from tests.support.reference import load_plain, plain_loss
from tests.support.resuming import ProbedRecipe, assert_same_records, train_until
from tests.support.templates import TEMPLATES

SPECIAL_TOKENS = ["<|head|>", "<|/head|>", "<|eot_id|>", "<|unused|>"]


@pytest.fixture
def inspect(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("llmft.dry_run.preflight.quieten_libraries", lambda: None)
    model = save_with_tokenizer("llama", tmp_path / "model")
    (model / "model.safetensors").unlink()

    def inspect(rows, *arguments):
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(job_config(tmp_path, model, rows)))
        with pytest.raises(SystemExit, match="0"):
            cli.main(["inspect", str(tmp_path / "train.yaml"), *arguments])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return inspect


def test_inspect_accounts_for_every_row_as_json(inspect):
    rows = [{"input_ids": [5]}, {"input_ids": [5] * 9, "labels": [-100] + [5] * 8}, {"input_ids": [6, 7]}]

    assert inspect(rows, "--json", "max_seq_len=3", "--limit", "1") == {
        "read": 3,
        "kept": 2,
        "truncated": 1,
        "split": 0,
        "held_out": 0,
        "dropped": {"with no target tokens": 1},
        "examples": [{"input_ids": [5, 5, 5], "labels": [-100, 5, 5]}],
    }


def test_inspect_marks_the_trained_tokens_and_keeps_text_as_text(inspect):
    output = inspect([{"prompt": "[bold]say\x1b[2J :tada:", "response": "héllo"}])

    assert "<s>[bold]say\\x1b[2J :tada:\n⟦héllo</s>⟧" in output
    assert "Tokens an example: shortest" in output


def test_a_long_document_is_split_and_each_token_trained_once(inspect):
    rows = [{"text": "the user and the assistant say hello " * 9}]
    [whole] = inspect(rows, "--json")["examples"]

    result = inspect(rows, "--json", "max_seq_len=16", "--limit", "99")

    assert (result["kept"], result["split"], result["truncated"]) == (1, 1, 0)
    assert max(len(piece["input_ids"]) for piece in result["examples"]) == 16
    assert [label for piece in result["examples"] for label in piece["labels"][1:]] == whole["labels"][1:]


def test_a_tenth_of_two_long_documents_is_a_tenth_of_their_text(inspect):
    rows = [{"text": "".join(map(str, range(start, start + 100)))} for start in (100, 200)]
    pieces = len(inspect(rows, "--json", "max_seq_len=16", "--limit", "99")["examples"])

    result = inspect(rows, "--json", "max_seq_len=16", "train_loader.dataset.holdout=0.1", "--limit", "99")

    assert (pieces, len(result["examples"])) == (42, 38)
    assert (result["kept"], result["held_out"], result["pieces_held_out"]) == (2, 0, 4)


@pytest.mark.parametrize("seed", range(4))
def test_copies_are_held_out_together_and_without_any_the_seed_picks_as_ever(seed):
    def held(values, amount):
        examples = [Sample((trained_on(np.array([1, value]), [slice(None)]),)) for value in values]
        return [[example.input_ids[1] for example in part] for part in hold_out(Dataset.of(examples), amount, seed)]

    training, evaluation = held([*range(20), *range(10), *[99] * 30], 0.1)

    assert (len(evaluation), set(training) & set(evaluation)) == (6, set())
    assert held(range(20), 5)[1] == np.flatnonzero(np.random.RandomState(seed).permutation(20) < 5).tolist()
    with pytest.raises(ConfigError, match="all examples are copies of one"):
        held([7] * 5, 1)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a <|im_end|> b", "response": "c"}, "1 row.*line 2 on, hold a special token"),
        ({"prompt": "a", "response": " "}, "1 row.*line 2 on, have an empty answer"),
    ],
)
def test_doubtful_rows_get_a_warning_with_the_first_place(row, message, inspect):
    with pytest.warns(UserWarning, match=message):
        inspect([{"text": "fine"}, row])


def test_many_unknown_tokens_get_a_warning(inspect):
    with pytest.warns(UserWarning, match="25% of the tokens are unknown"):
        inspect([{"input_ids": [5, 0, 6, 7]}], "tokenizer.kwargs.unk_token=<unk>")


def test_evaluation_rows_that_are_trained_on_get_a_warning(inspect, tmp_path):
    evaluation = write_rows(tmp_path / "eval.jsonl", token_rows()[:2] + token_rows(3, seed=1))

    with pytest.warns(UserWarning, match=r"2 evaluation example\(s\) are in the training data"):
        inspect(token_rows(), f"eval_loader.dataset.path={evaluation}")


@pytest.mark.sweep
def test_held_out_rows_are_evaluated_and_never_trained_on_any_world_size(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"eval_first": True}
    one, three = (
        train_until(None, config, "train_loader.dataset.holdout=4", f"save_folder={tmp_path / str(ranks)}", ranks=ranks)
        for ranks in (1, 3)
    )
    trained = [ids for step in one.probe.examples.values() for ids in step]
    held = [row for row in token_rows() if row["input_ids"] not in trained]

    assert len(held) == 4
    assert one.evaluations[0]["eval_loss"] == pytest.approx(
        plain_loss(load_plain(saved_model("llama")), held)[0].item()
    )
    assert_same_records(three.records, one.records)
    with pytest.raises(ConfigError, match="15 of 15 examples leave none to train on"):
        train(config, "train_loader.dataset.holdout=15")


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "spare_rows"), [("llama", 0), ("gpt_neox", 10), ("codegen", 1)])
def test_a_base_model_borrows_a_template_and_its_tokens(family, spare_rows, tmp_path):
    base, lender = tiny_tokenizer(), tiny_tokenizer(chat_template=TEMPLATES["headers"][0])
    lender.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    lender.save_pretrained(tmp_path / "lender")
    base.save_pretrained(tmp_path / "model")
    model = tiny_model(family, vocab_size=len(base) + spare_rows)
    model.save_pretrained(tmp_path / "model")
    config = job_config(tmp_path, tmp_path / "model", [{"prompt": "say", "response": "hello"}])

    folder = train(config, f"tokenizer.chat_template={tmp_path / 'lender'}", "optimizer.lr=0", ranks=2).folder / "hf"

    exported, tokenizer = load_plain(folder), transformers.AutoTokenizer.from_pretrained(folder)
    new_ids = tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS[:3])
    assert sorted(new_ids) == list(range(len(base), len(tokenizer)))
    assert new_ids[2] in exported.generation_config.eos_token_id
    for part in ("get_input_embeddings", "get_output_embeddings"):
        for before, after in zip(
            getattr(model, part)().parameters(), getattr(exported, part)().parameters(), strict=True
        ):
            assert torch.equal(after[: len(base)], before[: len(base)])
            pieces = [base.encode(token, add_special_tokens=False) for token in SPECIAL_TOKENS[:3]]
            torch.testing.assert_close(after[new_ids], torch.stack([before[ids].mean(0) for ids in pieces]))


def with_a_random_ending(row):
    return {"input_ids": [*row["input_ids"], *[3] * secrets.randbelow(9)]}


def test_ranks_that_have_other_examples_are_refused(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))

    with pytest.raises(ConfigError, match="rank 1 has other examples than rank 0"):
        train(config, f"train_loader.dataset.preprocessing_fn={__name__}:with_a_random_ending", ranks=2)


class OnAnotherDay(ProbedRecipe):
    def build_tokenizer(self):
        set_template_date(tokenizer := super().build_tokenizer(), datetime.date(2001, 2, 3))
        return tokenizer


def test_a_template_with_the_date_keeps_that_of_the_runs_first_day(tmp_path):
    model = save_with_tokenizer("llama", tmp_path / "model", "{{ strftime_now('%Y') }}" + CHATML)
    config = job_config(tmp_path, model, [{"prompt": "say", "response": "hello"}] * 21)
    first = train_until(1, config, recipe=OnAnotherDay)
    elsewhere = train_until(None, config, f"load_path={first.folder}", f"save_folder={tmp_path / 'next'}", ranks=2)
    again = train_until(None, config)

    assert tiny_tokenizer().decode(first.probe.examples[1][0]).startswith("2001")
    assert elsewhere.probe.examples[2] == again.probe.examples[2] == first.probe.examples[1]
