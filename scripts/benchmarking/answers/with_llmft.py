"""llmft, with its default settings."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

import composer

import llmft
from benchmarking.answers.work import AnswerWork
from benchmarking.long_job import LONG_JOB, StopEarly
from benchmarking.stopwatch import Stopwatch
from llmft.training.tasks import Task


def grpo(work: AnswerWork, folder: Path, stopwatch: Stopwatch) -> None:
    class TimeSteps(composer.Callback):
        def batch_end(self, state: composer.State, logger: composer.Logger) -> None:
            assert state.previous_timestamp is not None
            tokens = state.timestamp.token.value - state.previous_timestamp.token.value
            stopwatch.step_ended(tokens - work.prompts_per_step * work.samples * work.prompt_length)

    _recipe(work, _config(work, folder, stopwatch.timed_steps), [TimeSteps(), StopEarly(stopwatch.timed_steps)]).run()


def evaluate(work: AnswerWork, folder: Path, stopwatch: Stopwatch) -> None:
    """After a step, so beside the gradients and the optimizer's state."""
    rows, own = _write(folder / "task.jsonl", work.prompts(work.task_rows)), Task.evaluate

    def timed(*arguments: Any) -> Any:
        stopwatch.step_ended(0)
        record = own(*arguments)
        answers = (folder / f"run/answers/task-ba{record['step']}.jsonl").read_text().splitlines()
        stopwatch.step_ended(sum(len(json.loads(line)["answer"].split()) + 1 for line in answers))
        return record

    task = {"label": "task", "dataset": {"path": rows}, "scorers": ["valid_json"], "max_new_tokens": work.longest}
    config = _config(work, folder, 1) | {"eval_tasks": [task], "global_train_batch_size": 1}
    with mock.patch.object(Task, "evaluate", timed):
        _recipe(work, config | {"max_duration": "1ba"}, []).run()


def _recipe(work: AnswerWork, config: dict[str, Any], callbacks: list[composer.Callback]) -> llmft.Recipe:
    class TimedRecipe(llmft.Recipe):
        def build_model(self) -> llmft.LanguageModel:
            with self.hardware.device:
                model = super().build_model()
            work.end_answers(model.model)
            return model

        def build_callbacks(self) -> list[composer.Callback]:
            return callbacks

    return TimedRecipe(llmft.load_config(config))


def _write(file: Path, prompts: list[list[int]]) -> str:
    file.write_text("".join(json.dumps({"prompt": " ".join(map(str, ids))}) + "\n" for ids in prompts))
    return str(file)


def _config(work: AnswerWork, folder: Path, steps: int) -> dict[str, Any]:
    work.model.architecture().save_pretrained(folder / "model")
    work.tokenizer().save_pretrained(folder / "model")
    rows = _write(folder / "train.jsonl", work.prompts(steps * work.prompts_per_step))
    sizes = {"samples": work.samples, "max_new_tokens": work.longest}
    return LONG_JOB | {
        "model": {"pretrained_model_name_or_path": str(folder / "model"), "pretrained": False},
        "objective": {"name": "grpo", "rewards": ["benchmarking.answers.work:reward"], **sizes},
        "train_loader": {"dataset": {"path": rows, "shuffle": False}},
        "global_train_batch_size": work.prompts_per_step,
        "save_folder": str(folder / "run"),
    }
