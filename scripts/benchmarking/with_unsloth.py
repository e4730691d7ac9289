"""Unsloth, from the model's files to an export in bf16."""

from pathlib import Path
from typing import Any

import unsloth

from benchmarking.stopwatch import Stopwatch
from benchmarking.timed_sft import even_steps, packed_steps, timed_trainer
from benchmarking.work import Rows, Work

_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
_OF_DELTA_LAYERS = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]


def whole_job(
    work: Work,
    rows: Rows,
    source: Path,
    folder: Path,
    stopwatch: Stopwatch,
    nf4: bool = False,
    recomputes: bool = False,
) -> None:
    """If it `recomputes`, it does so in as few blocks as it finds room for."""
    checkpointing: Any = recomputes and "unsloth"
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        str(source),
        max_seq_length=work.max_seq_len,
        load_in_4bit=nf4,
        load_in_16bit=work.trains_adapter and not nf4,
        full_finetuning=not work.trains_adapter,
        use_gradient_checkpointing=checkpointing,
    )
    if work.trains_adapter:
        all_linear = _PROJECTIONS + _OF_DELTA_LAYERS * ("linear_num_value_heads" in work.shape)
        model = unsloth.FastLanguageModel.get_peft_model(
            model,
            **work.lora | ({} if work.has_experts else {"target_modules": all_linear}),
            use_gradient_checkpointing=checkpointing,
            **({"checkpoint_skip_layers": "auto"} if recomputes else {}),
        )
    packs = work.shape["model_type"] != "gpt_oss"
    rows, settings = (rows, packed_steps(work, rows)) if packs else even_steps(work, rows)
    settings |= {"num_train_epochs": 1, "optim": "adamw_torch_fused", "gradient_checkpointing": recomputes}
    timed_trainer(work, rows, folder, stopwatch, settings, model=model, processing_class=tokenizer).train()
    if work.trains_adapter:
        model.save_pretrained_merged(str(folder / "hf"), tokenizer, save_method="merged_16bit")
    else:
        model.bfloat16().save_pretrained(folder / "hf")
