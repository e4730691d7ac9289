"""Checks that a sequence which shares its start with another has the logits that it has alone."""

import numpy as np
import torch

from llmft.batches.microbatch import Layout
from llmft.batches.sample import Sample, TokenSequence
from llmft.model.checks.layout import UNMOVED
from llmft.model.checks.probe import Probe, difference, require
from llmft.model.forward.recurrent import recurrent_layers

_ANSWER = 6


def check_shared_prefix(probe: Probe, length: int) -> None:
    require(not probe.model.reads_every_position, "its class has a forward or a loss of its own")
    require(not recurrent_layers(probe.model), "its recurrent layers carry a state")
    second = probe.example(max(length, 2))
    count = min(_ANSWER, len(second) - 1)

    def beside_another(probe: Probe) -> torch.Tensor:
        ids = np.concatenate([second.input_ids[:-count], probe.example(count).input_ids])
        # Or the two might go on alike, and the shapes would differ.
        ids[-count] = second.input_ids[-count] + 1
        batch = probe.model.kind.collate([Sample((TokenSequence(ids, ids), second))], Layout.PACKED, shares=True)
        batch |= {"target_positions": batch["places"][-count - 1 :], "target_ids": batch.pop("labels")}
        return probe.run(batch)["logits"]

    require(difference(beside_another(probe), beside_another(probe)) <= UNMOVED, "one answer leaks into the other")
    alone = probe.steady.logits([second])[0][-count - 1 :]
    require(probe.agree([beside_another(probe.steady)], [alone]), "an answer's logits differ from its own")
