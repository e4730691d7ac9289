"""Which runs `compile: auto` compiles, from the estimate for an H100."""

import pytest
import torch
import transformers

from llmft import load_config
from llmft.config.units import GIB
from llmft.memory import advice
from llmft.memory.forecast import expected_footprint
from llmft.sharding.plan import build_fsdp_plan
from llmft.training.when_to_compile import repays_compiling


@pytest.mark.parametrize(
    ("device", "steps", "memory", "precision", "compiles"),
    [
        ("cuda", 1000, 80, "auto", True),
        ("cuda", 10, 80, "auto", False),
        ("cuda", 10, 20, "auto", True),
        ("cuda", 10, 80, "amp_fp8", True),
        ("cpu", 1000, 80, "auto", False),
    ],
)
def test_a_run_compiles_if_it_is_long_or_memory_is_short(device, steps, memory, precision, compiles, monkeypatch):
    """A billion parameters and 40,000 tokens: a step of about half a second."""
    monkeypatch.setattr(advice, "tensor_limit", lambda device: memory * GIB)
    data = {"dataset": {"path": "rows.jsonl"}}
    config = load_config(
        {"model": {"pretrained_model_name_or_path": "m"}, "train_loader": data, "save_folder": "r"},
        [f"precision={precision}"],
    )
    architecture = transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=14)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(architecture)
    plan = build_fsdp_plan(model, compute_dtype=torch.bfloat16)
    footprint = expected_footprint(config, model, plan, torch.device(device), state_bytes=8, longest=2048)

    assert repays_compiling(config, footprint, steps, share_tokens=40_000) == compiles
