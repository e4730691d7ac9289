"""What a model's own generation config asks for, such as a penalty on repetition or a forced first token."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList

# They treat a row alike whatever its neighbours are, if it is padded with a token of its own.
_FOR_ANY_BATCH = ("RepetitionPenalty", "SuppressTokensLogits", "Temperature", "TopK", "TopP", "MinP", "Typical")
# These count its tokens too, so only where no padding comes before them.
_WITHOUT_PADDING = ("ForcedBOS", "ForcedEOS", "MinLength", "MinNewTokens", "NoRepeatNGram")


def stop_tokens_of(model: Any) -> list[int]:
    known = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [known] if isinstance(known, int) else list(known or [])


def own_processors(
    model: Any, prompt: torch.Tensor, new_tokens: int, stops: Sequence[int], temperature: float
) -> LogitsProcessorList:
    """As plain `generate` would make them for this prompt, but without a top-k that the model has not asked for."""
    top_k = model.generation_config.to_diff_dict().get("top_k", 0)
    return model.generate(
        input_ids=prompt[None],
        attention_mask=torch.ones_like(prompt[None]),
        custom_generate=_only_the_processors,
        max_new_tokens=new_tokens,
        eos_token_id=list(stops) or None,
        pad_token_id=next(iter(stops), 0),
        num_beams=1,
        num_return_sequences=1,
        use_cache=False,
        synced_gpus=False,
        **{"do_sample": True, "temperature": float(temperature), "top_k": top_k}
        if temperature
        else {"do_sample": False},
    )


def suit_batches(processors: LogitsProcessorList, are_alike: bool) -> bool:
    """Rows `are_alike` if their answers have no prompt before them, and the same limit."""
    return all(type(each).__name__.startswith(_FOR_ANY_BATCH + _WITHOUT_PADDING * are_alike) for each in processors)


def _only_the_processors(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> LogitsProcessorList:
    return logits_processor
