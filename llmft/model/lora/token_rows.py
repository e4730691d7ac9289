"""Trains the rows of a frozen embedding and head for tokens that the base lists but has never learned.

It is peft's `trainable_token_indices`, but for peft's layers, which copy the whole matrix and take its whole gradient.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

ROWS = "trained_rows"
# Relative to a row's size. SmolLM2's unused chat tokens are 0.02 from each other, and 0.12 once it has been tuned.
_ALIKE, _EMPTY = 0.05, 1e-3
_SKETCH_COLUMNS, _ROWS_AT_ONCE = 32, 1024


def has_trained_rows(layer: Any) -> bool:
    return hasattr(layer, ROWS)


def frozen_token_layers(model: Any, was_tied: bool) -> list[Any]:
    """Those of the embedding and the head that nothing else trains."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [head] if type(head) is nn.Linear and not head.weight.requires_grad else []
    is_plain = type(embedding) is nn.Embedding or (
        isinstance(embedding, nn.Embedding) and hasattr(embedding, "embed_scale")
    )
    # peft would give a tied embedding's rows to the head too.
    return (
        [embedding, *layers] if is_plain and not embedding.weight.requires_grad and (layers or not was_tied) else layers
    )


@torch.no_grad()
def untrained_tokens(layers: Sequence[Any], used: np.ndarray | None, added: Collection[int]) -> list[int]:
    """Those among `used`, or among all if that is not known, whose row is empty or as good as another token's.

    Training treats all tokens that it never sees alike. Most are among the tokenizer's `added` ones.
    """
    found: set[int] = set()
    for weight in {layer.weight for layer in layers}:
        sketch = weight[:, :_SKETCH_COLUMNS].float().contiguous()
        sizes = sketch.norm(dim=1)
        is_empty = sizes <= _EMPTY * sizes.median()
        _, groups, counts = np.unique(sketch.numpy().view(f"V{sketch[0].nbytes}")[:, 0], False, True, True)
        is_suspect = torch.from_numpy(counts[groups] > 1) | is_empty
        is_suspect[[token for token in added if token < len(weight)]] = True
        if not len(suspects := is_suspect.nonzero()[:, 0]):
            continue
        for tokens in (suspects if used is None else torch.from_numpy(used)).split(_ROWS_AT_ONCE):
            distances = torch.cdist(sketch[tokens], sketch[suspects]).masked_fill_(
                tokens[:, None] == suspects, torch.inf
            )
            rows, nearest = weight[tokens].float(), suspects[distances.argmin(1)]
            is_alike = (nearest != tokens) & ((rows - weight[nearest]).norm(dim=1) <= _ALIKE * rows.norm(dim=1))
            found.update(tokens[is_alike | is_empty[tokens]].tolist())
    # Its row is empty on purpose.
    return sorted(found - {getattr(layer, "padding_idx", None) for layer in layers})


def train_rows(layers: Sequence[Any], token_ids: Sequence[int]) -> None:
    """Each layer gets copies of its rows, which stand in for them. Tied layers share theirs."""
    ids, copies = torch.tensor(token_ids), dict[torch.Tensor, nn.Parameter]()
    for layer in layers:
        rows = nn.Parameter(layer.weight.detach()[ids].float())
        layer.register_parameter(ROWS, copies.setdefault(layer.weight, rows))
        layer.register_buffer("trained_ids", ids.clone(), persistent=False)
        if isinstance(layer, nn.Embedding):
            places = torch.full([len(layer.weight)], -1).index_copy_(0, ids, torch.arange(len(ids)))
            layer.register_buffer("trained_places", places, persistent=False)
            layer.register_forward_hook(_embedded)
        else:
            layer.register_forward_hook(lambda head, inputs, output: with_trained_rows(head, inputs[0], output))


def with_trained_rows(head: Any, states: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """`output` is what the head's frozen weight gives for `states`."""
    if not has_trained_rows(head):
        return output
    bias = None if head.bias is None else head.bias[head.trained_ids]
    own = nn.functional.linear(states, head.trained_rows.to(head.weight.dtype), bias)
    return output.index_copy(-1, head.trained_ids, own.to(output.dtype))


def _embedded(embedding: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    places = embedding.trained_places[inputs[0]]
    # In fp32, in which a frequent token's gradients are then added up.
    own = nn.functional.embedding(places.clamp(min=0), embedding.trained_rows.float()).to(output.dtype)
    scale = getattr(embedding, "embed_scale", 1)
    return torch.where(
        places.unsqueeze(-1) < 0, output, own * (scale.to(own.dtype) if torch.is_tensor(scale) else scale)
    )
