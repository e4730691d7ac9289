"""The models and settings of the memory benchmark."""

import dataclasses
import json
from dataclasses import dataclass

import transformers

from benchmarking.work import MAX_SEQ_LEN, WORKS
from llmft.memory.budget import Budget

ARCHITECTURES = {
    "1b": WORKS["1b-full"].architecture(),
    "8b": WORKS["8b-lora"].architecture(),
    "gpt-oss-20b": WORKS["gpt-oss-20b-lora"].architecture(),
    "qwen3-30b-a3b": WORKS["qwen3-30b-a3b-lora"].architecture(),
    "opt-6.7b": transformers.OPTConfig.from_dict(
        {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "ffn_dim": 16384}
    ),
    "bloom-3b": transformers.BloomConfig.from_dict({"hidden_size": 2560, "n_layer": 30, "n_head": 32}),
    "tiny": WORKS["tiny"].architecture(),
}
_LORA = "model.peft_config={peft_type: LORA, r: 16, lora_alpha: 32, target_modules: all-linear}"
_8BIT = "optimizer.name=adamw_8bit"
_EXPERT_LORA = json.dumps({"peft_type": "LORA", **WORKS["gpt-oss-20b-lora"].lora})
_EXPERT_QLORA = f"model.peft_config={_EXPERT_LORA}", "model.quantization=nf4", _8BIT


@dataclass(frozen=True)
class Case:
    architecture: str
    examples_per_step: int
    overrides: tuple[str, ...] = ()
    length: int | None = MAX_SEQ_LEN
    """Of every example, or None for the lengths of `1b-full`."""
    fixed_budgets: tuple[Budget, ...] = ()
    """To race against the one that `auto` picks."""


def _tokens(count: int) -> str:
    return f"device_train_microbatch_tokens={count}"


_MIXED_1B = Case("1b", 64, length=None)
CASES = {
    "1b-auto": dataclasses.replace(_MIXED_1B, fixed_budgets=tuple(map(Budget, (8192, 16384, 32768, 49152)))),
    "1b-auto-24": dataclasses.replace(
        _MIXED_1B,
        overrides=("max_device_memory=24GiB",),
        fixed_budgets=(Budget(3072, 1), Budget(4096, 8), Budget(8192, 13), Budget(10240, 16), Budget(12288, 16)),
    ),
    "1b-16k": Case("1b", 16, (_tokens(16384),)),
    "1b-sharded": Case("1b", 16, (_tokens(16384), "fsdp_config.sharding_strategy=FULL_SHARD")),
    "1b-recomputed": Case("1b", 16, (_tokens(16384), "fsdp_config.activation_checkpointing=true")),
    "1b-128k": Case("1b", 210, length=None),
    "1b-128k-cpu": Case("1b", 210, ("fsdp_config.offload=cpu",), length=None),
    "1b-128k-nvme": Case("1b", 210, ("fsdp_config.offload=nvme",), length=None),
    "opt-6.7b": Case("opt-6.7b", 64, ("max_device_memory=24GiB", "fsdp_config.offload=cpu", _8BIT)),
    "bloom-3b": Case("bloom-3b", 8, ("max_device_memory=40GiB", _8BIT)),
    "8b-qlora": Case("8b", 8, ("max_device_memory=8GiB", _LORA, "model.quantization=nf4", _8BIT)),
    "8b-qlora-16": Case(
        "8b",
        32,
        ("max_device_memory=16GiB", _LORA, "model.quantization=nf4"),
        length=None,
        fixed_budgets=(Budget(2816), Budget(4096, 11), Budget(8192, 24)),
    ),
    "gpt-oss-20b-qlora": Case("gpt-oss-20b", 2, ("max_device_memory=16GiB", *_EXPERT_QLORA)),
    "qwen3-30b-a3b-qlora": Case("qwen3-30b-a3b", 2, ("max_device_memory=24GiB", *_EXPERT_QLORA)),
    "8b-lora": Case("8b", 8, (_LORA, _tokens(4096))),
    "8b-lora-256k": Case("8b", 1, (_LORA,), 2**18),
    "1b-512k": Case("1b", 1, (), 2**19),
    "8b-qlora-64k": Case("8b", 1, ("max_device_memory=24GiB", _LORA, "model.quantization=nf4"), 2**16),
    # To try the script on a CPU.
    "tiny": Case("tiny", 4, (_LORA, "model.quantization=nf4"), length=64, fixed_budgets=(Budget(64, 1),)),
}
