"""Stock Composer: its own `HuggingFaceModel`, padded batches and automatic microbatching."""

from pathlib import Path

import composer
import peft
import torch
from composer.algorithms import GradientClipping
from composer.models import HuggingFaceModel
from torch.nn.utils.rnn import pad_sequence

from benchmarking.stopwatch import Stopwatch
from benchmarking.work import LEARNING_RATE, LORA, Work


class TimeSteps(composer.Callback):
    def __init__(self, stopwatch: Stopwatch):
        self.stopwatch = stopwatch
        self.tokens = 0

    def batch_end(self, state: composer.State, logger: composer.Logger) -> None:
        self.stopwatch.step_ended(state.timestamp.token.value - self.tokens)
        self.tokens = state.timestamp.token.value


def _pad(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    def column(name: str, fill: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True, padding_value=fill)

    input_ids = column("input_ids", 0)
    return {"input_ids": input_ids, "labels": column("labels", -100), "attention_mask": (input_ids != 0).long()}


def train(work: Work, steps: int, folder: Path, stopwatch: Stopwatch) -> None:
    on_gpu = torch.cuda.is_available()
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", **LORA) if work.trains_adapter else None
    model = HuggingFaceModel(work.model(), shift_labels=True, peft_config=adapter)
    model.config.use_cache = False
    rows: list = work.rows(steps)
    loader: torch.utils.data.DataLoader = torch.utils.data.DataLoader(rows, work.examples_per_step, collate_fn=_pad)  # type: ignore[arg-type]
    composer.Trainer(
        model=model,
        train_dataloader=composer.DataSpec(
            loader, get_num_tokens_in_batch=lambda batch: int(batch["attention_mask"].sum())
        ),
        optimizers=torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True),
        algorithms=[GradientClipping("norm", 1.0)],
        callbacks=[TimeSteps(stopwatch)],
        max_duration=f"{steps}ba",
        device_train_microbatch_size="auto" if on_gpu else 2,
        precision="amp_bf16" if on_gpu else "fp32",
        progress_bar=False,
    ).fit()
