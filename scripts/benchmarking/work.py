"""What every contender trains on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

MAX_SEQ_LEN = 2048
LEARNING_RATE = 1e-5
LORA: dict[str, Any] = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


@dataclass(frozen=True)
class Work:
    shape: dict[str, Any]
    examples_per_step: int
    microbatch_sizes: tuple[int, ...]
    """In tokens. Tuned TRL tries each, and its best counts. Others that do not measure their own take the first."""
    trains_adapter: bool = False
    fixed_length: int | None = None

    @property
    def microbatch_tokens(self) -> int:
        return self.microbatch_sizes[0]

    @property
    def has_experts(self) -> bool:
        return "num_local_experts" in self.shape

    @property
    def max_seq_len(self) -> int:
        return self.fixed_length or MAX_SEQ_LEN

    def architecture(self) -> transformers.PretrainedConfig:
        return transformers.AutoConfig.for_model(**self.shape, max_position_embeddings=self.max_seq_len)

    def model(self, **arguments: Any) -> transformers.PreTrainedModel:
        """Random weights, for a peer: fp32 masters, or on a GPU a bf16 base."""
        on_gpu = torch.cuda.is_available()
        dtype = torch.bfloat16 if self.trains_adapter and on_gpu else torch.float32
        with torch.device("cuda" if on_gpu else "cpu"):
            return transformers.AutoModelForCausalLM.from_config(self.architecture(), dtype=dtype, **arguments)

    def rows(self, steps: int) -> list[dict[str, list[int]]]:
        return random_rows(steps * self.examples_per_step, self.shape["vocab_size"], self.fixed_length)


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


def _llama(
    width: int, layers: int, heads: int, key_heads: int, mlp: int, vocabulary: int, is_tied: bool = True
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "tie_word_embeddings": is_tied,
    }


def _opt(width: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads, "ffn_dim": 4 * width}
    return {"model_type": "opt", "vocab_size": vocabulary, **sizes}


def _with_experts(shape: dict[str, Any], count: int) -> dict[str, Any]:
    return shape | {"model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": 2}


_1B, _TINY = _llama(2048, 16, 32, 8, 8192, 128_256), _llama(32, 1, 2, 1, 64, 256)
_8B = _llama(4096, 32, 32, 8, 14_336, 128_256, is_tied=False)
WORKS = {
    "1b-full": Work(_1B, examples_per_step=64, microbatch_sizes=(16_384, 32_768, 40_960)),
    "8b-lora": Work(_8B, 32, (8192, 10_240), trains_adapter=True),
    "3b-full": Work(_llama(3072, 28, 24, 8, 8192, 128_256), 64, (16_384,)),
    "opt-1.3b": Work(_opt(2048, 24, 32, 50_272), 64, (16_384, 24_576)),
    "experts": Work(_with_experts(_llama(1024, 16, 16, 4, 2048, 32_000), 16), 64, (16_384, 24_576)),
    "1b-long": Work(_1B, 4, (16_384, 32_768), fixed_length=16_384),
    # To try the script on a CPU.
    "tiny": Work(_TINY, 8, (4096, 6144)),
    "tiny-lora": Work(_TINY, 8, (4096,), trains_adapter=True),
    "tiny-opt": Work(_opt(32, 1, 2, 256), 8, (4096,)),
    "tiny-experts": Work(_with_experts(_TINY, 4), 8, (4096,), fixed_length=64),
}
