"""TRL's `SFTTrainer`, as it comes and tuned."""

import functools
import importlib
import math
from pathlib import Path
from typing import Any

import datasets
import peft
import pyarrow
import tokenizers
import torch
import transformers
import trl
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils import parametrize

from benchmarking.stopwatch import Stopwatch
from benchmarking.work import LEARNING_RATE, Work
from llmft.kernels.attention import Tiles, tiled_attention, tiles_of

_DEFAULT_MICROBATCH, _LARGEST_FLASH_HEAD = 8, 256


class _TimedTrainer(trl.SFTTrainer):
    """Counts real tokens in a tensor, so that timing adds no wait for the GPU."""

    tokens = 0

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self.tokens = sum((batch["input_ids"] != 0).sum() for batch in batches)
        return batches, items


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
    on_gpu = torch.cuda.is_available()
    if on_gpu and "linear_num_value_heads" in work.shape:
        # The same variants of flash-linear-attention's kernels, without minutes of tuning.
        importlib.import_module("llmft.kernels.delta_rule_fla")
    # Twice the rows: packed steps hold more of them, and the last must not run short.
    rows = work.rows(2 * steps)
    microbatch = min(_DEFAULT_MICROBATCH, work.examples_per_step)
    settings: dict[str, Any] = {
        "per_device_train_batch_size": microbatch,
        "gradient_accumulation_steps": work.examples_per_step // microbatch,
    }
    if tuned:
        tokens_per_step = sum(len(row["input_ids"]) for row in rows) / (2 * steps)
        settings = {
            "packing": True,
            "padding_free": True,
            "use_liger_kernel": on_gpu and _has_liger_kernels(work),
            "liger_kernel_config": None if liger_experts else {"swiglu": False},
            "gradient_checkpointing": recomputes,
            "per_device_train_batch_size": work.microbatch_tokens // work.max_seq_len,
            # Rounded up, in TRL's favour: it spreads the optimizer's time over more tokens.
            "gradient_accumulation_steps": math.ceil(tokens_per_step / work.microbatch_tokens),
        }
    if not packs:
        settings |= {"packing": False, "padding_free": False, "train_sampling_strategy": "group_by_length"}
        settings["gradient_accumulation_steps"] = -(-work.examples_per_step // settings["per_device_train_batch_size"])

    class TimeSteps(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            stopwatch.step_ended(trainer.tokens)

    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}))
    model = work.model(attn_implementation=_fastest_attention(work, tuned and packs))
    if tuned and not work.trains_adapter:
        _multiply_experts_in_bf16(model)
    trainer = _TimedTrainer(
        model=model,
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=vocabulary, pad_token="<pad>", eos_token="</s>"
        ),
        # Without a fingerprint, datasets pickles the table to make one, which fails on some pyarrow releases.
        train_dataset=datasets.Dataset(pyarrow.Table.from_pylist(rows), fingerprint="benchmark"),
        callbacks=[TimeSteps()],
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **work.lora) if work.trains_adapter else None,
        args=trl.SFTConfig(
            output_dir=str(folder),
            max_steps=steps,
            max_length=work.max_seq_len,
            learning_rate=LEARNING_RATE,
            bf16=on_gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        ),
    )
    trainer.train()
