"""Trains the rows of a frozen embedding and head for chosen tokens, and finds those that the base has never learned.

It is peft's `trainable_token_indices`, but for peft's layers, which copy the whole matrix and take its whole gradient.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from llmft.config.adapter import KEY
from llmft.runtime import ConfigError, listed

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
    is_frozen = is_plain_embedding(embedding) and not embedding.weight.requires_grad
    # peft would give a tied embedding's rows to the head too.
    return [embedding, *layers] if is_frozen and (layers or not was_tied) else layers


def frozen_tables(model: Any) -> list[Any]:
    """The further embedding that some models have for their layers. It grows with new tokens too."""
    tables = filter(None, (getattr(module, "embed_tokens_per_layer", None) for module in model.modules()))
    return [table for table in tables if is_plain_embedding(table) and not table.weight.requires_grad]


def is_plain_embedding(layer: Any) -> bool:
    return type(layer) is nn.Embedding or (isinstance(layer, nn.Embedding) and hasattr(layer, "embed_scale"))


def rows_by_layer(model: Any, setting: list[int] | dict[str, list[int]] | None, was_tied: bool) -> dict[str, list[int]]:
    """`trainable_token_indices`, by whole names. As in peft, a list is for the embedding and a tied head."""
    key, embedding = f"{KEY}.trainable_token_indices", model.get_input_embeddings()
    names = {layer: name for name, layer in model.named_modules()}
    at_the_ends = {names[layer]: layer for layer in frozen_token_layers(model, was_tied)}
    layers, rows = at_the_ends | {names[table]: table for table in frozen_tables(model)}, {}
    for end, ids in ({names[embedding]: setting} if isinstance(setting, list) else setting or {}).items():
        if (name := next((name for name in layers if f".{name}".endswith(f".{end}")), None)) is None:
            fix = f"choose among {listed(layers, 'and')}" if layers else "remove the key"
            raise ConfigError(f"{key}: {end} is no plain embedding or head that is otherwise frozen; {fix}.")
        if max(ids, default=0) >= (count := len(layers[name].weight)):
            raise ConfigError(f"{key}: {name} has no row {max(ids)}, only {count:,}; see tokenizer.add_tokens.")
        rows[name] = ids
    if was_tied and (tied := [rows[name] for name in at_the_ends if name in rows]):
        if any(ids != rows.get(names[embedding]) for ids in tied):
            raise ConfigError(f"{key}: the head is tied to the embedding and has the same rows; give one list.")
        return rows | dict.fromkeys(at_the_ends, rows[names[embedding]])
    return rows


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


def train_rows(token_ids: Mapping[Any, Sequence[int]]) -> None:
    """Each layer gets copies of its rows, which stand in for them. Tied layers share theirs."""
    copies = dict[torch.Tensor, nn.Parameter]()
    for layer in token_ids:
        ids = torch.tensor(token_ids[layer])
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
