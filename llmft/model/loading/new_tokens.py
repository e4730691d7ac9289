"""Gives a model rows for tokens that were added to its tokenizer."""

from collections.abc import Mapping, Sequence

import torch
from transformers import PreTrainedModel

from llmft.runtime import muted

NewTokens = Mapping[int, Sequence[int]]
"""For each one's id, those of the pieces that spelled it before."""


@torch.no_grad()
def add_token_rows(model: PreTrainedModel, tokens: NewTokens) -> None:
    """Each new row is the mean of its pieces' rows, or without any, of all the known ones.

    That holds for a padded embedding's spare rows too: as they are, one can cost hundreds of nats.
    """
    if not tokens:
        return
    sizes = {name: weight.shape for name, weight in model.named_parameters()}
    count = len(model.get_input_embeddings().weight)  # type: ignore[arg-type]
    if max(tokens) >= count:
        with muted("transformers"):
            model.resize_token_embeddings(max(tokens) + 1, mean_resizing=False)
    # Some models have a further table for each layer.
    grown = (weight for name, weight in model.named_parameters() if weight.shape != sizes.get(name))
    known = min(*tokens, count)
    layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    for weight in {*(weight for layer in layers for weight in layer.parameters()), *grown}:
        weight[known : max(tokens) + 1] = weight[:known].mean(0)
        for token, pieces in tokens.items():
            if pieces := [piece for piece in pieces if piece < known]:
                weight[token] = weight[pieces].float().mean(0)
