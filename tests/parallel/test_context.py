"""Ranks that share each sequence train as one rank does."""

import functools

import composer
import pytest
import torch
import transformers

import llmft
from llmft.kernels.delta_rule import plain_delta_rule
from llmft.model.checks import choose
from llmft.model.forward import recurrent_kernels
from llmft.runtime import ConfigError
from tests.memory.test_recovery import PLACES, KeepsItsBudget
from tests.model.lora.test_lora import with_lora
from tests.objectives.test_equalities import SMALL, assert_equals_the_definition, config_for, save_another
from tests.support import faults
from tests.support.jobs import (
    BATCH_SIZE,
    RecordingRecipe,
    assert_equals_plain_loop,
    job_config,
    token_rows,
    train,
    write_rows,
)
from tests.support.models import CHATML, VOCAB_SIZE, needs_current, save_with_tokenizer, tiny_model, tiny_tokenizer
from tests.support.reference import load_plain, plain_loss, relative_distance
from tests.support.resuming import ProbedRecordingRecipe, train_until
from tests.support.saving import peak_bytes, saving

pytestmark = needs_current
FAMILIES = ["llama", "mistral", "gpt_oss", "qwen3_5_text"]
LAYOUTS = pytest.mark.parametrize(
    ("context", "ranks"), [(2, 2), (4, 4), (2, 4), pytest.param(4, 8, marks=pytest.mark.slow)]
)


def shared_by(count):
    return f"parallelism.context={count}"


@pytest.mark.sweep(quick="llama-4-4", ci="gpt_oss-2-4")
@LAYOUTS
@pytest.mark.parametrize("family", FAMILIES)
def test_supervised_training_and_its_evaluation_equal_the_plain_loop(family, context, ranks, saved_model, tmp_path):
    rows = token_rows(9, seed=1)
    config = job_config(tmp_path, saved_model(family))
    config["eval_loader"] = {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", rows)}}
    job = train(config, shared_by(context), "device_train_microbatch_tokens=24", ranks=ranks)

    assert_equals_plain_loop(job, saved_model(family))
    assert [step["examples"] for step in job.steps] == [7, 7, 1]
    assert sum(step["tokens"] for step in job.steps) == sum(len(row["labels"]) for row in token_rows())
    loss, targets = plain_loss(load_plain(job.folder / "hf"), rows)
    assert job.evaluations[-1]["eval_target_tokens"] == targets
    assert job.evaluations[-1]["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.sweep(ci="mistral-2-2")
@LAYOUTS
@pytest.mark.parametrize("family", FAMILIES)
def test_dpo_equals_its_definition(family, context, ranks, tmp_path):
    source = save_with_tokenizer(family, tmp_path / "model", CHATML)
    config = config_for(tmp_path, source, {"name": "dpo", "sft_weight": 0.3})
    job = train_until(None, config, shared_by(context), SMALL, ranks=ranks, recipe=ProbedRecordingRecipe)

    assert ("; shared prefixes" in job.fast_paths.description) == (family != "qwen3_5_text")
    assert_equals_the_definition(job, config, load_plain(source))


@pytest.mark.sweep(ci="dpo")
@pytest.mark.parametrize("name", ["dpo", "kto", "reward", "distill"])
def test_an_adapter_resumes_on_three_ranks_that_share_nothing(name, tmp_path):
    source = save_with_tokenizer("llama", tmp_path / "model", CHATML)
    settings = {"teacher": save_another(tmp_path / "teacher")} if name == "distill" else {}
    config = with_lora(config_for(tmp_path, source, {"name": name} | settings))
    first = train_until(2, config, shared_by(2), ranks=2, recipe=ProbedRecordingRecipe)
    job = train_until(None, config, ranks=3, recipe=ProbedRecordingRecipe)
    job.gradients, job.probe.first = first.gradients + job.gradients, first.probe.first

    model = load_plain(source)
    if name == "reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
    assert_equals_the_definition(job, config, model, load_plain(settings["teacher"]) if settings else None)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "context", "ranks", "overrides"),
    [
        ("llama", 2, 4, ["fsdp_config.sharding_strategy=HYBRID_SHARD"]),
        ("llama", 2, 2, ["fsdp_config.sharding_strategy=NO_SHARD", "fused_loss=false"]),
        ("gpt_oss", 3, 3, ["fsdp_config.sharding_strategy=SHARD_GRAD_OP"]),
        ("opt", 3, 3, ["fsdp_config.offload=cpu"]),
        *((family, 2, 2, []) for family in ("gemma2", "gemma4_text", "llama4_text", "nemotron_h")),
        pytest.param(
            "llama", 2, 2, ["compile=true", "fsdp_config.activation_checkpointing=true"], marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_it_composes(family, context, ranks, overrides, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model(family))
    job = train(config, shared_by(context), *overrides, ranks=ranks, ranks_per_node=2 if ranks == 4 else None)

    assert job.fast_paths.compiled == ("compile=true" in overrides)
    assert_equals_plain_loop(job, saved_model(family))


@pytest.mark.sweep
def test_it_composes_with_all_savings(saved_model, tmp_path):
    recipe = saving(recomputed=2, offloaded=2, is_tiled=True, keeping_attention=1)
    job = train(job_config(tmp_path, saved_model("llama")), shared_by(2), ranks=2, recipe=recipe)

    assert_equals_plain_loop(job, saved_model("llama"))


def exact_delta_rule(*arguments):
    """The formula adds up a whole row's decays, for which fp32 is too coarse."""
    return plain_delta_rule(*(each.double() for each in arguments[:5]), *arguments[5:]).float()


class AsOnAGpu(RecordingRecipe):
    def run(self):
        recurrent_kernels.delta_rule, choose.suits_recurrent_kernels = exact_delta_rule, lambda probe: True
        super().run()
        self.probe = self.fast_paths.recurrent_kernels


@pytest.mark.sweep(ci="qwen3_5_text-4")
@pytest.mark.parametrize("context", [3, 4])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_recurrent_kernels_take_some_heads_of_the_whole_row(family, context, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model(family)), shared_by(context), ranks=context, recipe=AsOnAGpu)

    assert job.probe
    assert_equals_plain_loop(job, saved_model(family))


@pytest.mark.sweep(ci="2-True")
@pytest.mark.parametrize(("ranks", "recomputes"), [(2, False), (2, True), (4, False)])
def test_a_rank_that_runs_out_at_any_depth_takes_its_context_back_to_the_steps_start(
    ranks, recomputes, saved_model, tmp_path
):
    rows = token_rows(BATCH_SIZE * len(PLACES), longest=12)
    job = train(
        job_config(tmp_path, saved_model("llama"), rows),
        shared_by(2),
        "device_train_microbatch_size=2",
        "save_interval=never",
        f"fsdp_config.activation_checkpointing={recomputes}",
        ranks=ranks,
        recipe=functools.partial(KeepsItsBudget, places=PLACES, fails=faults.once_a_step),
    )

    assert job.probe["failures"] == PLACES
    assert_equals_plain_loop(job, saved_model("llama"), rows)


class CountsBytes(llmft.Recipe):
    def build_callbacks(self):
        recipe = self

        class Count(composer.Callback):
            def batch_end(self, state, logger):
                batch = state.model.collate(state.batch)
                recipe.probe = peak_bytes(lambda: state.model(batch)["loss"].backward())

        return [Count()]


@pytest.mark.ci
def test_a_ranks_activations_fall_in_proportion(tmp_path):
    # Long enough for a quarter of it to dwarf what does not grow with the length.
    ids = torch.randint(3, VOCAB_SIZE, (8192,), generator=torch.Generator().manual_seed(0)).tolist()
    sizes = {"max_position_embeddings": 8192, "num_key_value_heads": 4, "intermediate_size": 128}
    tiny_model("llama", **sizes).save_pretrained(tmp_path / "model")
    config = job_config(tmp_path, tmp_path / "model", [{"input_ids": ids, "labels": ids}]) | {"max_seq_len": 8192}
    one, two, four = (
        train(config, shared_by(count), f"save_folder={tmp_path / str(count)}", ranks=count, recipe=CountsBytes).probe
        for count in (1, 2, 4)
    )

    assert [2 * two, 4 * four] == pytest.approx([one, one], rel=0.1)


class WithAShiftedMlp(RecordingRecipe):
    """It mixes neighbours within each example, so packing is right."""

    def build_model(self):
        model, latest = super().build_model(), {}
        block = model.model.model.layers[1]
        block.register_forward_pre_hook(lambda _, args, given: latest.update(given), with_kwargs=True)

        def shift(mlp, inputs, output):
            return output + output.roll(1, 1) * (latest["position_ids"] > 0)[..., None]

        block.mlp.register_forward_hook(shift, prepend=True)
        return model


class WithItsOwnLoss(RecordingRecipe):
    def build_model(self):
        class Doubled(llmft.CausalLM):
            def loss(self, outputs, batch):
                return 2 * outputs["loss"]

        return Doubled(super().build_model().model)


@pytest.mark.sweep(quick="3 does")
@pytest.mark.parametrize(
    ("family", "context", "recipe", "message"),
    [
        ("llama", 3, RecordingRecipe, "3 does not divide the job's 2 rank.*set it to 1 or 2"),
        ("bloom", 2, RecordingRecipe, "BloomForCausalLM, since it runs padded .*attention interface"),
        ("llama", 2, WithAShiftedMlp, "its LlamaMLP needs a whole example on one rank"),
        ("llama", 2, WithItsOwnLoss, "a forward or a loss of its own"),
    ],
)
def test_what_cannot_be_shared_is_refused_at_the_start(family, context, recipe, message, saved_model, tmp_path):
    with pytest.raises(ConfigError, match=f"parallelism.context: .*{message}"):
        train(job_config(tmp_path, saved_model(family)), shared_by(context), ranks=2, recipe=recipe)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "sizes", "name"),
    [
        ("llama", {"head_dim": 64}, "sft"),
        ("mistral", {"head_dim": 64}, "dpo"),
        ("gpt_oss", {"head_dim": 64, "num_experts_per_tok": 4}, "sft"),
        ("qwen3_5_text", {"linear_key_head_dim": 64, "linear_value_head_dim": 64}, "sft"),
    ],
)
def test_two_nccl_ranks_track_a_cpus_run(family, sizes, name, tmp_path):
    tokenizer, source = tiny_tokenizer(chat_template=CHATML), tmp_path / "model"
    tiny_model(family, vocab_size=len(tokenizer), **sizes).save_pretrained(source)
    tokenizer.save_pretrained(source)
    config = job_config(tmp_path, source) if name == "sft" else config_for(tmp_path, source, {"name": name})
    settings = shared_by(2), "compile=true", f"fsdp_config.activation_checkpointing={family == 'llama'}"
    job = train(config, *settings, ranks=2, gpu=True)
    exact = train(config, "precision=fp32", f"save_folder={tmp_path / 'exact'}")

    assert (
        job.fast_paths.description.replace("; shared prefixes", "")
        == "packed, with flash attention; fused loss; layer kernels; compiled"
    )
    assert job.steps[0]["loss"] == pytest.approx(exact.steps[0]["loss"], rel=5e-3)
    assert relative_distance(job.gradients[0], exact.gradients[0]) < 5e-2
