"""The rows of each task whose scores have changed between a run's first evaluation and that of its result."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from llmft.config.run_files import ANSWERS
from llmft.run.records import Series
from llmft.storage.folders import Storage

_SHOWN = 5


@dataclass(frozen=True)
class Changes:
    label: str
    steps: tuple[int, int]
    rows: int
    better: int
    worse: int
    shown: list[tuple[dict[str, str], dict[str, str]]]
    """Some of either kind, each as it was and as it is."""


def read_changes(folder: Storage, series: dict[str, Series], best_step: int | None) -> list[Changes]:
    evaluated = {key.rpartition("/")[0]: each.steps.tolist() for key, each in series.items()}
    found, kept = [], {name.rpartition("-ba")[0] for name in (folder / ANSWERS).names()}
    for label in sorted(evaluated.keys() & kept):
        steps: Any = evaluated[label][0], best_step if best_step in evaluated[label] else evaluated[label][-1]
        # These files only inform.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            files = [(folder / ANSWERS).fetch(f"{label}-ba{step}.jsonl").read_bytes() for step in steps]
            before, after = ([*map(json.loads, content.splitlines())] for content in files)
            found += [_compared(label, steps, before, after)] if steps[0] != steps[1] else []
    return found


def _compared(label: str, steps: tuple[int, int], before: list[Any], after: list[Any]) -> Changes:
    pairs = [pair for pair in zip(before, after, strict=False) if pair[0]["prompt"] == pair[1]["prompt"]]
    better, worse = ([pair for pair in pairs if _gain(*pair) * sign > 0] for sign in (1, -1))
    shown = [(_texts(old), _texts(new)) for old, new in better[:_SHOWN] + worse[:_SHOWN]]
    return Changes(label, steps, len(pairs), len(better), len(worse), shown)


def _gain(old: Any, new: Any) -> float:
    both = ((score, new["scores"].get(name)) for name, score in old["scores"].items())
    return sum(now - then for then, now in both if None not in (then, now))


def _texts(line: dict[str, Any]) -> dict[str, str]:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)

    prompt = line["prompt"]
    return {
        "prompt": prompt if isinstance(prompt, str) else "\n".join(f"{m['role']}: {m['content']}" for m in prompt),
        "response": text(line["response"]),
        "answer": line["answer"] + text(line.get("tool_calls")),
        "scores": ", ".join(f"{name} {score:g}" for name, score in line["scores"].items() if score is not None),
    }
