"""What every contender answers, and what makes a random model's answers end."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarking.pairs.work import PairWork
from benchmarking.work import WORKS, Work

STOP = 2
_PRIME = 2**31 - 1


@dataclass(frozen=True)
class AnswerWork:
    model: Work
    prompts_per_step: int = 32
    samples: int = 8
    task_rows: int = 1319
    prompt_length: int = 128
    shortest: int = 32
    longest: int = 512

    def prompts(self, count: int) -> list[list[int]]:
        return np.random.RandomState(0).randint(3, self.model.shape["vocab_size"], (count, self.prompt_length)).tolist()

    def tokenizer(self) -> Any:
        return PairWork("grpo", self.model, ()).tokenizer()

    def end_answers(self, model: Any) -> None:
        """At lengths that are spread evenly between the two, by a hash of the last token and its position."""

        def decide(module: Any, arguments: Any, options: dict[str, Any], outputs: Any) -> None:
            kept = options.get("logits_to_keep", 0)
            if torch.is_grad_enabled() or options.get("position_ids") is None or (type(kept) is int and not kept):
                return
            places = kept if torch.is_tensor(kept) else slice(-1, None)
            tokens, positions = (options[name][:, places].long() for name in ("input_ids", "position_ids"))
            length, stop = positions - self.prompt_length + 2, outputs.logits[..., STOP]
            chance = ((tokens * 48271 + positions * 69621) % _PRIME) ** 2 % _PRIME * 48271 % _PRIME / _PRIME
            ends = (length >= self.shortest) & (chance * (self.longest + 1 - length) < 1)
            stop.copy_(torch.where(length > 0, torch.where(ends, 1e4, -1e4), stop))

        model.register_forward_hook(decide, with_kwargs=True)


def reward(completion_ids: list[list[int]], **unused: Any) -> list[float]:
    """No group has the same for all its answers."""
    return [float(sum(ids) % 1000) for ids in completion_ids]


ANSWER_WORKS = {
    "1b": AnswerWork(WORKS["1b-full"]),
    # To try the script on a CPU.
    "tiny": AnswerWork(
        WORKS["tiny"], prompts_per_step=4, samples=4, task_rows=20, prompt_length=40, shortest=4, longest=24
    ),
}
