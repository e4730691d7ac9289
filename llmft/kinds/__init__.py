"""The kinds of language model. Each knows its head, how its samples become tensors, and how to make one up."""

from transformers import PretrainedConfig

from llmft.kinds.base import Kind
from llmft.kinds.causal import CAUSAL
from llmft.kinds.masked import MASKED
from llmft.kinds.seq2seq import SEQ2SEQ

KINDS = {kind.name: kind for kind in (CAUSAL, SEQ2SEQ, MASKED)} | {"hf_t5": SEQ2SEQ}


def usual_kind(architecture: PretrainedConfig) -> Kind:
    if architecture.is_encoder_decoder:
        return SEQ2SEQ
    is_masked = any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in architecture.architectures or [])
    return MASKED if MASKED.can_build(architecture) and (is_masked or not CAUSAL.can_build(architecture)) else CAUSAL
