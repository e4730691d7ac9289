"""What a run does around its steps, and what research code can change."""

import math

import composer
import pytest
import torch
import transformers

import llmft
from llmft import ConfigError
from tests.support.jobs import LR, RecordingRecipe, batches_of, job_config, token_rows, train, write_rows
from tests.support.models import CHATML, VOCAB_SIZE, save_with_tokenizer, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_loss, plain_steps, relative_distance
from tests.support.resuming import assert_same_records, resumable_config, train_until


@pytest.fixture
def config(saved_model, tmp_path):
    return job_config(tmp_path, saved_model("llama"))


@pytest.fixture
def plain(saved_model):
    return load_plain(saved_model("llama"))


def assert_same_weights(job, model, tolerance=1e-5):
    assert relative_distance(load_plain(job.folder / "hf").state_dict(), model.state_dict()) < tolerance


@pytest.mark.sweep(quick="3-FULL")
@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (3, "FULL_SHARD"), (2, "NO_SHARD")])
def test_adamw_with_clipping_over_shards_equals_the_plain_loop(ranks, strategy, config, plain):
    job = train(
        config,
        "optimizer={name: adamw, lr: 1e-3, weight_decay: 0.1, betas: [0.8, 0.9], eps: 1e-4}",
        "algorithms.gradient_clipping={clipping_type: norm, clipping_threshold: 0.5}",
        f"fsdp_config.sharding_strategy={strategy}",
        ranks=ranks,
    )
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, (0.8, 0.9), 1e-4, weight_decay=0.1)
    expected = plain_steps(plain, batches_of(token_rows()), optimizer, clip=0.5)

    assert min(step["grad_norm"] for step in expected) > 0.5
    assert [step["grad_norm"] for step in job.steps] == pytest.approx(
        [step["grad_norm"] for step in expected], rel=1e-5
    )
    assert_same_weights(job, plain)


@pytest.mark.sweep
def test_clipping_by_value_bounds_every_gradient(config):
    job = train(config, "algorithms.gradient_clipping={clipping_type: value, clipping_threshold: 0.001}", ranks=2)

    assert max(gradient.abs().max() for gradient in job.gradients[0].values()) == pytest.approx(0.001)


@pytest.mark.sweep
def test_decoupled_adamw_is_the_same_on_any_world_size(config, tmp_path):
    optimizer = "optimizer={name: decoupled_adamw, lr: 1e-3, eps: 1e-4, weight_decay: 1e-4}"
    one, three = (train(config, optimizer, f"save_folder={tmp_path / str(ranks)}", ranks=ranks) for ranks in (1, 3))

    assert_same_weights(three, load_plain(one.folder / "hf"))


@pytest.mark.sweep(quick="3")
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_evaluation_counts_each_target_once_and_always_runs_at_the_end(ranks, config, plain, tmp_path):
    rows = token_rows(8, seed=1)
    eval_path = write_rows(tmp_path / "eval.jsonl", rows)
    settings = ["eval_first=true", "eval_interval=2ba", "device_train_microbatch_tokens=48"]
    job = train(config, f"eval_loader.dataset.path={eval_path}", *settings, ranks=ranks)
    before, targets = plain_loss(plain, rows)
    plain_steps(plain, batches_of(token_rows()), torch.optim.SGD(plain.parameters(), LR))

    assert [(record["step"], record["eval_target_tokens"]) for record in job.evaluations] == [
        (0, targets),
        (2, targets),
        (3, targets),
    ]
    assert job.evaluations[0]["eval_loss"] == pytest.approx(before.item(), abs=1e-5)
    assert job.evaluations[-1]["eval_loss"] == pytest.approx(plain_loss(plain, rows)[0].item(), abs=1e-5)
    assert_same_weights(job, plain)


def test_the_default_is_one_evaluation_an_epoch(config):
    job = train(config, "eval_loader.dataset.path=${train_loader.dataset.path}", "max_duration=2ep")

    assert [record["step"] for record in job.evaluations] == [3, 6]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("scheduler", "factors"),
    [
        ("{name: linear_decay_with_warmup}", [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ("{name: constant_with_warmup, t_warmup: 1ep}", [0, 1 / 3, 2 / 3, 1, 1, 1]),
        ("{name: cosine_with_warmup, t_warmup: 0.5dur, alpha_f: 0.2}", [0, 1 / 3, 2 / 3, 1, 0.8, 0.4]),
    ],
)
def test_each_step_applies_and_logs_the_rate_of_its_own_number(scheduler, factors, config, plain):
    job = train(config, f"scheduler={scheduler}", "max_duration=6ba")
    for rows, factor in zip(batches_of(token_rows()) * 2, factors, strict=True):
        plain_steps(plain, [rows], torch.optim.SGD(plain.parameters(), LR * factor))

    assert [step["lr"] for step in job.steps] == pytest.approx([LR * factor for factor in factors])
    assert_same_weights(job, plain)


@pytest.mark.sweep
def test_a_steps_record_counts_over_all_ranks(tmp_path):
    model = tiny_model("gpt_neox")
    model.get_output_embeddings().weight.data.zero_()
    model.save_pretrained(tmp_path / "model")

    [record] = train(job_config(tmp_path, tmp_path / "model", [{"input_ids": [5] * 5}] * 2), ranks=2).records

    assert record.pop("tokens_per_second") > 0
    assert record.pop("peak_memory_bytes") > 0
    assert record.pop("grad_norm") > 0
    assert record.pop("loss") == pytest.approx(math.log(VOCAB_SIZE))
    assert record == {"step": 1, "lr": LR, "examples": 2, "tokens": 10, "target_tokens": 8, "world_size": 2}


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", ["auto", "FULL_SHARD"])
def test_mixed_precision_keeps_updates_that_bf16_would_round_away(strategy, config, plain):
    settings = ["precision=amp_bf16", "optimizer={name: adamw, lr: 1e-5}", "max_duration=1ba"]
    job = train(config, *settings, f"fsdp_config.sharding_strategy={strategy}")

    moved = load_plain(job.folder / "hf").model.norm.weight - plain.model.norm.weight
    assert moved.abs().tolist() == pytest.approx([1e-5] * 32, rel=0.02)
    assert job.steps[0]["loss"] == pytest.approx(plain_loss(plain, batches_of(token_rows())[0])[0].item(), rel=5e-3)


@pytest.mark.sweep
def test_the_export_generates_alone_and_stops_at_the_trained_stop_token(tmp_path):
    folder = save_with_tokenizer("llama", tmp_path / "model", CHATML)
    config = job_config(tmp_path, folder, [{"prompt": "say", "response": "hello"}] * 2)

    exported = train(config, "optimizer={name: adamw, lr: 0.02}", "max_duration=25ba", ranks=2).folder / "hf"

    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "say"}], add_generation_prompt=True, return_dict=True
    )["input_ids"]
    answer = load_plain(exported).generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]
    assert tokenizer.decode(answer) == "hello<|im_end|>"


@pytest.mark.sweep
@pytest.mark.parametrize("export", ["export.dtype=auto", "export=null"])
def test_a_finished_run_without_checkpoints_is_never_overwritten(export, config, tmp_path):
    config["save_interval"] = "never"
    first = train(config, export)
    records = first.records

    train(config, export, "device_train_microbatch_size=1", ranks=2)
    with pytest.raises(ConfigError, match=r"holds the result of a run that differs in seed \(was 17, is 3\)"):
        train(config, export, "seed=3", ranks=2)
    write_rows(tmp_path / "train.jsonl", token_rows(seed=1))
    with pytest.raises(ConfigError, match=r"differs in train_loader\.dataset"):
        train(config, export)
    assert (first.records, first.checkpoints) == (records, [])


def test_files_that_no_run_wrote_are_never_overwritten(config, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.yaml").write_text("mine")

    with pytest.raises(ConfigError, match=r"config\.yaml is not from a run"):
        train(config)


@pytest.mark.sweep
def test_the_saved_config_repeats_the_run(config, tmp_path):
    first = train(config, "train_loader.dataset.shuffle=true", "train_loader.drop_last=true", "max_duration=2ep")
    second = train(first.folder / "config.yaml", f"save_folder={tmp_path / 'second'}", ranks=2)

    assert [step["examples"] for step in second.steps] == [7] * 4
    assert [step["loss"] for step in second.steps] == pytest.approx([step["loss"] for step in first.steps], abs=1e-5)


def test_a_non_finite_gradient_stops_the_run_before_anything_is_exported(config, tmp_path):
    with pytest.raises(RuntimeError, match="step 2: the gradient norm is nan"):
        train(config, "optimizer.lr=1e38", "optimizer.weight_decay=1e3")
    assert not (tmp_path / "run" / "hf").exists()
    assert [step["step"] for step in train(config).steps] == [1, 2, 3]


class NeverLoads(llmft.Recipe):
    def build_model(self):
        raise AssertionError("the model was loaded")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.name=adam_w", "Did you mean adamw"),
        ("optimizer.momentun=0.9", r"optimizer.momentun: unknown key; did you mean optimizer.momentum\?"),
        ("optimizer.lr=fast", 'optimizer.lr: "fast" is not valid'),
        ("optimizer.lr=-1", "optimizer: Invalid learning rate"),
        ("optimizer={name: adamw, betas: [0.9]}", "use two numbers"),
        ("optimizer.nesterov=nope", "use true or false"),
        ("optimizer={name: adamw_8bit, betas: [0.9, 1]}", "betas from 0 to below 1"),
        ("scheduler={name: cosine_with_warmup, t_warmup: 10}", "scheduler.t_warmup: 10 is not valid"),
        (
            "scheduler={name: cosine_with_warmup, t_warmup: 100ba}",
            "scheduler.t_warmup: it takes 100 steps and the run has 3",
        ),
        ("scheduler.alpha=-1", "scheduler.alpha: -1 is not valid; use a number from 0"),
        ("scheduler={name: composer.optim.StepScheduler, step_size: 2}", "scheduler.step_size: .* such as 100ba"),
        ("scheduler={name: composer.optim.MultiStepScheduler, milestones: [1ba, '2']}", r"scheduler.milestones\[1\]"),
        ("scheduler={name: composer.optim.StepScheduler, step_size: 1.5ba}", "scheduler.step_size"),
        ("scheduler={name: composer.optim.StepScheduler, step_size: 0ba}", "scheduler.step_size: .* above 0"),
        ("scheduler.t_max=1ba", "scheduler.t_max: 1 steps end before the run's 3"),
        ("algorithms.gradient_clipping={clipping_type: adaptive, clipping_threshold: 1}", "use norm or value"),
        ("algorithms={gradient_cliping: {}}", "Did you mean gradient_clipping"),
        ("callbacks={no.such.Callback: {}}", "cannot import no.such.Callback"),
        ("model.name=torch.nn.Linear", "not a subclass of LanguageModel"),
        ("tokenizer.chat_template=none", "holds no tokenizer files"),
        ("train_loader.dataset.path=absent.jsonl", "no data file"),
        ("train_loader.dataset.path=s3://bucket/rows.jsonl", "is a URL; copy its files here"),
        ("model.pretrained_model_name_or_path=s3://bucket/model", "is a URL; name a hub model"),
    ],
)
def test_what_is_wrong_is_said_before_the_model_loads(override, message, config):
    with pytest.raises(ConfigError, match=message):
        train(config, override, recipe=NeverLoads)


def focal(logits, labels):
    nll = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return (1 - torch.exp(-nll)) ** 2 * nll


class FocalLM(llmft.CausalLM):
    def token_losses(self, logits, labels):
        nll = super().token_losses(logits, labels)
        return (1 - torch.exp(-nll)) ** 2 * nll


class WithRAdam(RecordingRecipe):
    def build_optimizer(self, model):
        return torch.optim.RAdam(model.parameters(), lr=self.config.optimizer.lr)


@pytest.mark.sweep
@pytest.mark.parametrize("fused_loss", [True, False])
def test_a_subclasss_objective_and_optimizer_keep_the_promise(fused_loss, config, plain):
    settings = [f"model.name={__name__}.FocalLM", f"fused_loss={fused_loss}", "device_train_microbatch_tokens=48"]
    job = train(config, *settings, ranks=3, recipe=WithRAdam)
    cross_entropy = plain_loss(plain, batches_of(token_rows())[0])[0].item()
    expected = plain_steps(
        plain, batches_of(token_rows()), torch.optim.RAdam(plain.parameters(), LR), token_losses=focal
    )

    assert job.steps[0]["loss"] == pytest.approx(cross_entropy, abs=1e-5)
    assert [step["objective"] for step in job.steps] == pytest.approx([step["loss"] for step in expected], abs=1e-5)
    assert relative_distance(job.gradients[0], expected[0]["gradients"]) < 1e-5
    assert_same_weights(job, plain)


def _fit_by_hand(folder, rows):
    model = llmft.CausalLM(load_plain(folder))
    batch = {key: torch.tensor([row[key] for row in rows]) for key in ("input_ids", "labels")}
    optimizer = torch.optim.SGD(model.parameters(), LR)
    composer.Trainer(
        model=model, optimizers=optimizer, train_dataloader=[batch], max_duration="1ba", device_train_microbatch_size=2
    ).fit()
    return model.model.state_dict()


def test_the_model_trains_in_a_hand_built_trainer_on_ordinary_batches(saved_model, plain):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [9, 8, 7, 6], "labels": [9, 8, 7, 6]},
    ]
    [weights] = run_ranks(1, _fit_by_hand, saved_model("llama"), rows)
    plain_steps(plain, [rows], torch.optim.SGD(plain.parameters(), LR))

    assert relative_distance(weights, plain.state_dict()) < 1e-6


@pytest.mark.sweep
def test_8_bits_need_a_rate_in_a_new_run_and_not_in_a_resumed_one(saved_model, tmp_path):
    config = resumable_config(tmp_path, saved_model("llama")) | {"optimizer": {"name": "adamw_8bit"}}
    with pytest.raises(ConfigError, match=r"optimizer\.lr: without it adamw_8bit would take"):
        train(config)

    unbroken = train_until(None, config, "optimizer.lr=1e-3", f"save_folder={tmp_path / 'unbroken'}")
    train_until(2, config, "optimizer.lr=1e-3")

    assert_same_records(train_until(None, config).records, unbroken.records)
