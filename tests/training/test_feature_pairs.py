"""Every pair of features meets in some job, which is stopped and resumed, and must still give the reference result."""

import functools

import pyarrow
import pyarrow.parquet
import pytest
import torch

from llmft import ConfigError
from llmft.optim.adamw_8bit import AdamW8bit
from tests.model.lora.test_lora import with_lora
from tests.support.census import rows_for
from tests.support.jobs import batches_of, job_config, train
from tests.support.models import auto_class
from tests.support.pairwise import pairwise_cases
from tests.support.reference import load_plain, nf4_rounded, plain_loss, plain_steps, relative_distance, unshifted_loss
from tests.support.resuming import ProbedRecordingRecipe, assert_bit_equal, assert_same_records, train_until
from tests.support.shards import write_mds

pytestmark = pytest.mark.sweep

KINDS = {"llama": "hf_causal_lm", "t5": "hf_seq2seq_lm", "roberta": "hf_masked_lm"}
FEATURES = {
    "family": list(KINDS),
    "weights": ["all", "lora", "qlora"],
    "optimizer": ["adamw", "adamw_8bit"],
    "offload": ["none", "cpu", "nvme"],
    "strategy": ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"],
    "source": ["jsonl", "parquet", "mds"],
    "ranks": ["1to2", "2to1", "3to2", "2to4"],
}
# With so large an epsilon, Adam does not blow rounding up, and does show a gradient of the wrong scale.
ADAM = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1}


def config_of(folder, model_folder, family, weights, optimizer):
    config = job_config(folder, model_folder, rows_for(KINDS[family])) | {"optimizer": {"name": optimizer, **ADAM}}
    return config if weights == "all" else with_lora(config, "nf4" if weights == "qlora" else None)


def data_in(source, folder, rows):
    if source == "mds":
        return {"local": write_mds(folder / "shards", rows)}
    if source == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    return {"path": str(folder / f"train.{source}")}


@pytest.fixture(scope="module")
def reference(tmp_path_factory, saved_model):
    """The simplest job of what decides the result. It is held to plain transformers, as far as that can follow."""

    @functools.cache
    def run(family, weights, optimizer):
        job = train(config_of(tmp_path_factory.mktemp("reference"), saved_model(family), family, weights, optimizer))
        model = load_plain(saved_model(family), auto_class(family)).train()
        for layer in model.modules() if weights == "qlora" else ():
            if isinstance(layer, torch.nn.Linear) and is_in_a_block(model, layer):
                layer.weight.data = nf4_rounded(layer.weight.data)
        loss_of = plain_loss if family == "llama" else unshifted_loss
        batches = batches_of(rows_for(KINDS[family]))
        plain = plain_steps(model, batches, torch.optim.AdamW(model.parameters(), **ADAM), loss_of=loss_of)
        # An adapter starts at zero, and 8-bit state is rounded only after the first update.
        followed = 1 if weights != "all" else 2 if optimizer == "adamw_8bit" else len(plain)
        for record, step in zip(job.steps[:followed], plain, strict=False):
            assert record["loss"] == pytest.approx(step["loss"], rel=0, abs=1e-5)
        return job

    return run


def is_in_a_block(model, layer):
    return any(layer in blocks.modules() for blocks in model.modules() if isinstance(blocks, torch.nn.ModuleList))


@pytest.mark.parametrize("case", list(pairwise_cases(FEATURES)))
def test_the_features_together_give_the_reference_result(case, reference, saved_model, tmp_path):
    family, result = case["family"], (case["family"], case["weights"], case["optimizer"])
    config = config_of(tmp_path, saved_model(family), *result) | {"device_train_microbatch_tokens": 64}
    config["train_loader"]["dataset"] = data_in(case["source"], tmp_path, rows_for(KINDS[family])) | {"shuffle": False}
    config["fsdp_config"] = {"sharding_strategy": case["strategy"], "offload": case["offload"]}
    config["fsdp_config"] |= {"offload_path": str(tmp_path)} if case["offload"] == "nvme" else {}
    before, after = ({"ranks": int(count)} for count in case["ranks"].split("to"))
    after |= {"ranks_per_node": 2} if after["ranks"] == 4 else {}

    try:
        first = train_until(1, config, recipe=ProbedRecordingRecipe, **before)
        second = train_until(None, config, recipe=ProbedRecordingRecipe, **after)
    except ConfigError as refusal:
        assert case["strategy"] == "HYBRID_SHARD" and torch.__version__ < "2.8", refusal  # noqa: PT017, PT018
        return

    expected = reference(*result)
    # A gradient's last bit can flip an 8-bit code. A few flips must do far less than the rounding of all values.
    flips = distance_of_exports(reference(family, case["weights"], "adamw"), expected, family) / 4
    assert_bit_equal(second.probe.first, first.probe.last)
    assert_same_records(second.records, expected.records, 1e-5 + flips)
    assert distance_of_exports(second, expected, family) < 1e-5 + flips
    if case["optimizer"] == "adamw_8bit":
        assert_one_process_takes_the_same_steps(
            first.probe.first, first.gradients + second.gradients, second.probe.last
        )


def assert_one_process_takes_the_same_steps(start, steps, end):
    """Given the job's own gradients, not one code may flip."""
    weights = {f"model.{name}": start[f"model.{name}"].clone() for name in steps[0]}
    optimizer = AdamW8bit(weights.values(), **ADAM)
    for gradients in steps:
        for weight, gradient in zip(weights.values(), gradients.values(), strict=True):
            weight.grad = gradient
        optimizer.step()
    state = {f"{name}:{key}": value for name in weights for key, value in optimizer.state[weights[name]].items()}
    codes = [name for name in state if name.endswith("_codes")]

    assert codes
    assert_bit_equal({name: end[name] for name in codes}, {name: state[name] for name in codes})
    assert relative_distance({name: end[name] for name in weights}, weights) < 1e-6


def distance_of_exports(job, other, family):
    return relative_distance(
        *(load_plain(each.folder / "hf", auto_class(family)).state_dict() for each in (job, other))
    )
