"""What every contender trains on. The first step's rows are only for warming up."""

from dataclasses import dataclass

import numpy as np
import tokenizers
import transformers

from benchmarking.work import MAX_SEQ_LEN, WORKS, Work

Pair = dict[str, list[int]]
_STOP = 2


@dataclass(frozen=True)
class PairWork:
    objective: str
    model: Work
    batch_sizes: tuple[int, ...]
    """The rows in a microbatch of TRL's. It tries each, and its best counts."""
    steps: int = 8
    prompt_shares: tuple[float, float] = (0.2, 0.6)
    teacher: Work | None = None
    rows_per_step: int = 32

    def rows(self) -> list[Pair]:
        """Each answer ends with the stop token."""
        random, rows = np.random.RandomState(0), []
        for _ in range((1 + self.steps) * self.rows_per_step):
            length = int(np.clip(random.lognormal(np.log(450), 0.8), 8, MAX_SEQ_LEN))
            prompt = min(int(length * random.uniform(*self.prompt_shares)), length - 2)
            rejected = int(np.clip((length - prompt) * random.lognormal(0, 0.5), 2, MAX_SEQ_LEN - prompt))
            sizes = {"prompt": prompt, "chosen": length - prompt - 1, "rejected": rejected - 1}
            ids = {key: random.randint(3, self.model.shape["vocab_size"], size).tolist() for key, size in sizes.items()}
            rows.append({key: ids[key] + [_STOP] * (key != "prompt") for key in ids})
        return rows

    def tokenizer(self) -> transformers.PreTrainedTokenizerFast:
        """A word is its id."""
        words = {str(id_): id_ for id_ in range(3, self.model.shape["vocab_size"])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "?": 1, "</s>": _STOP} | words, "?"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


_1B, _8B, _TINY = (WORKS[name] for name in ("1b-full", "8b-lora", "tiny"))
PAIR_WORKS = {
    "dpo-1b": PairWork("dpo", _1B, (4, 8, 16)),
    "dpo-8b-lora": PairWork("dpo", _8B, (2, 4), steps=3),
    "dpo-1b-long-prompts": PairWork("dpo", _1B, (4, 8), prompt_shares=(0.9, 0.9)),
    "reward-1b": PairWork("reward", _1B, (4, 8, 16)),
    "distill-8b-into-1b": PairWork("distill", _1B, (2, 4), steps=4, teacher=_8B),
    # To try the script on a CPU.
    "tiny-dpo": PairWork("dpo", WORKS["tiny-lora"], (2,), steps=1, rows_per_step=4),
    "tiny-reward": PairWork("reward", _TINY, (2,), steps=1, rows_per_step=4),
    "tiny-distill": PairWork("distill", _TINY, (2,), steps=1, teacher=_TINY, rows_per_step=4),
}
