"""The FSDP config builder and its three outcomes."""

import warnings

import pytest
import torch
import transformers
from torch import nn

from llmft import ConfigError, build_fsdp_plan
from llmft.config.schema import FSDPConfig
from llmft.sharding.plan import UntestedModelWarning
from tests.support.models import CORE_FAMILIES, MASKED_FAMILIES, OTHER_FAMILIES, SEQ2SEQ_FAMILIES, tiny_model


class HomeMadeConfig(transformers.PretrainedConfig):
    model_type = "home_made"


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)


class HomeMade(transformers.PreTrainedModel):
    config_class = HomeMadeConfig

    def __init__(self, layers):
        super().__init__(HomeMadeConfig())
        self.embed = nn.Embedding(10, 8)
        self.layers = layers
        self.head = nn.Linear(8, 10)


@pytest.mark.parametrize("family", [*CORE_FAMILIES, *OTHER_FAMILIES, *SEQ2SEQ_FAMILIES, *MASKED_FAMILIES])
def test_a_covered_family_is_wrapped_silently(family):
    model = tiny_model(family)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plan = build_fsdp_plan(model, world_size=2)

    assert [name.rpartition(".")[2] for name in plan.blocks] == ["0", "1"] * (1 + model.config.is_encoder_decoder)


def test_an_unknown_model_that_has_the_parts_is_wrapped_with_a_warning_that_lists_them():
    with pytest.warns(UntestedModelWarning, match="HomeMade.* 3 x Mixer; embed and head stay together"):
        plan = build_fsdp_plan(HomeMade(nn.ModuleList(Mixer() for _ in range(3))))

    assert plan.blocks == ("layers.0", "layers.1", "layers.2")


def test_a_model_without_blocks_is_refused_until_wrap_names_them():
    model = HomeMade(nn.Sequential(Mixer(), Mixer()))

    with pytest.raises(ValueError, match=r"blocks are missing.*fsdp_config\.wrap"):
        build_fsdp_plan(model)
    assert build_fsdp_plan(model, FSDPConfig(wrap=["Mixer"])).blocks == ("layers.0", "layers.1")


@pytest.mark.filterwarnings("ignore::llmft.sharding.plan.UntestedModelWarning")
def test_blocks_that_share_weights_are_left_to_the_root():
    layers = nn.ModuleList(Mixer() for _ in range(3))
    layers[2].mix.weight = layers[0].mix.weight

    assert build_fsdp_plan(HomeMade(layers)).blocks == ("layers.1",)


@pytest.mark.parametrize(
    ("wrap", "message"), [("LlamaDecoder", "did you mean LlamaDecoderLayer"), ("Embedding", "would come untied")]
)
def test_a_wrong_wrap_is_refused(wrap, message):
    with pytest.raises(ConfigError, match=f"fsdp_config.wrap: .*{message}"):
        build_fsdp_plan(tiny_model("llama"), FSDPConfig(wrap=[wrap]))


@pytest.mark.parametrize(
    ("strategy", "world_size", "expected"),
    [
        ("auto", 1, (None, 1, 1)),
        ("auto", 8, ("FULL_SHARD", 1, 8)),
        ("FULL_SHARD", 1, ("FULL_SHARD", 1, 1)),
        ("HYBRID_SHARD", 8, ("HYBRID_SHARD", 2, 4)),
        ("NO_SHARD", 8, ("NO_SHARD", 8, 1)),
    ],
)
def test_a_strategy_is_a_number_of_replicas_and_shards(strategy, world_size, expected):
    plan = build_fsdp_plan(
        tiny_model("opt"), FSDPConfig(sharding_strategy=strategy), world_size=world_size, ranks_per_node=4
    )

    assert (plan.strategy, plan.dims.replicas, plan.dims.shards) == expected


def test_a_lone_rank_keeps_fsdp_where_autocast_would_leave_experts_in_fp32():
    model = tiny_model("llama")
    model.model.layers[0].mlp.experts = nn.Parameter(torch.zeros(2, 4, 4))

    assert build_fsdp_plan(model, compute_dtype=torch.bfloat16).strategy == "FULL_SHARD"


def test_layers_that_ranks_would_skip_at_random_are_refused():
    with pytest.raises(ConfigError, match=r"model.config_overrides.layerdrop=0"):
        build_fsdp_plan(tiny_model("opt", layerdrop=0.1), world_size=2)
