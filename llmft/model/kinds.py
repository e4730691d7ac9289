"""Which kind of language model a config names, and the class of transformers' that builds it."""

from typing import Any

import transformers
from transformers import PretrainedConfig

from llmft.config.components import resolve
from llmft.config.schema import ModelConfig
from llmft.data.kinds import Kind
from llmft.objectives.language_model import CausalLM, LanguageModel, MaskedLM, Seq2SeqLM
from llmft.runtime.errors import ConfigError, listed

BUILT_IN_MODELS: dict[str, type] = {model.kind.value: model for model in (CausalLM, Seq2SeqLM, MaskedLM)} | {
    "hf_t5": Seq2SeqLM
}
_TRANSFORMERS = {
    Kind.CAUSAL: ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING"),
    Kind.SEQ2SEQ: ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"),
    Kind.MASKED: ("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"),
}


def auto_class(kind: Kind) -> Any:
    return getattr(transformers, _TRANSFORMERS[kind][0])


def model_class(config: ModelConfig, architecture: PretrainedConfig) -> type[LanguageModel]:
    possible = [kind for kind in Kind if _can_build(kind, architecture)]
    name = usual_kind(architecture).value if config.name == "auto" else config.name
    chosen = resolve(name, "model.name", BUILT_IN_MODELS, LanguageModel)
    if chosen.kind not in possible:
        key = "model.pretrained_model_name_or_path" if config.name == "auto" else "model.name"
        fix = f"set model.name to {listed(kind.value for kind in possible)}" if possible else "name one that is"
        raise ConfigError(
            f"{key}: {config.pretrained_model_name_or_path} is of type {architecture.model_type}, "
            f"no {chosen.kind.words} language model; {fix}."
        )
    return chosen


def _can_build(kind: Kind, architecture: PretrainedConfig) -> bool:
    auto_name, mapping = _TRANSFORMERS[kind]
    # BART is listed as a masked model too, and would copy its decoder's input.
    if kind is not Kind.CAUSAL and (kind is Kind.SEQ2SEQ) != bool(architecture.is_encoder_decoder):
        return False
    return type(architecture) in getattr(transformers, mapping) or auto_name in getattr(architecture, "auto_map", {})


def commit_of_own_code(kind: Kind, architecture: PretrainedConfig) -> str | None:
    """The config's, where transformers will fetch a model's code from the same repository. It would take the newest."""
    auto_name, mapping = _TRANSFORMERS[kind]
    if "--" in getattr(architecture, "auto_map", {}).get(auto_name, "--"):
        return None
    known = getattr(transformers, mapping).get(type(architecture), None)
    # transformers 5 fetches it only once, and then refuses the argument.
    is_fetched = known and known.__module__.startswith("transformers_modules.") and transformers.__version__ >= "5"
    return None if is_fetched else architecture._commit_hash


def usual_kind(architecture: PretrainedConfig) -> Kind:
    possible = [kind for kind in Kind if _can_build(kind, architecture)]
    if architecture.is_encoder_decoder:
        return Kind.SEQ2SEQ
    is_masked = any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in architecture.architectures or [])
    return Kind.MASKED if Kind.MASKED in possible and (is_masked or Kind.CAUSAL not in possible) else Kind.CAUSAL
