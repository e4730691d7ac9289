"""Models in which each position predicts the next token."""

from typing import Any

import transformers

from llmft.kinds.base import Kind


class _Causal(Kind):
    name, words, auto_name = "hf_causal_lm", "causal", "AutoModelForCausalLM"
    peft_task, pipeline_tag = "CAUSAL_LM", "text-generation"
    label_offset, packs = 1, True

    def known_class(self, architecture: transformers.PretrainedConfig) -> Any:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)


CAUSAL: Kind = _Causal()
