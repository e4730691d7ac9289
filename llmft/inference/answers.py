"""One answer from a model, whole or sharded."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase

from llmft.parallel import ranks
from llmft.runtime import muted


def answer(
    model: Any,
    prompt: Sequence[int],
    device: torch.device,
    max_new_tokens: int,
    stop_token_ids: Collection[int] = (),
    temperature: float = 0,
) -> list[int]:
    """Every rank must call this. The answer leaves out its stop token. At temperature 0 it is the likeliest tokens."""
    inner = model if hasattr(model, "generation_config") else model.model
    known = inner.generation_config.eos_token_id
    stops = sorted({*stop_token_ids, *([known] if isinstance(known, int) else known or [])})
    input_ids = torch.tensor([prompt], device=device)
    with torch.no_grad(), muted("transformers"):
        output = model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=max_new_tokens,
            eos_token_id=stops or None,
            pad_token_id=next(iter(stops), 0),
            # Each rank would go by its own clock.
            max_time=None,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            use_cache=True,
            synced_gpus=False,
            logits_processor=LogitsProcessorList([_AsRankZero()] if ranks.world_size() > 1 else []),
            **{"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False},
        )
    tokens = output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    return tokens[:-1] if tokens and tokens[-1] in stops else tokens


def text_of(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    # A model may have more rows than its tokenizer has tokens.
    return str(tokenizer.decode([token for token in ids if token < len(tokenizer)]))


class _AsRankZero(LogitsProcessor):
    """A rank that rounded its way to another token could stop alone, and the others would wait for it for ever."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        chosen = torch.full_like(scores, -torch.inf)
        chosen[:, ranks.largest(int(scores.argmax()) if ranks.rank() == 0 else 0)] = 0
        return chosen
