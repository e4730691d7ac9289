"""What every kind of model can say. The defaults are those that most kinds share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PretrainedConfig

from llmft.batches.microbatch import Layout, Microbatch, packed, padded
from llmft.batches.sample import IGNORED, Sample, TokenSequence


class Kind:
    name: str
    """In a config, and in stored files."""
    words: str
    auto_name: str
    known_classes: Any
    peft_task: str | None = None
    pipeline_tag: str | None = None
    label_offset = 0
    """How far a label stands after the position that predicts it."""
    packs = False
    has_encoder = False
    hides_tokens = False
    """If so, it fills in tokens and writes no answers."""

    def auto_class(self, architecture: PretrainedConfig) -> Any:
        return getattr(transformers, self.auto_name)

    def can_build(self, architecture: PretrainedConfig) -> bool:
        return type(architecture) in self.known_classes or self.auto_name in getattr(architecture, "auto_map", {})

    def head(self, model: Any) -> Any:
        return model.get_output_embeddings()

    def skipped_positions(self, architecture: PretrainedConfig, limit: int) -> int:
        """How many of the `limit` in its config no token can have."""
        return 0

    def as_row(self, sequence: TokenSequence) -> dict[str, np.ndarray]:
        """As a file would have it."""
        return {"input_ids": sequence.input_ids, "labels": sequence.labels}

    def collate(self, samples: Sequence[Sample], layout: Layout, row_multiple: int = 1) -> Microbatch:
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        batch = packed(sequences, row_multiple) if layout is Layout.PACKED else padded([*map(self.as_row, sequences)])
        targets = [[sum(each.num_targets for each in answer) for answer in sample.answers] for sample in samples]
        return batch | {
            "target_positions": self.target_positions(batch["labels"]),
            "answer_targets": targets,
            "numbers": [sample.number for sample in samples],
            "num_examples": len(samples),
            "num_tokens": sum(map(len, sequences)),
            "num_targets": sum(map(sum, targets)),
        }

    def target_positions(self, labels: torch.Tensor) -> torch.Tensor:
        is_trained = torch.nn.functional.pad(labels[:, self.label_offset :] != IGNORED, (0, self.label_offset))
        return is_trained.flatten().nonzero().squeeze(1)

    def model_inputs(self, model: Any, batch: Microbatch) -> dict[str, Any]:
        """Beside the ids and what attention needs."""
        return {"use_cache": False}

    def made_up(self, ids: np.ndarray, length: int) -> TokenSequence:
        """For a check or a trial, from at least two `ids`. Every token that can be a target is one."""
        return TokenSequence(ids[:length], ids[:length])
