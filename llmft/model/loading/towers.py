"""The parts of a multimodal model that text does not pass through, and the text part's place among them."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText, PretrainedConfig, PreTrainedModel


def tower_names(model: Any) -> list[str]:
    """Of the modules beside a multimodal model's text model: its towers, and what projects their output."""
    text = model.config.get_text_config()
    if model.config.is_encoder_decoder or text is model.config:
        return []
    names = (name for name, part in model.named_modules() if isinstance(part, PreTrainedModel) and part.config is text)
    if (own := next(names, None)) is None:
        return []
    parent, others = (
        own.rpartition(".")[0],
        {type(getattr(model.config, key, None)) for key in model.config.sub_configs},
    )
    for_text = {model.get_submodule(own), model.get_input_embeddings(), model.get_output_embeddings()}
    return [
        f"{parent}.{name}".removeprefix(".")
        for name, part in model.get_submodule(parent).named_children()
        if for_text.isdisjoint(part.modules()) and any(True for _ in part.parameters())
        # A projection with an embedding has tokens of its own, which a text may hold.
        if type(getattr(part, "config", None)) in others - {type(None), type(text)}
        or not any(isinstance(layer, nn.Embedding) for layer in part.modules())
    ]


def drop_towers(model: Any, stored: Collection[str]) -> None:
    """An export takes them from the source. `stored` names the weights of the checkpoint that the run goes on from."""
    for name in tower_names(model):
        if not any(weight.startswith(f"{name}.") for weight in stored):
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, None)


@contextlib.contextmanager
def towers_aside(model: Any) -> Iterator[None]:
    towers = {name: model.get_submodule(name) for name in tower_names(model)}
    drop_towers(model, ())
    yield
    for name, tower in towers.items():
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, tower)


def names_in_the_whole_model(text_model: Any, architecture: PretrainedConfig) -> dict[str, str]:
    """How the names of the layers and of the head start in `text_model`, and in the class that has the towers too."""
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(copy.deepcopy(architecture))

    def starts(model: Any) -> list[str]:
        names = {module: name for name, module in model.named_modules()}
        stack = names[model.get_input_embeddings()].rpartition(".")[0]
        return [f"{name}." for name in (stack, names.get(model.get_output_embeddings(), "lm_head"))]

    return {own: other for own, other in zip(starts(text_model), starts(whole), strict=True) if own != other}
