"""What every contender trains on, and how its steps are timed."""

import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

MAX_SEQ_LEN = 2048
LEARNING_RATE = 1e-5
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Work:
    shape: dict[str, Any]
    examples_per_step: int
    microbatch_tokens: int

    def architecture(self) -> transformers.LlamaConfig:
        return transformers.LlamaConfig(**self.shape, max_position_embeddings=MAX_SEQ_LEN, tie_word_embeddings=True)

    def model(self, **arguments: Any) -> transformers.PreTrainedModel:
        """Random fp32 weights, for a peer."""
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            return transformers.AutoModelForCausalLM.from_config(self.architecture(), dtype=torch.float32, **arguments)

    def rows(self, steps: int) -> list[dict[str, list[int]]]:
        return random_rows(steps * self.examples_per_step, self.shape["vocab_size"])


def random_rows(count: int, vocabulary: int, fixed_length: int | None = None) -> list[dict[str, list[int]]]:
    """Lengths are log-normal unless fixed, and the first 20-60% of a row is prompt."""
    random = np.random.RandomState(0)
    rows = []
    for _ in range(count):
        length = fixed_length or int(np.clip(random.lognormal(np.log(450), 0.8), 8, MAX_SEQ_LEN))
        ids = random.randint(3, vocabulary, length).tolist()
        prompt = int(length * random.uniform(0.2, 0.6))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def _llama(width: int, layers: int, heads: int, key_heads: int, mlp: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
    }


WORKS = {
    "1b-full": Work(_llama(2048, 16, 32, 8, 8192, 128_256), examples_per_step=64, microbatch_tokens=16_384),
    # To try the script on a CPU.
    "tiny": Work(_llama(32, 1, 2, 1, 64, 256), examples_per_step=8, microbatch_tokens=4096),
}


@dataclass
class Stopwatch:
    """Call `step_ended` after each optimizer step, with that step's real tokens."""

    timed_steps: int
    steps: list[tuple[int, float]] = field(default_factory=list)
    """Each one's tokens and seconds."""
    blocking_save_seconds: float | None = None
    _last: float = field(default_factory=time.perf_counter)

    def step_ended(self, tokens: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.steps.append((tokens, now - self._last))
        self._last = now

    def tokens_per_second(self) -> float:
        return statistics.median(tokens / seconds for tokens, seconds in self.steps[WARM_UP_STEPS : self.timed_steps])
