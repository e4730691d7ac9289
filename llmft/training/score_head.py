"""The names of a scoring model's outputs, which a head that is trained already must keep in their places."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from llmft.checkpoint.load import Checkpoint
from llmft.checkpoint.manifest import MODEL_FILES
from llmft.config import ModelConfig
from llmft.export.folder import MODEL_MARK
from llmft.objectives.base import Objective
from llmft.runtime import ConfigError


def with_its_head(config: ModelConfig, objective: Objective) -> ModelConfig:
    names = {str(number): name for number, name in enumerate(objective.score_names)}
    own: dict[str, Any] = {"id2label": names, "label2id": {name: int(number) for number, name in names.items()}}
    own |= {} if objective.problem_type == "auto" else {"problem_type": objective.problem_type}
    for key in (key for key in config.config_overrides if key == "num_labels" or key in own):
        if config.config_overrides[key] != own.get(key):
            raise ConfigError(
                f"model.config_overrides.{key}: the objective decides it; remove it, or set objective.labels."
            )
    return dataclasses.replace(config, config_overrides=config.config_overrides | own)


def names_in(id2label: Mapping[Any, str]) -> tuple[str, ...]:
    return tuple(id2label[number] for number in sorted(id2label, key=int))


def saved_names(checkpoint: Checkpoint) -> tuple[str, ...]:
    return names_in(json.loads(checkpoint.file(f"{MODEL_FILES}/{MODEL_MARK}").read_bytes()).get("id2label", {}))


def require_same_places(before: Sequence[str], now: Sequence[str], source: object) -> None:
    """With another number of names, the head is new."""
    if len(before) == len(now) and any(name in before and before[at] != name for at, name in enumerate(now)):
        raise ConfigError(
            f"objective.labels: the head of {source} has its classes in another order; "
            f"list them in their places there: {json.dumps(list(before))}."
        )
