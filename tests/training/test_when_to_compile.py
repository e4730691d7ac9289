"""Which runs `compile: auto` compiles, from the estimate for an H100."""

import dataclasses

import pytest
import torch
import transformers

from llmft import load_config
from llmft.config.units import GIB
from llmft.memory.forecast import expected_footprint
from llmft.sharding.plan import build_fsdp_plan
from llmft.training.when_to_compile import repays_compiling


@pytest.mark.parametrize(
    ("steps", "memory", "precision", "is_on_kernels", "compiles"),
    [
        (1000, 80, "auto", False, True),
        (10, 80, "auto", False, False),
        (10, 20, "auto", False, True),
        (1000, 80, "auto", True, False),
        (100_000, 80, "auto", True, True),
        (10, 20, "auto", True, False),
        (10, 80, "amp_fp8", True, True),
    ],
)
def test_a_run_compiles_if_it_is_long_or_memory_is_short(steps, memory, precision, is_on_kernels, compiles):
    """A billion parameters and 40,000 tokens: a step of about half a second."""
    data = {"dataset": {"path": "rows.jsonl"}}
    config = load_config(
        {"model": {"pretrained_model_name_or_path": "m"}, "train_loader": data, "save_folder": "r"},
        [f"precision={precision}"],
    )
    architecture = transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=14)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(architecture)
    plan = build_fsdp_plan(model, compute_dtype=torch.bfloat16)
    footprint = expected_footprint(config, model, plan, torch.device("cuda"), state_bytes=8, longest=2048)
    footprint = dataclasses.replace(footprint, is_on_kernels=is_on_kernels)

    assert repays_compiling(config, footprint, steps, share_tokens=40_000, limit=memory * GIB) == compiles
