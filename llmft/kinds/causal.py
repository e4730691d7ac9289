"""Models in which each position predicts the next token."""

import transformers

from llmft.kinds.base import Kind


class _Causal(Kind):
    name, words, auto_name = "hf_causal_lm", "causal", "AutoModelForCausalLM"
    peft_task, pipeline_tag = "CAUSAL_LM", "text-generation"
    label_offset, packs = 1, True
    known_classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING


CAUSAL: Kind = _Causal()
