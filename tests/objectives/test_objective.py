"""An objective from outside the package gets packing, sharding and resuming, and equals a plain loop."""

import inspect
import random

import pytest
import torch
import transformers

import llmft
from llmft import ConfigError
from tests.support.jobs import LR, batches_of, job_config, train, write_rows
from tests.support.models import CHATML, save_with_tokenizer
from tests.support.reference import load_plain, relative_distance
from tests.support.resuming import ProbedRecordingRecipe, train_until
from tests.support.shards import inspected

WORDS = ["say", "hello", "please", "ab", "answer"]


class Ranking(llmft.Objective):
    answers = ("chosen", "rejected")
    number = "margin"

    def __init__(self, beta=1.0):
        self.beta = beta

    def terms(self, predictions):
        chosen, rejected = (predictions.logprobs() / predictions.lengths).T
        gap = self.beta * (chosen - rejected) - predictions.numbers
        return {"loss": -torch.nn.functional.logsigmoid(gap), "reward_accuracy": chosen > rejected}


def pairs(count, seed=0):
    rng = random.Random(seed)
    texts = (" ".join(rng.choices(WORDS, k=rng.randint(2, 8))) for _ in range(3 * count))
    keys = ("prompt", "chosen", "rejected")
    return [{key: next(texts) for key in keys} | {"margin": rng.random()} for _ in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer("llama", tmp_path_factory.mktemp("pairs") / "model", CHATML)


@pytest.fixture
def config(folder, tmp_path):
    return job_config(tmp_path, folder, pairs(15)) | {"objective": {"name": f"{__name__}.Ranking", "beta": 2.0}}


def plain_terms(model, tokenizer, rows):
    def mean_logprob(prompt, answer):
        chat = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        before, ids = (
            tokenizer.encode(text, add_special_tokens=False) for text in (asked, f"{asked}{answer}<|im_end|>")
        )
        logits = model(input_ids=torch.tensor([ids])).logits[0, len(before) - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(ids[len(before) :]))

    gaps = torch.stack(
        [mean_logprob(row["prompt"], row["chosen"]) - mean_logprob(row["prompt"], row["rejected"]) for row in rows]
    )
    losses = -torch.nn.functional.logsigmoid(2 * gaps - torch.tensor([row["margin"] for row in rows]))
    return losses.mean(), (gaps > 0).float().mean().item()


@pytest.mark.parametrize(
    ("before", "after", "layout"),
    [
        (1, 3, "packed"),
        pytest.param(3, 1, "packed", marks=pytest.mark.sweep),
        pytest.param(2, 2, "padded", marks=pytest.mark.sweep),
    ],
)
def test_a_pairwise_objective_equals_the_plain_loop_over_a_resume(before, after, layout, config, folder, tmp_path):
    # Some pairs exceed this, and the last step leaves ranks with nothing.
    config |= {"device_train_microbatch_tokens": 60, "packing": layout == "packed"}
    config["eval_loader"] = {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", pairs(5, seed=1))}}
    first = train_until(1, config, ranks=before, recipe=ProbedRecordingRecipe)
    job = train_until(None, config, ranks=after, recipe=ProbedRecordingRecipe)

    model, tokenizer = load_plain(folder), transformers.AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for record, gradients, rows in zip(job.steps, first.gradients + job.gradients, batches_of(pairs(15)), strict=True):
        loss, accuracy = plain_terms(model, tokenizer, rows)
        optimizer.zero_grad()
        loss.backward()
        assert (record["loss"], record["reward_accuracy"]) == pytest.approx((loss.item(), accuracy), abs=1e-5)
        assert record["examples"] == len(rows)
        assert relative_distance(gradients, {name: weight.grad for name, weight in model.named_parameters()}) < 1e-5
        optimizer.step()
    [evaluation], (loss, accuracy) = job.evaluations, plain_terms(model, tokenizer, pairs(5, seed=1))
    assert (evaluation["eval_loss"], evaluation["eval_reward_accuracy"]) == pytest.approx(
        (loss.item(), accuracy), abs=1e-5
    )
    assert relative_distance(load_plain(job.folder / "hf").state_dict(), model.state_dict()) < 1e-5
    assert job.fast_paths.description.startswith(layout)
    assert len(inspect.getsourcelines(Ranking)[0]) < 30


def test_only_the_last_replies_of_a_pair_are_its_answers(config, folder, tmp_path):
    turns = [{"role": role, "content": "say"} for role in ("user", "assistant", "user")]
    write_rows(tmp_path / "train.jsonl", [{"messages": turns, "Chosen": "hello", "rejected": "ab", "margin": "true"}])

    [example] = inspected(config)["examples"]

    decode = transformers.AutoTokenizer.from_pretrained(folder).decode
    trained = {key: decode([id_ for id_ in example[key]["labels"] if id_ >= 0]) for key in Ranking.answers}
    assert (trained, example["margin"]) == ({"chosen": "hello<|im_end|>", "rejected": "ab<|im_end|>"}, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rejected": None}, "line 1: the objective needs rejected"),
        ({"margin": "wide"}, 'line 1: margin is "wide"; write a number'),
        ({"prompt": None, "chosen": {"role": "assistant", "content": "ab"}}, "line 1: chosen has no prompt"),
    ],
)
def test_a_row_that_is_no_pair_is_refused(change, message, config, tmp_path):
    write_rows(tmp_path / "train.jsonl", [pairs(1)[0] | change])

    with pytest.raises(ConfigError, match=message):
        train(config)


class ReadsStates(llmft.Objective):
    adds_up_over_tokens = True

    def weight(self, sample):
        return sample.num_targets

    def terms(self, predictions):
        return {"loss": predictions.hidden_states.square().sum(-1)}


@pytest.mark.sweep
def test_an_objective_may_read_the_hidden_states_at_its_targets(saved_model, tmp_path):
    ids = [5, 6, 7, 8, 9]
    config = job_config(tmp_path, saved_model("llama"), [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]}])

    job = train(config, f"objective.name={__name__}.ReadsStates", ranks=2)

    states = load_plain(saved_model("llama")).model(torch.tensor([ids]))[0][0, 2:4]
    assert job.steps[0]["loss"] == pytest.approx(states.square().sum(-1).mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.name=ppo", 'objective.name: "ppo" is not available; use sft, dpo, kto'),
        ("objective.bta=1", r"objective\.bta: unknown key; did you mean objective\.beta"),
        ("model.name=tests.training.test_recipe.FocalLM", r"FocalLM\.token_losses would go unused"),
    ],
)
def test_what_cannot_apply_to_an_objective_is_refused(override, message, config):
    with pytest.raises(ConfigError, match=message):
        train(config, override)
