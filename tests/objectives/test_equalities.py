"""Each built-in objective equals its plain definition: on any ranks, at any microbatch size, and across a resume."""

import copy
import math

import peft
import pytest
import torch
import transformers

import llmft
from tests.model.lora.test_first_adapter import our_name
from tests.model.lora.test_lora import LORA, with_lora
from tests.support.jobs import BATCH_SIZE, batches_of, job_config, write_rows
from tests.support.models import CHATML, needs_current, save_with_tokenizer, tiny_model, tiny_tokenizer
from tests.support.objectives import TERMS, labelled, pairs
from tests.support.reference import load_plain, nf4_rounded, relative_distance
from tests.support.resuming import ProbedRecordingRecipe, train_until

SMALL, UNSHARED = "device_train_microbatch_tokens=70", "share_prefix=false"
LR = 0.02


def rows_for(name, count=15, seed=0):
    if name == "reward":
        return [row | {"margin": 0.1 * number} if number % 2 else row for number, row in enumerate(pairs(count, seed))]
    if name == "distill":
        return [{key: row[key] for key in ("prompt", "response")} for row in labelled(count, seed)]
    return labelled(count, seed) if name == "kto" else pairs(count, seed)


def config_for(folder, source, objective, rows=None, evaluation=None):
    """An epoch and a step. KTO's evaluation is one batch, since each has its own baseline."""
    name = objective["name"]
    config = job_config(folder, source, rows or rows_for(name)) | {"objective": objective, "max_duration": "4ba"}
    evaluation = write_rows(folder / "eval.jsonl", evaluation or rows_for(name, BATCH_SIZE + 2 * (name != "kto"), 1))
    return config | {"eval_loader": {"dataset": {"path": evaluation}}, "optimizer": {"name": "sgd", "lr": LR}}


def over_a_resume(config, *overrides, ranks):
    """The job, with the gradients and the first weights of both its starts."""
    first = train_until(1, config, *overrides, ranks=ranks[0], recipe=ProbedRecordingRecipe)
    job = train_until(None, config, *overrides, ranks=ranks[1], recipe=ProbedRecordingRecipe)
    job.gradients, job.probe.first = first.gradients + job.gradients, first.probe.first
    return job


def assert_equals_the_definition(job, config, model, other=None, tokenizer=None, tolerance=1e-4):
    """`model` is trained here. Without an `other`, its reference is itself as it starts."""
    settings = {key: value for key, value in config["objective"].items() if key != "reference"}
    rows, evaluation = (job.lines(config[key]["dataset"]["path"]) for key in ("train_loader", "eval_loader"))
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(
        config["model"]["pretrained_model_name_or_path"]
    )
    if config["model"].get("peft_config"):
        task = "SEQ_CLS" if "Classification" in type(model).__name__ else None
        heads = {"modules_to_save": ["pooler"]} if hasattr(model.base_model, "pooler") else {}
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA, task_type=task, **heads)).get_base_model()
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    new = [
        name
        for name in names
        if "lora_" in name or not our_name(name).startswith(f"{model.base_model_prefix}.") or "pooler" in name
    ]
    model.eval().load_state_dict({name: job.probe.first[f"model.{our_name(name)}"] for name in new}, strict=False)
    other, optimizer = other or copy.deepcopy(model), torch.optim.SGD(map(model.get_parameter, names), LR)

    def assert_close(record, terms, prefix=""):
        expected = {f"{prefix}{name}": value.item() for name, value in terms.items()}
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=tolerance)

    for record, gradients, batch in zip(job.steps, job.gradients, 2 * batches_of(rows), strict=False):
        optimizer.zero_grad()
        assert_close(record, terms := TERMS[settings["name"]](model, other, tokenizer, batch, **settings))
        terms["loss"].backward()
        expected = {our_name(name): model.get_parameter(name).grad for name in names}
        assert relative_distance({name: gradients[name] for name in expected}, expected) < tolerance
        assert record["examples"] == len(batch)
        optimizer.step()
    with torch.no_grad():
        assert_close(
            job.evaluations[-1], TERMS[settings["name"]](model, other, tokenizer, evaluation, **settings), "eval_"
        )
    assert len(job.steps) == 4
    return model


@pytest.mark.sweep(quick="dpo-full-1", ci="kto-lora")
@pytest.mark.parametrize(
    ("ranks", "overrides"), [((1, 3), [SMALL]), ((3, 1), [UNSHARED])], ids=["1-3-small-shared", "3-1-whole-unshared"]
)
@pytest.mark.parametrize("has_adapter", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "objective",
    [
        {"name": "dpo", "beta": 0.5, "sft_weight": 0.3},
        {"name": "kto", "beta": 0.5, "undesirable_weight": 0.2},
        {"name": "orpo"},
        {"name": "simpo"},
    ],
    ids=lambda objective: objective["name"],
)
def test_preference_objectives_equal_their_definitions(objective, has_adapter, ranks, overrides, source, tmp_path):
    config = config_for(tmp_path, source, objective)
    job = over_a_resume(with_lora(config) if has_adapter else config, *overrides, ranks=ranks)

    assert_equals_the_definition(job, config, load_plain(source))
    assert ("; shared prefixes" in job.fast_paths.description) == (overrides == [SMALL] and objective["name"] != "kto")
    assert "Reference:" not in job.output
    assert objective["name"] != "kto" or max(step["kl"] for step in job.steps) > 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "overrides"),
    [
        ({"loss": "sigmoid"}, ["packing=false"]),
        ({"loss": "hinge"}, ["fused_loss=false", SMALL]),
        ({"loss": "ipo", "beta": 1}, ["fsdp_config.sharding_strategy=SHARD_GRAD_OP", SMALL]),
        ({"loss": "robust", "label_smoothing": 0.2}, ["fsdp_config.offload=cpu"]),
        ({"loss": "sigmoid_norm"}, ["fsdp_config.activation_checkpointing=true"]),
        ({"loss": "apo_zero"}, ["fsdp_config.sharding_strategy=NO_SHARD", "device_train_microbatch_size=1"]),
    ],
    ids=lambda value: value["loss"] if isinstance(value, dict) else "",
)
def test_each_of_dpos_losses_equals_its_definition(settings, overrides, source, tmp_path):
    config = config_for(tmp_path, source, {"name": "dpo"} | settings)
    job = over_a_resume(config, *overrides, ranks=(2, 3))

    assert_equals_the_definition(job, config, load_plain(source))
    assert settings["loss"] != "sigmoid" or job.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)


@pytest.mark.sweep(ci="gpt_oss")
@pytest.mark.parametrize(
    ("family", "verdict"),
    [
        ("gemma2", "; shared prefixes"),
        ("bloom", "no shared prefixes (it is not packed)"),
        *(
            pytest.param(name, "; shared prefixes", marks=needs_current)
            for name in ("gpt_oss", "llama4_text", "gemma4_text")
        ),
        pytest.param("qwen3_5_text", "no shared prefixes (its recurrent layers", marks=needs_current),
    ],
)
def test_a_prefix_is_shared_wherever_the_layers_allow_it(family, verdict, tmp_path):
    source = save_with_tokenizer(family, tmp_path / "model", CHATML)
    config = config_for(tmp_path, source, {"name": "dpo"})
    job = over_a_resume(config, ranks=(1, 2))

    assert verdict in job.fast_paths.description
    assert_equals_the_definition(job, config, load_plain(source))


def save_another(folder, family="mistral", spare_rows=0):
    tokenizer = tiny_tokenizer(chat_template=CHATML)
    tiny_model(family, vocab_size=len(tokenizer) + spare_rows, hidden_size=64).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_another_model_may_be_the_reference(name, source, tmp_path):
    config = config_for(tmp_path, source, {"name": name, "reference": save_another(tmp_path / "other")})
    job = over_a_resume(config, ranks=(3, 1))

    assert_equals_the_definition(job, config, load_plain(source), load_plain(tmp_path / "other"))


@pytest.mark.sweep(ci="mixed")
@pytest.mark.parametrize(
    ("settings", "family", "has_adapter", "ranks", "overrides"),
    [
        pytest.param({}, "mistral", False, (1, 3), [SMALL], id="forward"),
        pytest.param({"beta": 1, "temperature": 2}, "gemma2", True, (3, 1), [], id="reverse"),
        pytest.param(
            {"beta": 0.3, "sft_weight": 0.5},
            "mistral",
            False,
            (3, 2),
            [SMALL, "fsdp_config.sharding_strategy=SHARD_GRAD_OP"],
            id="mixed",
        ),
        pytest.param({"teacher_quantization": "nf4"}, "mistral", True, (2, 1), ["fsdp_config.offload=cpu"], id="nf4"),
        pytest.param({}, "bloom", False, (2, 1), ["fused_loss=false"], id="padded"),
    ],
)
def test_distillation_equals_its_definition(settings, family, has_adapter, ranks, overrides, source, tmp_path):
    teacher = load_plain(name := save_another(tmp_path / "teacher", family, spare_rows=7))
    config = config_for(tmp_path, source, {"name": "distill", "teacher": name} | settings)
    job = over_a_resume(with_lora(config) if has_adapter else config, *overrides, ranks=ranks)

    for layer in teacher.base_model.modules() if "teacher_quantization" in settings else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = nf4_rounded(layer.weight.data)
    assert_equals_the_definition(job, config, load_plain(source), teacher)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "distill"])
def test_the_compiled_path_equals_the_definition(name, source, tmp_path):
    settings = {"teacher": save_another(tmp_path / "teacher", spare_rows=7), "beta": 0.3} if name == "distill" else {}
    config = config_for(tmp_path, source, {"name": name} | settings)
    job = train_until(None, config, "compile=true", SMALL, recipe=ProbedRecordingRecipe)

    assert job.fast_paths.compiled
    assert_equals_the_definition(job, config, load_plain(source), load_plain(settings["teacher"]) if settings else None)


@needs_current
@pytest.mark.sweep
def test_the_start_up_checks_reach_as_far_as_ktos_mismatched_rows(tmp_path):
    """Only a long prompt with another row's long answer gets the second rotary scale."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    tokenizer, source, reach = tiny_tokenizer(chat_template=CHATML), tmp_path / "model", 96
    sizes = {"vocab_size": len(tokenizer), "original_max_position_embeddings": reach}
    tiny_model("phi3", **sizes, rope_parameters=rope | {"original_max_position_embeddings": reach}).save_pretrained(
        source
    )
    tokenizer.save_pretrained(source)
    rows = labelled(7)
    rows[0]["response"] = rows[1]["prompt"] = "xyzq" * 10

    with pytest.raises(llmft.ConfigError, match="one example at a time"):
        train_until(None, config_for(tmp_path, source, {"name": "kto"}, rows, rows))
