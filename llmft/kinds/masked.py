"""Models that fill in hidden tokens. A label is that of its own position."""

import copy
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers

from llmft.batches.microbatch import Microbatch
from llmft.batches.sample import IGNORED, Sample, TokenSequence
from llmft.kinds.base import Kind
from llmft.runtime import muted

MASKABLE = -1
"""The label of a token that a step may hide."""
_HIDDEN, _SWAPPED = 0.8, 0.1


class _Masked(Kind):
    name, words, auto_name = "hf_masked_lm", "masked", "AutoModelForMaskedLM"
    pipeline_tag, hides_tokens, sees_ahead = "fill-mask", True, True
    known_classes = transformers.MODEL_FOR_MASKED_LM_MAPPING

    def can_build(self, architecture: transformers.PretrainedConfig) -> bool:
        # BART is listed as a masked model too, and would copy its decoder's input.
        return not architecture.is_encoder_decoder and super().can_build(architecture)

    def skipped_positions(self, architecture: transformers.PretrainedConfig, limit: int) -> int:
        """RoBERTa and its kin start to count after the padding token's id."""
        if self.auto_name in getattr(architecture, "auto_map", {}):
            return 0
        with torch.device("meta"), muted("transformers"):
            model = self.auto_class(architecture).from_config(copy.deepcopy(architecture))
        tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
        starts = (getattr(each, "padding_idx", None) for each in tables if getattr(each, "num_embeddings", 0) == limit)
        return max((start + 1 for start in starts if start is not None), default=0)

    def model_inputs(self, model: Any, batch: Microbatch) -> dict[str, Any]:
        return {}

    def made_up(self, ids: np.ndarray, length: int) -> TokenSequence:
        return MaskedSequence(ids[:length], ids[:length])


MASKED: Kind = _Masked()


class MaskedSequence(TokenSequence):
    @property
    def num_targets(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORED))


@dataclass(frozen=True)
class Masking:
    """BERT's: of the chosen tokens, most are hidden, some swapped for any other, and the rest left as they are."""

    seed: int
    probability: float
    mask_id: int | None
    vocab_size: int
    varies: bool
    """From one epoch to the next. Every evaluation must hide the same tokens."""

    def of(self, example: Sample, epoch: int) -> Sample:
        return replace(example, sequences=tuple(self(sequence, epoch) for sequence in example.sequences))

    def __call__(self, sequence: TokenSequence, epoch: int) -> MaskedSequence:
        """At least one token is chosen. An example that came with its own labels stays as it is."""
        if not len(maskable := np.flatnonzero(sequence.labels == MASKABLE)):
            return MaskedSequence(sequence.input_ids, sequence.labels)
        # Only the legacy generator is promised to give the same numbers in every NumPy release.
        random = np.random.RandomState(
            [self.seed, epoch * self.varies, zlib.crc32(sequence.input_ids.astype("<i4").tobytes())]
        )
        draws = random.random_sample(len(maskable))
        chosen = maskable[(draws < self.probability) | (draws == draws.min())]
        input_ids, labels = sequence.input_ids.copy(), np.full_like(sequence.labels, IGNORED)
        labels[chosen], fates = input_ids[chosen], random.random_sample(len(chosen))
        swapped = chosen[fates >= 1 - _SWAPPED]
        input_ids[chosen[fates < _HIDDEN]], input_ids[swapped] = (
            self.mask_id,
            random.randint(self.vocab_size, size=len(swapped)),
        )
        return MaskedSequence(input_ids, labels)
