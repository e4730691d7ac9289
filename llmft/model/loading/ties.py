"""Which of a model's names are one weight."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn
from transformers import PreTrainedModel


def tied_names(named_tensors: Iterable[tuple[str, torch.Tensor]]) -> list[list[str]]:
    """For each distinct tensor, all its names."""
    names = defaultdict(list)
    for name, tensor in list(named_tensors):
        names[id(tensor)].append(name)
    return list(names.values())


def tie(model: nn.Module, groups: list[list[str]]) -> None:
    """Make the names in each list one parameter, and untie it from all others."""
    for names in groups:
        first = model.get_parameter(names[0])
        parameter = nn.Parameter(first.detach(), first.requires_grad)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_parameter(attribute, parameter)


def note_untied_head(model: PreTrainedModel) -> None:
    """Correct the config, or loading the export would tie the head again and lose it."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or not getattr(model.config, "tie_word_embeddings", False):
        return
    if sum(parameter is head.weight for _, parameter in model.named_parameters(remove_duplicate=False)) == 1:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
