"""The kinds of language model. Each knows its head, how its samples become tensors, and how to make one up."""

from transformers import PretrainedConfig

from llmft.kinds.base import Kind
from llmft.kinds.causal import CAUSAL
from llmft.kinds.masked import MASKED
from llmft.kinds.scorers import CAUSAL_SCORER, ENCODER_SCORER
from llmft.kinds.seq2seq import SEQ2SEQ

KINDS = {kind.name: kind for kind in (CAUSAL, SEQ2SEQ, MASKED, CAUSAL_SCORER, ENCODER_SCORER)} | {"hf_t5": SEQ2SEQ}


def scoring_kind(architecture: PretrainedConfig) -> Kind:
    is_encoder = MASKED.can_build(architecture) and not getattr(architecture, "is_decoder", False)
    return ENCODER_SCORER if is_encoder else CAUSAL_SCORER


def usual_kind(architecture: PretrainedConfig) -> Kind:
    if architecture.is_encoder_decoder:
        return SEQ2SEQ
    is_masked = any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in architecture.architectures or [])
    return MASKED if MASKED.can_build(architecture) and (is_masked or not CAUSAL.can_build(architecture)) else CAUSAL
