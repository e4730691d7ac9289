"""Models that give each sequence scores: reward models and classifiers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from llmft.batches.microbatch import Microbatch
from llmft.batches.sample import TokenSequence
from llmft.kinds.base import Kind
from llmft.kinds.masked import MASKED


class _Scorer(Kind):
    """A sequence has one target, its last token."""

    auto_name, peft_task, pipeline_tag = "AutoModelForSequenceClassification", "SEQ_CLS", "text-classification"
    known_classes, scores = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, True

    def can_build(self, architecture: transformers.PretrainedConfig) -> bool:
        return not architecture.is_encoder_decoder and super().can_build(architecture)

    def new_parts(self, model: Any) -> list[str]:
        body = model.base_model_prefix
        heads = [name for name, part in model.named_children() if name != body and list(part.parameters())]
        return heads + [f"{body}.pooler"] * (getattr(model.base_model, "pooler", None) is not None)

    def count_targets(self, sequence: TokenSequence) -> int:
        return 1

    def labels_at(self, labels: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """For the start-up checks, which take the scores for logits."""
        return torch.zeros_like(positions)

    def positions_of(self, sequences: Sequence[TokenSequence], batch: Microbatch) -> torch.Tensor:
        lengths = torch.tensor(list(map(len, sequences)))
        if "boundaries" in batch:
            return lengths.cumsum(0) - 1
        return torch.arange(len(lengths)) * batch["input_ids"].shape[1] + lengths - 1


class _CausalScorer(_Scorer):
    name, words, packs = "hf_causal_scorer", "causal scoring", True

    def run(self, model: Any, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """The model itself would pick one position a row, by its padding."""
        [head], scores = self.new_parts(model), []
        with model.get_submodule(head).register_forward_hook(lambda *call: scores.append(call[-1])):
            outputs = model(**inputs)
        return scores[0], outputs


class _EncoderScorer(_Scorer):
    """A sequence's labels are its token types, which tell a pair of texts apart."""

    name, words, sees_ahead = "hf_encoder_scorer", "encoder scoring", True

    def skipped_positions(self, architecture: transformers.PretrainedConfig, limit: int) -> int:
        return MASKED.skipped_positions(architecture, limit)

    def model_inputs(self, model: Any, batch: Microbatch) -> dict[str, Any]:
        has_types = getattr(model.config, "type_vocab_size", 0) > 1
        return {"token_type_ids": batch["labels"].clamp(0, 1)} if has_types else {}

    def run(self, model: Any, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        outputs = model(**inputs)
        return outputs.logits.unsqueeze(1).expand(*inputs["input_ids"].shape, -1), outputs

    def made_up(self, ids: np.ndarray, length: int) -> TokenSequence:
        return TokenSequence(ids[:length], np.zeros_like(ids[:length]))


CAUSAL_SCORER: Kind = _CausalScorer()
ENCODER_SCORER: Kind = _EncoderScorer()
