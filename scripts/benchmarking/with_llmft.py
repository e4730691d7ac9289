"""llmft, through the same `Recipe` that `train.py` runs."""

import json
import time
from pathlib import Path

import composer
import torch

import llmft
from benchmarking.long_job import LONG_JOB, StopEarly
from benchmarking.random_model import quick_random_model
from benchmarking.stopwatch import Stopwatch
from benchmarking.with_composer import TimeSteps
from benchmarking.work import LEARNING_RATE, Work


class TimeLastSave(composer.Callback):
    """The save at a run's end blocks. It comes after this callback's `fit_end`, and before its `close`."""

    def __init__(self, stopwatch: Stopwatch, earlier_checkpoint: Path):
        self.stopwatch = stopwatch
        self.earlier_checkpoint = earlier_checkpoint
        self.started = 0.0

    def fit_end(self, state: composer.State, logger: composer.Logger) -> None:
        # Or the rest of the background save would count. If that has failed, the run says so after this.
        deadline = time.monotonic() + 300
        while not self.earlier_checkpoint.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.started = time.perf_counter()

    def close(self, state: composer.State, logger: composer.Logger) -> None:
        self.stopwatch.blocking_save_seconds = time.perf_counter() - self.started


def train(
    work: Work,
    steps: int,
    folder: Path,
    stopwatch: Stopwatch,
    sharding_strategy: str = "auto",
    optimizer: str = "adamw",
    saves: bool = False,
    measures_budget: bool = True,
    precision: str = "auto",
    compile: bool | str = "auto",
) -> None:
    """With `saves`, a background save follows the timed steps, and as many steps again."""
    total_steps = 2 * steps if saves else steps

    class TimedRecipe(llmft.Recipe):
        def build_model(self) -> llmft.LanguageModel:
            if work.trains_adapter:
                return quick_random_model(self)
            # As for the peers: a CPU takes 20 s to draw a billion random weights.
            with self.hardware.device:
                return super().build_model()

        def build_callbacks(self) -> list[composer.Callback]:
            last_save = TimeLastSave(stopwatch, folder / f"run/checkpoints/ba{steps}")
            return [TimeSteps(stopwatch), StopEarly(total_steps), *[last_save] * saves]

    work.architecture().save_pretrained(folder / "model")
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in work.rows(total_steps)))
    adapter = {"peft_config": {"peft_type": "LORA", **work.lora}} if work.trains_adapter else {}
    config = LONG_JOB | {
        "model": {"pretrained_model_name_or_path": str(folder / "model"), "pretrained": False, **adapter},
        "max_seq_len": work.max_seq_len,
        "train_loader": {"dataset": {"path": str(folder / "train.jsonl"), "shuffle": False}},
        "precision": precision,
        "compile": compile,
        "global_train_batch_size": work.examples_per_step,
        "device_train_microbatch_tokens": "auto" if measures_budget else work.microbatch_tokens,
        "optimizer": {"name": optimizer, "lr": LEARNING_RATE, "weight_decay": 0},
        "fsdp_config": {"sharding_strategy": sharding_strategy},
        "save_folder": str(folder / "run"),
        "save_interval": f"{steps}ba" if saves else "never",
    }
    TimedRecipe(llmft.load_config(config)).run()
