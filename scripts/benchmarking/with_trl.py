"""TRL's `SFTTrainer`, as it comes and tuned."""

import functools
import importlib
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils import parametrize

from benchmarking.stopwatch import Stopwatch
from benchmarking.timed_sft import packed_steps, timed_trainer
from benchmarking.work import Rows, Work, numbered_tokenizer
from llmft.kernels.attention import Tiles, tiled_attention, tiles_of

_DEFAULT_MICROBATCH, _LARGEST_FLASH_HEAD = 8, 256


def _varlen_attention(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, **arguments: Any
) -> tuple[torch.Tensor, None]:
    """The flash kernel that llmft uses, for a fair race where the flash-attn package is absent."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (states[0].transpose(0, 1).to(torch.bfloat16) for states in (query, key, value))
    edges, longest, scale = arguments["cu_seq_lens_q"], arguments["max_length_q"], arguments["scaling"]
    if (sinks := arguments.get("s_aux")) is not None:
        # In place of flash-attn 3. Compiling FlexAttention's mask for a packed row takes many minutes.
        return tiled_attention(
            query, key, value, _tiles(edges), scale, arguments.get("sliding_window"), None, sinks
        ).unsqueeze(0), None
    if query.shape[-1] > _LARGEST_FLASH_HEAD:
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        parts = (states.transpose(0, 1)[None].split(edges.diff().tolist(), 2) for states in (query, key, value))
        attend = functools.partial(scaled_dot_product_attention, is_causal=True, scale=scale)
        return torch.cat(list(map(attend, *parts)), 2).transpose(1, 2), None
    window = (arguments.get("sliding_window") or 0) - 1, 0
    output: Any = varlen_attn(query, key, value, edges, edges, longest, longest, scale=scale, window_size=window)
    return output.unsqueeze(0), None


@functools.lru_cache(1)
def _tiles(edges: torch.Tensor) -> Tiles:
    return tiles_of(edges.diff().tolist(), edges.device)


def _fastest_attention(work: Work, packs: bool) -> str | None:
    if not torch.cuda.is_available() or not packs:
        return None
    if transformers.utils.is_flash_attn_2_available() and work.packs_anywhere:
        return "flash_attention_2"
    transformers.AttentionInterface.register("varlen", _varlen_attention)
    return "varlen"


def _has_liger_kernels(work: Work) -> bool:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    return work.shape["model_type"] in MODEL_TYPE_TO_APPLY_LIGER_FN


class _InBF16(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.bfloat16()


def _multiply_experts_in_bf16(model: torch.nn.Module) -> None:
    """Autocast does not reach stacked experts, and against fp32 products the race would not be fair."""
    for experts in [module for name, module in model.named_modules() if name.endswith("experts")]:
        for name in [name for name, _ in experts.named_parameters()]:
            parametrize.register_parametrization(experts, name, _InBF16(), unsafe=True)
        experts.register_forward_pre_hook(lambda _, inputs: (inputs[0].bfloat16(), *inputs[1:]))


def train(
    work: Work,
    steps: int,
    folder: Path,
    stopwatch: Stopwatch,
    tuned: bool = False,
    liger_experts: bool = True,
    packs: bool = True,
    recomputes: bool = False,
) -> None:
    # Twice the rows: packed steps hold more of them, and the last must not run short.
    rows = work.rows(2 * steps)
    microbatch = min(_DEFAULT_MICROBATCH, work.examples_per_step)
    settings: dict[str, Any] = {
        "per_device_train_batch_size": microbatch,
        "gradient_accumulation_steps": work.examples_per_step // microbatch,
    }
    if tuned:
        settings = _tuned(work, rows, recomputes) | {
            "liger_kernel_config": None if liger_experts else {"swiglu": False}
        }
    if not packs:
        settings |= {"packing": False, "padding_free": False, "train_sampling_strategy": "group_by_length"}
        settings["gradient_accumulation_steps"] = -(-work.examples_per_step // settings["per_device_train_batch_size"])
    model = work.model(attn_implementation=_fastest_attention(work, tuned and packs))
    if tuned and not work.trains_adapter:
        _multiply_experts_in_bf16(model)
    _trainer(work, model, rows, folder, stopwatch, settings | {"max_steps": steps}).train()


def whole_job(work: Work, rows: Rows, source: Path, folder: Path, stopwatch: Stopwatch) -> None:
    """Tuned, from the model's files to an export in bf16."""
    device, dtype = work.placement()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, device_map=device, attn_implementation=_fastest_attention(work, packs=True)
    )
    trainer = _trainer(work, model, rows, folder, stopwatch, _tuned(work, rows, False) | {"num_train_epochs": 1})
    trainer.train()
    model = trainer.model.merge_and_unload() if work.trains_adapter else trainer.model
    model.bfloat16().save_pretrained(folder / "hf")


def _tuned(work: Work, rows: Rows, recomputes: bool) -> dict[str, Any]:
    has_liger = torch.cuda.is_available() and _has_liger_kernels(work)
    return packed_steps(work, rows) | {"use_liger_kernel": has_liger, "gradient_checkpointing": recomputes}


def _trainer(work: Work, model: Any, rows: Rows, folder: Path, stopwatch: Stopwatch, settings: dict[str, Any]) -> Any:
    if torch.cuda.is_available() and "linear_num_value_heads" in work.shape:
        # The same variants of flash-linear-attention's kernels, without minutes of tuning.
        importlib.import_module("llmft.kernels.delta_rule_fla")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", **work.lora) if work.trains_adapter else None
    parts = {"model": model, "processing_class": numbered_tokenizer(3), "peft_config": adapter}
    return timed_trainer(work, rows, folder, stopwatch, settings, **parts)
