"""Models in which each position predicts the next token."""

from typing import Any

import transformers
from transformers import PretrainedConfig

from llmft.kinds.base import Kind


class _Causal(Kind):
    name, words, auto_name = "hf_causal_lm", "causal", "AutoModelForCausalLM"
    peft_task, pipeline_tag = "CAUSAL_LM", "text-generation"
    label_offset, packs = 1, True
    known_classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING

    def auto_class(self, architecture: PretrainedConfig) -> Any:
        is_text = super().can_build(architecture)
        return super().auto_class(architecture) if is_text else _with_towers(architecture)

    def can_build(self, architecture: PretrainedConfig) -> bool:
        return super().can_build(architecture) or _with_towers(architecture) is not None


def _with_towers(architecture: PretrainedConfig) -> Any:
    """The auto class for a multimodal model that transformers does not list as causal, although its text model is."""
    if architecture.is_encoder_decoder or architecture.get_text_config() is architecture:
        return None
    classes = {"ImageTextToText": "IMAGE_TEXT_TO_TEXT", "MultimodalLM": "MULTIMODAL_LM"}
    known = (
        name
        for name, key in classes.items()
        if type(architecture) in getattr(transformers, f"MODEL_FOR_{key}_MAPPING", ())
    )
    return next((getattr(transformers, f"AutoModelFor{name}") for name in known), None)


CAUSAL: Kind = _Causal()
