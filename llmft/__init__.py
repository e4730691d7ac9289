"""Fine-tune any Hugging Face language model from one YAML, on MosaicML Composer."""

import importlib
from typing import TYPE_CHECKING, Any

from llmft.config import Config, load_config
from llmft.runtime.errors import ConfigError
from llmft.training.main import main

if TYPE_CHECKING:
    from llmft.objectives.language_model import CausalLM, LanguageModel, MaskedLM, Seq2SeqLM
    from llmft.sharding.apply import apply_fsdp_plan
    from llmft.sharding.plan import FSDPPlan, build_fsdp_plan
    from llmft.training.algorithms import GradientClipping, LearningRate
    from llmft.training.callbacks.hand_built import Checkpointer
    from llmft.training.recipe import Recipe

__version__ = "0.1.0"
__all__ = [
    "CausalLM",
    "Checkpointer",
    "Config",
    "ConfigError",
    "FSDPPlan",
    "GradientClipping",
    "LanguageModel",
    "LearningRate",
    "MaskedLM",
    "Recipe",
    "Seq2SeqLM",
    "apply_fsdp_plan",
    "build_fsdp_plan",
    "load_config",
    "main",
]

# These import torch, which takes seconds that `llmft --help` should not spend.
_LAZY = {
    "CausalLM": "llmft.objectives.language_model",
    "Checkpointer": "llmft.training.callbacks.hand_built",
    "FSDPPlan": "llmft.sharding.plan",
    "GradientClipping": "llmft.training.algorithms",
    "LanguageModel": "llmft.objectives.language_model",
    "LearningRate": "llmft.training.algorithms",
    "MaskedLM": "llmft.objectives.language_model",
    "Recipe": "llmft.training.recipe",
    "Seq2SeqLM": "llmft.objectives.language_model",
    "apply_fsdp_plan": "llmft.sharding.apply",
    "build_fsdp_plan": "llmft.sharding.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'llmft' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
