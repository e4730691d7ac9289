"""llmft, through the same `Recipe` that `train.py` runs."""

import json
from pathlib import Path

import composer

import llmft
from benchmarking.with_composer import TimeSteps
from benchmarking.work import LEARNING_RATE, Stopwatch, Work


def train(work: Work, steps: int, folder: Path, stopwatch: Stopwatch, sharding_strategy: str = "auto") -> None:
    class TimedRecipe(llmft.Recipe):
        def build_callbacks(self) -> list[composer.Callback]:
            return [TimeSteps(stopwatch)]

    work.architecture().save_pretrained(folder / "model")
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in work.rows(steps)))
    config = {
        "model": {"pretrained_model_name_or_path": str(folder / "model"), "pretrained": False},
        "train_loader": {"dataset": {"path": str(folder / "train.jsonl"), "shuffle": False}},
        "global_train_batch_size": work.examples_per_step,
        "device_train_microbatch_tokens": work.microbatch_tokens,
        "optimizer": {"lr": LEARNING_RATE},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "fsdp_config": {"sharding_strategy": sharding_strategy},
        "save_folder": str(folder / "run"),
        "export": None,
    }
    TimedRecipe(llmft.load_config(config)).run()
