"""TRL's `DPOTrainer`, `RewardTrainer` and `GKDTrainer`, tuned."""

import time
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
import pyarrow
import torch
import transformers
import trl
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from trl.experimental import gkd

from benchmarking.pairs.work import Pair, PairWork
from benchmarking.stopwatch import Stopwatch
from benchmarking.work import MAX_SEQ_LEN


def train(work: PairWork, folder: Path, stopwatch: Stopwatch, batch_size: int, precomputes: bool = False) -> float:
    """Returns the seconds of the reference's pass over the timed rows."""
    on_gpu, seconds = torch.cuda.is_available(), [0.0]
    transformers.AttentionInterface.register("unmasked", _unmasked_attention)

    class TimeSteps(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            stopwatch.step_ended(0)

    class DPOTrainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *unused: Any) -> Any:
            return dataset

        def _precompute_ref_logps(self, dataset: Any, name: str, size: int) -> Any:
            parts = []
            for rows in (range(work.rows_per_step), range(work.rows_per_step, len(dataset))):
                started, part = (
                    time.perf_counter(),
                    _dataset(dataset.select(rows).to_list(), f"{folder.name}{rows.stop}"),
                )
                parts.append(super()._precompute_ref_logps(part, name, size))
                seconds[0] = time.perf_counter() - started
            return _dataset(parts[0].to_list() + parts[1].to_list(), "whole")

    settings = {
        "output_dir": str(folder),
        "num_train_epochs": 1,
        "max_length": MAX_SEQ_LEN,
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": work.rows_per_step // batch_size,
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": False,
        "bf16": on_gpu,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    given = {"processing_class": work.tokenizer(), "callbacks": [TimeSteps()], "train_dataset": _grouped(work)}
    trainer: Any
    if work.objective == "dpo":
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", **work.model.lora) if work.model.trains_adapter else None
        reference = None if adapter or precomputes else _model(work.model).to(torch.bfloat16 if on_gpu else None)
        arguments = trl.DPOConfig(
            precompute_ref_log_probs=precomputes, precompute_ref_batch_size=2 * batch_size, **settings
        )
        # It would hash all weights, to name its cache.
        with mock.patch("trl.trainer.dpo_trainer.hash_module", return_value=""):
            trainer = DPOTrainer(_model(work.model), reference, arguments, peft_config=adapter, **given)
    elif work.objective == "reward":
        model = _model(work.model, transformers.AutoModelForSequenceClassification)
        trainer = trl.RewardTrainer(model, trl.RewardConfig(**settings), **given)
    else:
        arguments = gkd.GKDConfig(lmbda=0, beta=0, temperature=1, **settings)
        trainer = gkd.GKDTrainer(_model(work.model), _model(work.teacher), arguments, _padded, **given)
    trainer.train()
    return seconds[0]


def _model(shape: Any, auto_class: Any = transformers.AutoModelForCausalLM) -> Any:
    model = shape.model(auto_class, attn_implementation="unmasked")
    if torch.cuda.is_available():
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False, model=model)
    return model


def _unmasked_attention(module: Any, query: Any, key: Any, value: Any, mask: None, **arguments: Any) -> Any:
    """Flash attention, for a fair race where the flash-attn package is absent. No token sees the padding after it."""
    dtype = torch.bfloat16 if query.is_cuda else query.dtype
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = torch.nn.functional.scaled_dot_product_attention(
            query.to(dtype), key.to(dtype), value.to(dtype), is_causal=True, scale=arguments["scaling"], enable_gqa=True
        )
    return output.transpose(1, 2), None


def _grouped(work: PairWork) -> datasets.Dataset:
    """By length, as well as a sampler could. The longest come first, and so take all the memory that is needed."""

    def length(row: Pair) -> int:
        return len(row["prompt"]) + max(len(row["chosen"]), 0 if work.teacher else len(row["rejected"]))

    rows = work.rows()
    parts = rows[: work.rows_per_step], rows[work.rows_per_step :]
    rows = [row for part in parts for row in sorted(part, key=length, reverse=True)]
    if work.objective == "reward":
        rows = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    return _dataset([{f"{key}_ids": ids for key, ids in row.items()} for row in rows], "benchmark")


def _dataset(rows: list[Any], fingerprint: str) -> datasets.Dataset:
    return datasets.Dataset(pyarrow.Table.from_pylist(rows), fingerprint=fingerprint)


def _padded(rows: list[Pair]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(row["prompt_ids"] + row["chosen_ids"]) for row in rows], batch_first=True)
    labels = [torch.tensor([-100] * len(row["prompt_ids"]) + row["chosen_ids"]) for row in rows]
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": pad_sequence(labels, True, -100)}
