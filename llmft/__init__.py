"""Fine-tune any Hugging Face language model from one YAML, on MosaicML Composer."""

import importlib
from typing import TYPE_CHECKING, Any

from llmft.config import Config, load_config
from llmft.entry import main
from llmft.errors import ConfigError

if TYPE_CHECKING:
    from llmft.algorithms import GradientClipping, LearningRate
    from llmft.callbacks.checkpointer import Checkpointer
    from llmft.model.language_model import CausalLM, LanguageModel, MaskedLM, Seq2SeqLM
    from llmft.parallel.plan import FSDPPlan, build_fsdp_plan
    from llmft.parallel.shard import apply_fsdp_plan
    from llmft.recipe import Recipe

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
    "CausalLM": "llmft.model.language_model",
    "Checkpointer": "llmft.callbacks.checkpointer",
    "FSDPPlan": "llmft.parallel.plan",
    "GradientClipping": "llmft.algorithms",
    "LanguageModel": "llmft.model.language_model",
    "LearningRate": "llmft.algorithms",
    "MaskedLM": "llmft.model.language_model",
    "Recipe": "llmft.recipe",
    "Seq2SeqLM": "llmft.model.language_model",
    "apply_fsdp_plan": "llmft.parallel.shard",
    "build_fsdp_plan": "llmft.parallel.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'llmft' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
