"""Encoder-decoders. A sequence is the source, which gets no loss, followed by the target."""

from typing import Any

import numpy as np
import torch
import transformers

from llmft.batches.microbatch import Microbatch
from llmft.batches.sample import IGNORED, TokenSequence
from llmft.kinds.base import Kind


class _Seq2Seq(Kind):
    name, words, auto_name = "hf_seq2seq_lm", "encoder-decoder", "AutoModelForSeq2SeqLM"
    peft_task, has_encoder = "SEQ_2_SEQ_LM", True
    known_classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

    def can_build(self, architecture: transformers.PretrainedConfig) -> bool:
        return bool(architecture.is_encoder_decoder) and super().can_build(architecture)

    def as_row(self, sequence: TokenSequence) -> dict[str, np.ndarray]:
        return super().as_row(TokenSequence(*source_and_target(sequence)))

    def model_inputs(self, model: Any, batch: Microbatch) -> dict[str, Any]:
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            shifted = model.prepare_decoder_input_ids_from_labels(batch["labels"])
        else:
            shifted = torch.nn.functional.pad(
                batch["labels"][:, :-1], (1, 0), value=model.config.decoder_start_token_id
            )
            shifted = shifted.masked_fill(shifted == IGNORED, model.config.pad_token_id)
        return {"decoder_input_ids": shifted, "use_cache": False}

    def made_up(self, ids: np.ndarray, length: int) -> TokenSequence:
        return joined(*np.array_split(ids, 2))


SEQ2SEQ: Kind = _Seq2Seq()


def joined(source: np.ndarray, target: np.ndarray) -> TokenSequence:
    """The target's first token must be trained, since that marks where the source ends."""
    labels = np.concatenate([np.full_like(source, IGNORED), target])
    return TokenSequence(np.concatenate([source, target.clip(min=0)]), labels)


def source_and_target(sequence: TokenSequence) -> tuple[np.ndarray, np.ndarray]:
    trained = np.flatnonzero(sequence.labels != IGNORED)
    start = trained[0] if len(trained) else len(sequence)
    return sequence.input_ids[:start], sequence.labels[start:]
