"""llmft, with its default settings."""

import json
import time
from pathlib import Path
from typing import Any
from unittest import mock

import composer
import torch

import llmft
from benchmarking.pairs.work import PairWork
from benchmarking.random_model import quick_random_model
from benchmarking.stopwatch import Stopwatch
from benchmarking.with_composer import TimeSteps
from llmft.other_models import frozen
from llmft.other_models.passes import Pass
from llmft.other_models.reference import Reference


def train(work: PairWork, folder: Path, stopwatch: Stopwatch, microbatch_tokens: int | str = "auto") -> float:
    """Returns the seconds of the reference's pass over the timed rows."""
    moments, compute, add = list[float](), Reference.compute, Pass.add

    def timed_after_the_first(*arguments: Any) -> None:
        add(*arguments)
        if not moments:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            moments.append(time.perf_counter())

    def timed(*arguments: Any) -> None:
        compute(*arguments)
        moments.append(time.perf_counter())

    class TimedRecipe(llmft.Recipe):
        def build_model(self) -> llmft.LanguageModel:
            if work.model.trains_adapter:
                return quick_random_model(self)
            with self.hardware.device:
                return super().build_model()

        def build_callbacks(self) -> list[composer.Callback]:
            return [TimeSteps(stopwatch)]

    config = _config(work, folder) | {"device_train_microbatch_tokens": microbatch_tokens}
    with (
        mock.patch.object(Reference, "compute", timed),
        mock.patch.object(Pass, "add", timed_after_the_first),
        mock.patch.object(frozen, "load_model", side_effect=lambda *unused: work.teacher and work.teacher.model()),
    ):
        TimedRecipe(llmft.load_config(config)).run()
    return moments[-1] - moments[0] if moments else 0


def _config(work: PairWork, folder: Path) -> dict[str, Any]:
    objective = {"name": work.objective} | ({"teacher": str(folder / "teacher")} if work.teacher else {})
    for name, model in {"model": work.model, "teacher": work.teacher or work.model}.items():
        model.architecture().save_pretrained(folder / name)
    work.tokenizer().save_pretrained(folder / "model")
    with (folder / "train.jsonl").open("w") as file:
        for row in work.rows():
            texts = {key: " ".join(map(str, ids if key == "prompt" else ids[:-1])) for key, ids in row.items()}
            print(
                json.dumps({"prompt": texts["prompt"], "response": texts["chosen"]} if work.teacher else texts),
                file=file,
            )
    adapter = {"peft_config": {"peft_type": "LORA", **work.model.lora}} if work.model.trains_adapter else {}
    return {
        "model": {"pretrained_model_name_or_path": str(folder / "model"), "pretrained": False, **adapter},
        "objective": objective,
        "train_loader": {"dataset": {"path": str(folder / "train.jsonl"), "shuffle": False}},
        "global_train_batch_size": work.rows_per_step,
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "save_folder": str(folder / "run"),
        "save_interval": "never",
        "export": None,
    }
