"""Gives a model rows for tokens that were added to its tokenizer."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from llmft.runtime import muted


@torch.no_grad()
def add_token_rows(model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    """Each new row is the mean of the known ones, so that its token starts as no likelier than most.

    That holds for a padded embedding's spare rows too: as they are, one can cost hundreds of nats.
    """
    if not token_ids:
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    known = min(*token_ids, len(embedding.weight))  # type: ignore[arg-type]
    if max(token_ids) >= len(embedding.weight):  # type: ignore[arg-type]
        with muted("transformers"):
            model.resize_token_embeddings(max(token_ids) + 1, mean_resizing=False)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for weight in {*embedding.parameters(), *head.parameters()}:
        weight[known : max(token_ids) + 1] = weight[:known].mean(0)
