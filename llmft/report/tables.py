"""The page's words: each run's summary, its sample answers and its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from llmft.report.metrics import EVAL_LOSS, LOSS, MEMORY, SPEED, written
from llmft.report.run import Run


def state_of(run: Run) -> str:
    total = run.latest_start.get("total_steps")
    if not run.is_finished:
        return "Not finished" if LOSS.key in run.series else "No steps yet"
    return "Stopped early" if isinstance(total, int) and run.last_step < total else "Finished"


def figures_of(run: Run) -> list[tuple[str, str, str]]:
    """A name, a number and a remark for each."""
    total = run.latest_start.get("total_steps")
    figures = [("Steps", f"{run.last_step:,}", f"of {total:,}" if isinstance(total, int) else "")]
    if isinstance(run.best_step, int):
        figures.append(("Best step", f"{run.best_step:,}", "the run's result"))
    if loss := run.series.get(LOSS.key):
        figures.append((LOSS.title, written(loss.values[-1]), f"from {written(loss.values[0])}"))
    if loss := run.series.get(EVAL_LOSS.key):
        best = int(np.argmin(np.where(np.isfinite(loss.values), loss.values, np.inf)))
        if best == len(loss.values) - 1:
            remark = f"from {written(loss.values[0])}" if best else f"at step {loss.steps[0]:,}"
        else:
            remark = f"best {written(loss.values[best])} at step {loss.steps[best]:,}"
        figures.append((EVAL_LOSS.title, written(loss.values[-1]), remark))
    if tokens := run.series.get("tokens"):
        figures.append(("Tokens", written(tokens.values.sum(), 3), "trained on"))
    if speed := run.series.get(SPEED.key):
        figures.append((SPEED.title, written(np.sort(speed.values)[len(speed.values) // 2], 3), "tokens/s, median"))
    if memory := run.series.get(MEMORY.key):
        figures.append((MEMORY.title, written(np.fmax.reduce(memory.values) * MEMORY.factor, 3), MEMORY.unit))
    return figures


def facts_of(run: Run) -> dict[str, str]:
    """As of the latest start."""
    start = run.latest_start
    facts = {
        "Model": start.get("model") or run.settings.get("model.pretrained_model_name_or_path"),
        "Data": "\n".join(map(str, start.get("data") or ())),
        "Hardware": start.get("hardware"),
        "Fast paths": start.get("fast_paths"),
        "Started": run.starts[0].get("time") if run.starts else None,
        "Folder": run.location,
    }
    return {name: fact for name, fact in facts.items() if fact}


@dataclass
class Prompt:
    text: str
    reference: str | None
    answers: dict[int, dict[int, str]] = field(default_factory=dict)
    """By run and then by step."""


def prompts_of(runs: Sequence[Run]) -> list[Prompt]:
    """With each run's first answers, and those of its result: the best step's, or else the latest."""
    prompts: dict[tuple[str, str | None], Prompt] = {}
    for index, run in enumerate(runs):
        best = [record for record in run.samples if record["step"] == run.best_step]
        for record in run.samples[:1] + (best or run.samples[-1:]):
            for sample in record.get("samples") or ():
                key = (sample.get("prompt", ""), sample.get("reference"))
                answers = prompts.setdefault(key, Prompt(*key)).answers
                answers.setdefault(index, {})[record["step"]] = sample.get("answer") or ""
    return list(prompts.values())


def settings_of(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Each key's value in each run."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return {key: [run.settings.get(key) for run in runs] for key in keys}


def differences_of(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    return {
        key: values
        for key, values in settings_of(runs).items()
        if len(set(values)) > 1 and key not in ("run_name", "save_folder")
    }
