"""What every contender trains on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

MAX_SEQ_LEN = 2048
LEARNING_RATE = 1e-5
LORA: dict[str, Any] = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}

Rows = list[dict[str, list[int]]]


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
        return "num_experts_per_tok" in self.shape

    @property
    def packs_anywhere(self) -> bool:
        """Whether plain causal flash attention is all that a packed row needs."""
        return self.shape.keys().isdisjoint(["sliding_window", "linear_num_value_heads"])

    @property
    def lora(self) -> dict[str, Any]:
        stacks = ["gate_up_proj", "down_proj"]
        on_experts = {"target_modules": [f"{name}_proj" for name in "qkvo"], "target_parameters": stacks}
        return LORA | (on_experts | {"rank_pattern": dict.fromkeys(stacks, 8)} if self.has_experts else {})

    @property
    def max_seq_len(self) -> int:
        return self.fixed_length or MAX_SEQ_LEN

    def architecture(self) -> transformers.PretrainedConfig:
        return transformers.AutoConfig.for_model(**self.shape, max_position_embeddings=self.max_seq_len)

    def placement(self) -> tuple[str, torch.dtype]:
        """Of a peer's weights: fp32 masters, or on a GPU a bf16 base."""
        on_gpu = torch.cuda.is_available()
        return "cuda" if on_gpu else "cpu", torch.bfloat16 if self.trains_adapter and on_gpu else torch.float32

    def model(
        self, auto_class: Any = transformers.AutoModelForCausalLM, **arguments: Any
    ) -> transformers.PreTrainedModel:
        """Random weights, for a peer."""
        device, dtype = self.placement()
        (architecture := self.architecture()).num_labels = 1
        with torch.device(device):
            return auto_class.from_config(architecture, dtype=dtype, **arguments)

    def rows(self, steps: int) -> Rows:
        return random_rows(steps * self.examples_per_step, self.shape["vocab_size"], self.fixed_length)


def random_rows(count: int, vocabulary: int, fixed_length: int | None = None) -> Rows:
    """Lengths are log-normal unless fixed, and the first 20-60% of a row is prompt."""
    random = np.random.RandomState(0)
    rows = []
    for _ in range(count):
        length = fixed_length or int(np.clip(random.lognormal(np.log(450), 0.8), 8, MAX_SEQ_LEN))
        ids = random.randint(3, vocabulary, length).tolist()
        prompt = int(length * random.uniform(0.2, 0.6))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def numbered_tokenizer(size: int) -> Any:
    """The rows are tokens already, but the peers want one."""
    words = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"word{number}": number for number in range(3, size)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<s>")),
        pad_token="<pad>",
        eos_token="</s>",
    )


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


def _with_experts(shape: dict[str, Any], count: int, chosen: int = 2) -> dict[str, Any]:
    return shape | {"model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": chosen}


_1B, _TINY = _llama(2048, 16, 32, 8, 8192, 128_256), _llama(32, 1, 2, 1, 64, 256)
_8B = _llama(4096, 32, 32, 8, 14_336, 128_256, is_tied=False)
_QWEN3_5 = _llama(2048, 24, 8, 2, 6144, 248_320) | {"model_type": "qwen3_5_text", "linear_num_value_heads": 16}
_GPT_OSS = _with_experts(_llama(2880, 24, 64, 8, 2880, 201_088, is_tied=False), 32, 4)
_GPT_OSS |= {"model_type": "gpt_oss", "head_dim": 64, "sliding_window": 128}
_GEMMA4 = _llama(2560, 42, 8, 2, 10_240, 262_144) | {"model_type": "gemma4_text", "sliding_window": 512}
_GEMMA4 |= {"num_kv_shared_layers": 18, "final_logit_softcapping": 30.0}
_QWEN3_MOE = _with_experts(_llama(2048, 48, 32, 4, 6144, 151_936, is_tied=False), 128, 8)
_QWEN3_MOE |= {"model_type": "qwen3_moe", "head_dim": 128, "moe_intermediate_size": 768}
WORKS = {
    "1b-full": Work(_1B, examples_per_step=64, microbatch_sizes=(16_384, 32_768, 40_960)),
    "8b-lora": Work(_8B, 32, (8192, 10_240), trains_adapter=True),
    "3b-full": Work(_llama(3072, 28, 24, 8, 8192, 128_256), 64, (16_384,)),
    "opt-1.3b": Work(_opt(2048, 24, 32, 50_272), 64, (16_384, 24_576)),
    "experts": Work(_with_experts(_llama(1024, 16, 16, 4, 2048, 32_000), 16), 64, (16_384, 24_576)),
    "1b-long": Work(_1B, 4, (16_384, 32_768), fixed_length=16_384),
    "8b-lora-64k": Work(_8B, 1, (65_536,), trains_adapter=True, fixed_length=65_536),
    "qwen3.5-2b-full": Work(_QWEN3_5, 64, (8192, 12_288)),
    "qwen3.5-2b-lora": Work(_QWEN3_5, 64, (16_384,), trains_adapter=True),
    "gpt-oss-20b-lora": Work(_GPT_OSS, 32, (4096, 8192), trains_adapter=True),
    "gemma4-e4b-lora": Work(_GEMMA4, 32, (8192, 16_384), trains_adapter=True),
    "qwen3-30b-a3b-lora": Work(_QWEN3_MOE, 32, (4096, 8192), trains_adapter=True),
    # To try the script on a CPU.
    "tiny": Work(_TINY, 8, (4096, 6144)),
    "tiny-lora": Work(_TINY, 8, (4096,), trains_adapter=True),
    "tiny-opt": Work(_opt(32, 1, 2, 256), 8, (4096,)),
    "tiny-experts": Work(_with_experts(_TINY, 4), 8, (4096,), fixed_length=64),
    "tiny-experts-lora": Work(_with_experts(_TINY, 4) | {"sliding_window": 16}, 8, (4096,), True, fixed_length=64),
}
