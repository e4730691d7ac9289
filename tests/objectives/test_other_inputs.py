"""What an objective reads beside the model and its rows: other models, the limit of its answers, and a holdout."""

import json
import shutil

import pytest
import torch

import llmft
from llmft.training.evaluation import Evaluation
from tests.model.lora.test_lora import with_lora
from tests.objectives.test_equalities import config_for, rows_for, save_another
from tests.objectives.test_grpo import grpo_config
from tests.objectives.test_scoring import texts
from tests.support.jobs import train, write_rows
from tests.support.models import CHATML, save_with_tokenizer
from tests.support.objectives import pairs
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain
from tests.support.resuming import assert_same_records, train_until

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize(("name", "key"), [("distill", "teacher"), ("dpo", "reference")])
def test_another_model_may_move_and_other_weights_in_its_place_are_announced(name, key, source, tmp_path):
    config = config_for(tmp_path, source, {"name": name, key: save_another(tmp_path / "other")})
    train_until(1, config)
    config["objective"][key] = shutil.move(config["objective"][key], str(tmp_path / "moved"))
    moved = train_until(2, config)
    save_another(tmp_path / "moved", "llama")

    assert "Changed since then" not in moved.output
    assert f"from here on: objective.{key} (other content)" in train_until(None, config).output


def test_another_limit_for_the_answers_is_announced(tmp_path):
    train_until(1, config := grpo_config(tmp_path), "max_seq_len=128")

    assert "from here on: max_seq_len (was 128, is 30)" in train_until(None, config, "max_seq_len=30").output


def test_an_encoder_decoders_own_answers_end_at_max_seq_len(tmp_path):
    source = save_with_tokenizer("bart", tmp_path / "model")
    config = config_for(tmp_path, source, {"name": "distill", "teacher": str(source), "on_policy": 1})
    [step] = train(config, "max_duration=1ba", "max_seq_len=40").steps

    assert 0.5 * 39 < step["target_tokens"] / step["examples"] <= 39


def _evaluate(config, folder, model):
    Evaluation(llmft.load_config(config, trains=False), str(folder), str(model)).run()
    return json.loads((folder / "metrics.jsonl").read_text())


@pytest.mark.parametrize("changes", ["quantization", "adapter", "config_overrides", "add_tokens"])
def test_an_export_is_compared_with_the_base_as_its_run_had_it(changes, source, tmp_path):
    config = config_for(tmp_path, source, {"name": "dpo"})
    config = with_lora(config, "nf4") if changes in ("quantization", "adapter") else config
    config |= {"export": {"merge_adapter": False}} if changes == "adapter" else {}
    config |= {"tokenizer": {"add_tokens": ["<ticket>"]}} if changes == "add_tokens" else {}
    config["model"] |= {"config_overrides": {"rms_norm_eps": 0.01}} if changes == "config_overrides" else {}
    job = train(config, "max_duration=1ba")
    [line] = run_ranks(1, _evaluate, config, tmp_path / "evaluation", job.folder / "hf")

    assert line["eval_reward_margin"] == pytest.approx(job.evaluations[-1]["eval_reward_margin"], abs=1e-5)


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_classifier_is_never_evaluated_with_a_new_head(is_adapter, source, tmp_path):
    rows = texts("single")
    fewer = [row for row in rows if row["label"] != "mad"]
    config = config_for(tmp_path, source, {"name": "classify"}, rows, fewer)
    config = with_lora(config) | {"export": {"merge_adapter": False}} if is_adapter else config
    job = train(config, "max_duration=1ba")
    write_rows(tmp_path / "train.jsonl", fewer)
    with pytest.raises(llmft.ConfigError, match=r'--model: its head has 3 .*labels: \["glad", "mad", "sad"\]'):
        run_ranks(1, _evaluate, config, tmp_path / "refused", job.folder / "hf")
    config["objective"]["labels"] = ["glad", "mad", "sad"]
    [line] = run_ranks(1, _evaluate, config, tmp_path / "evaluation", job.folder / "hf")

    assert line["eval_loss"] == pytest.approx(job.evaluations[-1]["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_language_model_is_never_evaluated_as_a_reward_model(is_adapter, source, tmp_path):
    config = config_for(tmp_path, source, {"name": "orpo"})
    config = with_lora(config) | {"export": {"merge_adapter": False}} if is_adapter else config
    job = train(config, "max_duration=1ba")

    with pytest.raises(llmft.ConfigError, match="--model: it has no head that gives scores"):
        run_ranks(1, _evaluate, config | {"objective": {"name": "reward"}}, tmp_path / "refused", job.folder / "hf")


@pytest.mark.parametrize("are_all_bad", [False, True])
def test_a_bad_answer_is_never_shown_as_a_samples_reference(are_all_bad, source, tmp_path):
    rows = (
        [{"prompt": row["prompt"], "response": "ab", "label": False} for row in pairs(4)] if are_all_bad else pairs(4)
    )
    job = train(config_for(tmp_path, source, {"name": "kto"}, evaluation=rows), "max_duration=1ba", "samples.prompts=2")
    samples = job.lines("samples.jsonl")[0]["samples"]

    assert [sample.get("reference") for sample in samples] == [row.get("chosen") for row in rows[:2]]


@pytest.mark.parametrize(("problem", "is_adapter"), [("single", False), ("multiple", True), ("regression", False)])
def test_without_training_data_a_classifier_has_the_classes_of_its_head(problem, is_adapter, source, tmp_path):
    # The first row alone would suggest other classes, or another problem.
    config = config_for(tmp_path, source, {"name": "classify"}, texts(problem), texts(problem)[:1])
    config = with_lora(config) | {"export": {"merge_adapter": False}} if is_adapter else config
    job = train(config, "max_duration=1ba")
    del config["train_loader"]
    lines = run_ranks(1, _evaluate, config, tmp_path / "evaluation", job.folder / "hf")

    assert_same_records(lines, [job.evaluations[-1] | {"step": 0}])
    with pytest.raises(llmft.ConfigError, match=r"objective\.labels: neither .* tells the classes"):
        run_ranks(1, _evaluate, config, tmp_path / "refused", source)


def test_a_set_of_good_answers_alone_is_not_refused_as_training_data(source, tmp_path):
    good = [row | {"label": True} for row in rows_for("kto", 7, 1)]
    job = train(config := config_for(tmp_path, source, {"name": "kto"}, evaluation=good), "max_duration=1ba")
    del config["train_loader"]
    lines = run_ranks(1, _evaluate, config, tmp_path / "evaluation", job.folder / "hf")

    assert_same_records(lines, [job.evaluations[-1] | {"step": 0}], near_zero=1e-5)


def test_weights_that_eval_mode_rescales_train_as_they_are(tmp_path):
    source = save_with_tokenizer("rwkv", tmp_path / "model", CHATML)
    job = train(config_for(tmp_path, source, {"name": "dpo"}), "optimizer.lr=1e-9", "max_duration=1ba")
    exported = load_plain(job.folder / "hf")

    assert exported.config.rescale_every == 1
    torch.testing.assert_close(exported.state_dict(), load_plain(source).state_dict())


class WithItsPrompts(llmft.Recipe):
    def run(self):
        sets = ([sample.sequences[0] for sample in steps.dataset] for steps in self.steps.values())
        self.probe = [[tuple(each.input_ids[: -each.num_targets]) for each in own] for own in sets]


def test_a_holdout_keeps_pairs_together_and_those_that_share_an_answer(source, tmp_path):
    rows = [row | {"prompt": f"say {number}"} for number, row in enumerate(pairs(20))]
    rows += [row | {"chosen": "ab?"} for row in rows]
    config = config_for(tmp_path, source, {"name": "kto"}, rows) | {"eval_loader": None}
    training, evaluation = train(config, "train_loader.dataset.holdout=0.2", recipe=WithItsPrompts).probe

    assert len(evaluation) == 16
    assert set(training).isdisjoint(evaluation)
