"""Sorts requests into batches that fit into memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llmft.batches.request import Request
from llmft.inference.checks import Decoding

# A prompt may be padded by its own length and so many tokens more.
_FREE_PADDING = 256
# Of the model's width: what a prompt's token takes within a block.
_BYTES_A_VALUE = 64


@dataclass(frozen=True)
class Batching:
    decoding: Decoding
    architecture: Any
    most_rows: int
    room: float
    longest: float
    """The model's limit, which a padded prompt and another row's answer must keep together too."""

    def batches(self, requests: Sequence[Request]) -> list[list[int]]:
        """Numbers of requests. Those with one prompt are neighbours."""
        batches: list[list[int]] = []
        prompts, new_tokens = 0, 0
        for number in sorted(range(len(requests)), key=lambda at: (len(requests[at].prompt), requests[at].prompt)):
            request, batch = requests[number], batches[-1] if batches else []
            prompts += not batch or request.prompt != requests[batch[-1]].prompt
            new_tokens = max(new_tokens, request.max_new_tokens)
            if batch and self._fits(len(batch) + 1, prompts, len(requests[batch[0]].prompt), request, new_tokens):
                batch.append(number)
            else:
                batches.append([number])
                prompts, new_tokens = 1, request.max_new_tokens
        return batches

    def _fits(self, rows: int, prompts: int, shortest: int, request: Request, new_tokens: int) -> bool:
        way, config, length = self.decoding, self.architecture, len(request.prompt)
        if rows > self.most_rows or length > (2 * shortest + _FREE_PADDING if way.pads else shortest):
            return False
        total, heads = length + new_tokens, getattr(config, "num_attention_heads", 0)
        at_once = prompts * length if way.caches else rows * total
        work = at_once * (_BYTES_A_VALUE * getattr(config, "hidden_size", 0) + 4 * heads * length)
        of_prompts = prompts * (length * way.bytes_a_token + way.bytes_a_row)
        # A quarter more, for the copies that a layer makes of its cache.
        held = rows * (1.25 * (total * way.bytes_a_token + way.bytes_a_row) + 16 * config.vocab_size)
        # With a cache, the work on the prompts is over before that grows.
        return total <= self.longest and of_prompts + (max(work, held) if way.caches else work + held) <= self.room
