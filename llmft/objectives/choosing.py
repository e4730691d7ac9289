"""The objective that a config names."""

from typing import get_type_hints

from llmft.config import checked
from llmft.config.components import check_arguments, instantiate, resolve
from llmft.config.schema import SUPERVISED
from llmft.config.types import Component
from llmft.objectives.base import Objective
from llmft.objectives.classify import Classify
from llmft.objectives.distill import Distill
from llmft.objectives.dpo import DPO
from llmft.objectives.grpo import GRPO
from llmft.objectives.kto import KTO
from llmft.objectives.orpo import ORPO
from llmft.objectives.reward import Reward
from llmft.objectives.simpo import SimPO
from llmft.objectives.supervised import Supervised
from llmft.runtime import ConfigError

OBJECTIVES = {SUPERVISED: Supervised} | {
    each.__name__.lower(): each for each in (DPO, KTO, ORPO, SimPO, Reward, Classify, Distill, GRPO)
}


def build_objective(config: Component) -> Objective:
    found, arguments = resolve(config.name, "objective.name", OBJECTIVES, Objective), config.arguments
    if found is Supervised and arguments:
        raise ConfigError(
            f"objective.{next(iter(arguments))}: {SUPERVISED} takes no settings; remove it, or set objective.name."
        )
    if config.name in OBJECTIVES and arguments:
        check_arguments(found, "objective", arguments)
        hints = get_type_hints(found.__init__, include_extras=True)
        arguments = {name: checked(value, hints[name], f"objective.{name}") for name, value in arguments.items()}
    return instantiate(found, "objective", arguments)
