"""TRL's `SFTTrainer` on a work's rows, with a stopwatch. It imports nothing of llmft, so any environment can run it."""

import math
import statistics
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import torch
import transformers
import trl

from benchmarking.stopwatch import Stopwatch
from benchmarking.work import LEARNING_RATE, Rows, Work

_TILE = 128


def packed_steps(work: Work, rows: Rows) -> dict[str, Any]:
    tokens_per_step = work.examples_per_step * statistics.fmean(len(row["input_ids"]) for row in rows)
    return {
        "packing": True,
        "padding_free": True,
        "per_device_train_batch_size": work.microbatch_tokens // work.max_seq_len,
        # Rounded up, in the peer's favour: it spreads the optimizer's time over more tokens.
        "gradient_accumulation_steps": math.ceil(tokens_per_step / work.microbatch_tokens),
    }


def even_steps(work: Work, rows: Rows) -> tuple[Rows, dict[str, Any]]:
    """For a peer that cannot pack. In its favour the same tokens are cut into rows of one length, with no padding."""
    columns = {name: [value for row in rows for value in row[name]] for name in rows[0]}
    count = len(columns["input_ids"])
    length = math.ceil(count / len(rows) / _TILE) * _TILE
    starts = range(0, count - length + 1, length)
    microbatch = work.microbatch_tokens // length
    settings = {"packing": False, "padding_free": False, "per_device_train_batch_size": microbatch}
    even = [{name: values[start : start + length] for name, values in columns.items()} for start in starts]
    return even, packed_steps(work, rows) | settings


def timed_trainer(
    work: Work, rows: Rows, folder: Path, stopwatch: Stopwatch, settings: dict[str, Any], **parts: Any
) -> Any:
    """`parts` are the trainer's own arguments."""

    class Counting(trl.SFTTrainer):
        """Counts real tokens in a tensor, so that timing adds no wait for the GPU."""

        tokens = 0

        def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
            batches, items = super().get_batch_samples(*args, **kwargs)
            self.tokens = sum((batch["input_ids"] != 0).sum() for batch in batches)
            return batches, items

    class TimeSteps(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            stopwatch.step_ended(trainer.tokens)

    trainer = Counting(
        # Without a fingerprint, datasets pickles the table to make one, which fails on some pyarrow releases.
        train_dataset=datasets.Dataset(pyarrow.Table.from_pylist(rows), fingerprint="benchmark"),
        callbacks=[TimeSteps()],
        args=trl.SFTConfig(
            output_dir=str(folder),
            max_length=work.max_seq_len,
            learning_rate=LEARNING_RATE,
            bf16=torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        ),
        **parts,
    )
    return trainer
