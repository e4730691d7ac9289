"""GRPO and on-policy distillation equal their plain definitions on the answers that they drew, on any ranks."""

import copy
import random

import composer
import peft
import pytest
import torch
import transformers

import llmft
from llmft.parallel import ranks as parallel
from llmft.runtime import RunError
from tests.model.lora.test_first_adapter import our_name
from tests.model.lora.test_lora import LORA, with_lora
from tests.objectives.test_equalities import LR, save_another
from tests.support import faults, scorers
from tests.support.jobs import job_config, train, write_rows
from tests.support.models import CHATML, save_with_tokenizer
from tests.support.reference import load_plain, relative_distance
from tests.support.resuming import ProbedRecordingRecipe, assert_same_records, train_until

ROWS = [{"prompt": f"say number {at}", "kind": "free" if at % 3 == 0 else "bound"} for at in range(15)]
SAMPLES, NEW_TOKENS = 4, 7


class Answers(composer.Callback):
    """Notes each step's groups, and the tokens that go through the model."""

    def __init__(self, probe):
        self.probe, probe.groups, probe.computed = probe, [], 0

    def batch_start(self, state, logger):
        own = [[(each.input_ids.tolist(), each.num_targets) for each in sample.sequences] for sample in state.batch]
        self.probe.groups.append(sorted(group for share in parallel.gather(own) for group in share))

    def before_forward(self, state, logger):
        self.probe.computed += state.batch["input_ids"].numel()


class Answering(ProbedRecordingRecipe):
    def build_callbacks(self):
        return [*super().build_callbacks(), Answers(self.probe)]


def grpo_config(folder, family="llama", rows=ROWS, **objective):
    source = save_with_tokenizer(family, folder / "model", None if family == "t5" else CHATML)
    # So that answers end at several lengths.
    settings = transformers.GenerationConfig.from_pretrained(source)
    settings.eos_token_id = [2, *range(40, 80)]
    settings.save_pretrained(source)
    usual = {"name": "grpo", "samples": SAMPLES, "max_new_tokens": NEW_TOKENS}
    usual["rewards"] = ["tests.support.scorers:unless_free"]
    config = job_config(folder, source, rows) | {"objective": usual | objective, "max_duration": "4ba"}
    return config | {"optimizer": {"name": "sgd", "lr": LR}}


def over_a_resume(config, *overrides, ranks):
    first = train_until(2, config, *overrides, ranks=ranks[0], recipe=Answering)
    job = train_until(None, config, *overrides, ranks=ranks[1], recipe=Answering)
    job.gradients, job.probe.first = first.gradients + job.gradients, first.probe.first
    job.probe.groups = first.probe.groups + job.probe.groups
    return job


def logits_of(model, ids, count):
    ids = torch.tensor([ids])
    if model.config.is_encoder_decoder:
        return model(ids[:, :-count], labels=ids[:, -count:]).logits[0]
    return model(ids).logits[0, -count - 1 : -1]


def rewards_of(group, tokenizer, settings):
    number = int(tokenizer.decode(group[0][0][: -group[0][1]]).split("number ")[1].split("<")[0])
    given = {"completion_ids": [ids[-count:] for ids, count in group], "kind": [ROWS[number]["kind"]] * len(group)}
    names = [name.rpartition(":")[2] for name in settings["rewards"]]
    scores = [
        getattr(scorers, name)(**given | ({"prompts": 0, "completions": 0} if name == "short" else {}))
        for name in names
    ]
    scores = torch.tensor([[torch.nan if score is None else score for score in each] for each in scores])
    return (scores * torch.tensor(settings.get("reward_weights", [1.0] * len(names)))[:, None]).nansum(0)


def plain_grpo(model, reference, tokenizer, groups, settings):
    def logprobs(model, ids, count):
        logits = logits_of(model, ids, count) / settings.get("temperature", 1)
        return logits.log_softmax(1)[range(count), ids[-count:]]

    losses, rewards = [], [rewards_of(group, tokenizer, settings) for group in groups]
    for group, own in zip(groups, rewards, strict=True):
        advantages = (own - own.mean()) / (own.std() + 1e-4 if settings.get("scale_rewards", True) else 1)
        for answer, advantage in zip(group, advantages, strict=True):
            logp = logprobs(model, *answer)
            gap = logprobs(reference, *answer).detach() - logp
            losses.append((logp - logp.detach()).exp() * (settings.get("beta", 0) * (gap.exp() - gap - 1) - advantage))
    means = {"dapo": torch.cat(losses).mean(), "grpo": torch.stack([each.mean() for each in losses]).mean()}
    means["dr_grpo"] = torch.cat(losses).sum() / len(losses) / NEW_TOKENS
    lengths = torch.tensor([float(len(each)) for each in losses])
    figures = {"reward": torch.cat(rewards).mean(), "reward_std": torch.cat(rewards).std()}
    figures |= {
        "completion_length": lengths.mean(),
        "target_tokens": lengths.sum(),
        "examples": torch.tensor(len(groups)),
    }
    return figures | {"loss": means[settings.get("loss", "dapo")]}


def assert_equals(definition, job, config, model, other=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"]["pretrained_model_name_or_path"])
    if config["model"].get("peft_config"):
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA)).get_base_model()
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    model.eval().load_state_dict({name: job.probe.first[f"model.{our_name(name)}"] for name in names}, strict=False)
    other, optimizer = other or copy.deepcopy(model), torch.optim.SGD(map(model.get_parameter, names), LR)
    for record, gradients, groups in zip(job.steps, job.gradients, job.probe.groups, strict=True):
        optimizer.zero_grad()
        terms = definition(model, other, tokenizer, groups, config["objective"])
        terms["loss"].backward()
        assert {name: record[name] for name in terms} == pytest.approx({n: terms[n].item() for n in terms}, abs=1e-5)
        assert relative_distance(gradients, {our_name(name): model.get_parameter(name).grad for name in names}) < 1e-4
        optimizer.step()


TWO_REWARDS = {
    "rewards": [f"tests.support.scorers:{name}" for name in ("even_share", "short")],
    "reward_weights": [2, -0.5],
}
CASES = {
    "dapo": ({}, (1, 3), []),
    "grpo with kl": ({"loss": "grpo", "beta": 0.5, "temperature": 0.7, **TWO_REWARDS}, (3, 1), []),
    "dr_grpo apart": ({"loss": "dr_grpo", "scale_rewards": False}, (1, 2), ["device_train_microbatch_tokens=40"]),
    "kl apart": ({"beta": 0.3}, (2, 1), ["device_train_microbatch_tokens=40", "packing=false", "fused_loss=false"]),
    "offloaded": ({"beta": 0.3}, (2, 1), ["fsdp_config.offload=cpu", "max_device_memory=1KiB"]),
}


@pytest.mark.sweep(quick="grpo with kl-full", ci="dr_grpo apart-lora")
@pytest.mark.parametrize("trained", ["full", "lora"])
@pytest.mark.parametrize("case", CASES)
def test_grpo_equals_a_plain_loop_on_its_answers_across_a_resume(case, trained, tmp_path):
    objective, ranks, overrides = CASES[case]
    config = grpo_config(tmp_path, **objective)
    config = with_lora(config) if trained == "lora" else config

    assert_equals(plain_grpo, over_a_resume(config, *overrides, ranks=ranks), config, load_plain(tmp_path / "model"))


@pytest.mark.sweep
def test_an_encoder_decoder_does_too(tmp_path):
    config = grpo_config(tmp_path, "t5", beta=0.2)
    model = load_plain(tmp_path / "model", transformers.AutoModelForSeq2SeqLM)

    assert_equals(plain_grpo, over_a_resume(config, ranks=(1, 2)), config, model)


@pytest.mark.ci
def test_a_run_that_resumes_on_three_ranks_has_an_unbroken_runs_rewards_and_losses(tmp_path):
    config = grpo_config(tmp_path, beta=0.1, **TWO_REWARDS) | {"eval_interval": "2ba"}
    config["eval_loader"] = {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", ROWS[:1] + ROWS[3:12])}}
    config["train_loader"]["dataset"]["shuffle"] = True
    unbroken = train(config, f"save_folder={tmp_path / 'unbroken'}")

    assert {"eval_reward", "eval_reward_short", "eval_kl"} <= unbroken.evaluations[0].keys()
    results = [
        [{key: round(value, 5) for key, value in line.items()} for line in job.records]
        for job in (over_a_resume(config, ranks=(2, 3)), unbroken)
    ]
    assert_same_records(*results, tolerance=1e-2)


def test_every_evaluation_has_the_same_randomness(tmp_path):
    config = grpo_config(tmp_path) | {"eval_interval": "1ba", "optimizer": {"name": "sgd", "lr": 1e-12}}
    config["train_loader"]["dataset"]["holdout"] = 8
    rewards = [line["eval_reward"] for line in train(config).evaluations]

    assert rewards == rewards[:1] * 4


def test_a_prompt_is_computed_once_and_a_group_of_equal_rewards_not_at_all(tmp_path):
    job = train_until(None, config := grpo_config(tmp_path), recipe=Answering)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "model"), 0
    for group in (group for step in job.probe.groups for group in step):
        is_idle = len(set(rewards_of(group, tokenizer, config["objective"]).tolist())) == 1
        expected += 2 if is_idle else len(group[0][0]) + sum(count for _, count in group[1:])

    assert 0.9 * expected < job.probe.computed <= expected
    assert job.steps[0]["tokens"] == sum(len(ids) for group in job.probe.groups[0] for ids, _ in group)


@pytest.mark.sweep(quick="raise")
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", "raised ZeroDivisionError"),
        ("count", "returned 3 value"),
        ("nan", "returned nan"),
        ("text", "returned '1'"),
    ],
)
def test_a_broken_scorer_stops_the_run_by_name_and_row_and_loses_no_step(how, words, tmp_path):
    config = grpo_config(tmp_path, rewards=["tests.support.scorers:breaks"])
    with pytest.raises(RunError, match=f"objective.rewards: breaks {words}.* for .*train.jsonl line 10; "):
        train(config, ranks=2, variables={"BREAKS": how})
    job = train(config)

    assert "after step 1 of 4" in job.output
    assert [step["reward"] for step in job.steps] == pytest.approx(
        [step["reward"] for step in train(config, f"save_folder={tmp_path}/b").steps]
    )


def test_the_stream_that_lacks_a_scorers_column_is_named(tmp_path):
    streams = {"whole": ROWS, "bare": [{"prompt": "say ab"}]}
    paths = {name: {"path": write_rows(tmp_path / f"{name}.jsonl", rows)} for name, rows in streams.items()}
    with pytest.raises(llmft.ConfigError, match=r"needs kind, and the rows of train_loader\.dataset\.streams\.bare"):
        train(grpo_config(tmp_path) | {"train_loader": {"dataset": {"streams": paths}}})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.rewards=null", "objective.rewards: missing"),
        ("objective.rewards=[final_number]", r"final_number needs response.*columns: \{response: KEY\}"),
        ("objective.reward_weights=[1,2]", "give one weight for each"),
        ("objective.samples=1", "a whole number above 1"),
        ("objective.num_generations=4", "did you mean objective.samples"),
        ("max_duration=1000tok", "give max_duration .* in ba or ep"),
        ("scheduler={name: cosine_with_warmup, t_warmup: 9tok}", "the scheduler's times in ba or ep"),
        ("max_seq_len=5", "no prompt to answer.*15 with no room"),
        ("train_loader.dataset.whole_chats=true", "not for prompts"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(override, message, tmp_path):
    with pytest.raises(llmft.ConfigError, match=message):
        train(grpo_config(tmp_path), override)


@pytest.mark.ci
def test_a_tiny_model_learns_a_generated_task_from_chance(tmp_path):
    rng = random.Random(0)
    rows = [
        {"prompt": f"{rng.randrange(100)} {(letter := rng.choice('abcd'))}", "response": letter} for _ in range(400)
    ]
    config = grpo_config(
        tmp_path, rows=rows, rewards=["tests.support.scorers:starts_right"], samples=32, max_new_tokens=1
    )
    config |= {
        "optimizer": {"lr": 3e-3},
        "max_duration": "120ba",
        "global_train_batch_size": 8,
        "save_interval": "never",
    }
    rewards = [step["reward"] for step in train(config, "tokenizer.chat_template=none", recipe=llmft.Recipe).steps]

    assert sum(rewards[:5]) / 5 < 0.05
    assert sum(rewards[-5:]) / 5 > 0.9


def plain_distillation(model, teacher, tokenizer, groups, settings):
    answers = [answer for [answer] in groups]
    # What follows the last target is no part of the data's own answers.
    answers = [(ids[:-1] if tokenizer.decode(ids[-2:]) == "<|im_end|>\n" else ids, count) for ids, count in answers]
    ours, theirs = (torch.cat([logits_of(own, *each) for each in answers]).log_softmax(1) for own in (model, teacher))
    return {"loss": (ours.exp() * (ours - theirs.detach())).sum(1).mean()}


@pytest.mark.sweep
def test_an_evaluations_answers_do_not_depend_on_the_batch_size(tmp_path):
    config = grpo_config(tmp_path, rewards=["tests.support.scorers:even_share"])
    config |= {"eval_loader": config["train_loader"], "eval_first": True, "max_duration": "1ba"}
    small, large = (
        train(config, f"global_train_batch_size={size}", f"save_folder={tmp_path}/{size}") for size in (2, 8)
    )

    assert small.evaluations[0]["eval_reward"] == pytest.approx(large.evaluations[0]["eval_reward"], abs=1e-6)


def above_36_tokens(unused, step, batch):
    return batch["input_ids"].numel() > 36


@pytest.mark.ci
def test_a_group_that_runs_out_of_memory_is_taken_apart(tmp_path):
    config = grpo_config(tmp_path, samples=8, rewards=["tests.support.scorers:even_share"]) | {"max_duration": "1ba"}
    job = train(config, recipe=faults.failing(["loss"], above_36_tokens))

    assert job.probe["failures"]
    assert relative_distance(job.gradients[0], train(config, f"save_folder={tmp_path}/b").gradients[0]) < 1e-5


@pytest.mark.sweep(ci="lora")
@pytest.mark.parametrize("trained", ["full", "lora"])
def test_on_policy_distillation_trains_on_the_students_answers_to_a_share_of_the_rows(trained, tmp_path):
    config = grpo_config(tmp_path, rows=[{"prompt": row["prompt"], "response": "hello hello"} for row in ROWS])
    teacher = save_another(tmp_path / "teacher")
    config["objective"] = {"name": "distill", "teacher": teacher, "beta": 1, "on_policy": 0.5, "max_new_tokens": 6}
    config = with_lora(config) if trained == "lora" else config
    job, tokenizer = over_a_resume(config, ranks=(2, 3)), transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    from_the_data = ["hello hello" in tokenizer.decode(ids) for step in job.probe.groups for [(ids, _)] in step]

    assert 0.2 < sum(from_the_data) / len(from_the_data) < 0.8
    assert job.probe.groups == train_until(None, config, f"save_folder={tmp_path}/b", recipe=Answering).probe.groups
    assert_equals(plain_distillation, job, config, load_plain(tmp_path / "model"), load_plain(teacher))


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "quantization"), [(1, None), (2, None), (1, "nf4")])
def test_grpo_decodes_from_graphs_and_starts_at_its_reference_on_a_gpu(ranks, quantization, tmp_path):
    config = grpo_config(tmp_path, beta=0.1) | {"compile": False}
    config = with_lora(config, quantization) if quantization else config
    job = train(config, ranks=ranks, gpu=True)
    exact = train(config, f"save_folder={tmp_path / 'cpu'}")

    assert "Generation: in batches, from CUDA graphs" in job.output
    assert job.steps[0]["kl"] < 1e-6 < job.steps[-1]["kl"] + 1e-6
    assert job.steps[0]["completion_length"] == pytest.approx(exact.steps[0]["completion_length"], rel=0.15)
