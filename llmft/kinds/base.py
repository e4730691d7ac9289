"""What every kind of model can say. The defaults are those that most kinds share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PretrainedConfig

from llmft.batches.microbatch import Layout, Microbatch, packed, padded
from llmft.batches.prefixes import without_repeats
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
    sees_ahead = False
    scores = False
    """If so, it gives a sequence scores in place of its tokens' logits."""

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

    def collate(
        self, samples: Sequence[Sample], layout: Layout, row_multiple: int = 1, shares: bool = False
    ) -> Microbatch:
        """If it `shares`, the prefix that a sample's sequences have in common stands in the packed row once."""
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        shared = [count for sample in samples for count in sample.shared] if shares else []
        if layout is Layout.PACKED:
            batch = packed(sequences, row_multiple, sum(shared))
        else:
            batch = padded([*map(self.as_row, sequences)])
        batch["target_positions"] = self.positions_of(sequences, batch)
        if shares:
            batch["target_labels"] = self.labels_at(batch["labels"], batch["target_positions"])
            batch = without_repeats(batch, shared)
        targets = [[sum(map(self.count_targets, answer)) for answer in sample.answers] for sample in samples]
        return batch | {
            "answer_targets": targets,
            "numbers": [sample.number for sample in samples],
            "classes": [list(sample.classes) for sample in samples],
            # A made-up sample has none.
            "references": [list(sample.reference) or [0.0] * len(sample.answers) for sample in samples],
            "num_examples": len(samples),
            "num_tokens": sum(map(len, sequences)),
            "num_targets": sum(map(sum, targets)),
        }

    def count_targets(self, sequence: TokenSequence) -> int:
        return sequence.num_targets

    def positions_of(self, sequences: Sequence[TokenSequence], batch: Microbatch) -> torch.Tensor:
        """Of their targets in `batch`."""
        return self.target_positions(batch["labels"])

    def labels_at(self, labels: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return labels.roll(-self.label_offset, 1).flatten()[positions]

    def target_positions(self, labels: torch.Tensor) -> torch.Tensor:
        is_trained = torch.nn.functional.pad(labels[:, self.label_offset :] != IGNORED, (0, self.label_offset))
        return is_trained.flatten().nonzero().squeeze(1)

    def model_inputs(self, model: Any, batch: Microbatch) -> dict[str, Any]:
        """Beside the ids and what attention needs."""
        return {"use_cache": False}

    def run(self, model: Any, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """Each position's logits or scores, and all that the model returns."""
        outputs = model(**inputs)
        return outputs.logits, outputs

    def new_parts(self, model: Any) -> list[str]:
        """The modules that a pretrained model may lack, and that always train."""
        return []

    def made_up(self, ids: np.ndarray, length: int) -> TokenSequence:
        """For a check or a trial, from at least two `ids`. Every token that can be a target is one."""
        return TokenSequence(ids[:length], ids[:length])
