"""What a model is asked to answer, and the answer as something to train on."""

from dataclasses import dataclass

import numpy as np

from llmft.batches.sample import TokenSequence, trained_on


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_new_tokens: int
    seed: int = 0
    """All the randomness of its answer."""

    def with_answer(self, answer: list[int]) -> TokenSequence:
        return trained_on(np.array([*self.prompt, *answer], np.int32), [slice(len(self.prompt), None)])


def room_for_an_answer(prompt_length: int, max_seq_len: int, has_encoder: bool) -> int:
    """A decoder of its own starts with one token."""
    return (max_seq_len - 1) * (prompt_length <= max_seq_len) if has_encoder else max_seq_len - prompt_length


def seed_of(*numbers: int) -> int:
    """Below 2**63."""
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0]) >> 1
