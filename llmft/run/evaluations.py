"""What a resumed run's earlier evaluations still count for, when sets and tasks have been renamed or changed."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llmft.config.monitor import is_evaluation
from llmft.run.identity import Identity, changes
from llmft.run.records import read_records

_DATASET = re.compile(r"(eval_loader|eval_tasks)(\[.*\])?\.dataset")


def sections_of(identity: Identity) -> dict[str, Any]:
    """The fingerprint of each set and task, by its key."""
    return {key.removesuffix(".dataset"): identity[key] for key in identity if _DATASET.fullmatch(key)}


def predecessors(before: Identity, now: Identity) -> dict[str, str]:
    """For each set or task that is no new one, its earlier key. One that has been renamed is known by its rows."""
    old, new = sections_of(before), sections_of(now)
    found = {key: key for key in new if key in old}
    for key in (key for key in new if key not in old):
        alike = [each for each in old if old[each] == new[key] and _kind(each) == _kind(key)]
        if free := [each for each in alike if each not in found.values()]:
            found[key] = free[0]
    return found


def comparable_after(state: Mapping[str, Any], step: int, now: Identity) -> dict[str, int]:
    """For each set and task, the step up to which its figures were taken on other data, or with other settings."""
    before, stored = state["identity"], state.get("compares_after", 0)
    stored = stored if isinstance(stored, dict) else {"eval_loader": stored}
    has_other_objective, steps = any(change.is_under("objective") for change in changes(before, now)), {}
    for key, old in predecessors(before, now).items():
        differs = any(before.get(f"{old}.{name}") != now.get(f"{key}.{name}") for name in ("dataset", "max_new_tokens"))
        steps[key] = step if differs or (has_other_objective and _kind(key) == "eval_loader") else stored.get(old, 0)
    return steps


def relabelled(metrics: bytes, before: Identity, now: Identity, labels: Mapping[str, str | None]) -> bytes:
    """The lines of `metrics.jsonl`, with today's `labels`."""
    successors = {old: key for key, old in predecessors(before, now).items()}

    def line_for(line: bytes) -> bytes:
        for record in filter(is_evaluation, read_records(line)[0] if b'"eval_' in line else ()):
            label, kind = record.pop("eval_set", None), "eval_loader" if "eval_loss" in record else "eval_tasks"
            key = successors.get(f"{kind}[{label}]") or successors.get(kind)
            if key is not None and (own := labels.get(key)) != label:
                return (
                    json.dumps({"step": record["step"]} | ({"eval_set": own} if own else {}) | record).encode() + b"\n"
                )
        return line

    return b"".join(map(line_for, metrics.splitlines(keepends=True)))


def _kind(key: str) -> str:
    return key.partition("[")[0]
