"""Which runs `compile: auto` compiles, from the estimate for an H100."""

import dataclasses

import peft
import pytest
import torch
import transformers

from llmft import load_config
from llmft.config.units import GIB
from llmft.memory.forecast import expected_footprint
from llmft.sharding.plan import build_fsdp_plan
from llmft.training.when_to_compile import repays_compiling


def _compiles(steps, memory, precision="auto", is_on_kernels=True, adapted=None, share_tokens=40_000, width=2048):
    """By default a billion parameters and 40,000 tokens: a step of about half a second."""
    data = {"dataset": {"path": "rows.jsonl"}}
    model = {"pretrained_model_name_or_path": "m", "peft_config": adapted and {"peft_type": "LORA"}}
    config = load_config({"model": model, "train_loader": data, "save_folder": "r"}, [f"precision={precision}"])
    architecture = transformers.LlamaConfig(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=14)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(architecture)
        if adapted:
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=adapted), model.bfloat16())
    plan = build_fsdp_plan(model, compute_dtype=torch.bfloat16)
    footprint = expected_footprint(config, model, plan, torch.device("cuda"), state_bytes=8, longest=2048)
    footprint = dataclasses.replace(footprint, is_on_kernels=is_on_kernels)
    return repays_compiling(config, footprint, steps, share_tokens, limit=memory * GIB)


@pytest.mark.parametrize(
    ("steps", "memory", "is_on_kernels", "compiles"),
    [
        (1000, 80, False, True),
        (10, 80, False, False),
        (10, 20, False, True),
        (100_000, 80, True, False),
        (10, 20, True, False),
        (100_000, 24, True, True),
    ],
)
def test_a_run_compiles_if_that_gains_more_time_than_it_takes(steps, memory, is_on_kernels, compiles):
    assert _compiles(steps, memory, is_on_kernels=is_on_kernels) == compiles


@pytest.mark.parametrize(("steps", "compiles"), [(10, False), (100_000, True)])
def test_a_run_whose_gpu_waits_for_the_host_compiles_only_if_it_is_long(steps, compiles):
    assert _compiles(steps, 80, share_tokens=2048, width=64) == compiles


@pytest.mark.parametrize("obstacle", [{"adapted": None}, {"adapted": ["q_proj", "v_proj"]}, {"is_on_kernels": False}])
def test_fp8_is_compiled_unless_every_layer_has_a_fused_adapter(obstacle):
    settings = {"steps": 10, "memory": 80, "precision": "amp_fp8", "adapted": "all-linear"}

    assert not _compiles(**settings)
    assert _compiles(**settings | obstacle)
