"""The sizes of a model that its memory depends on, read from its modules. It may be on the meta device."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llmft.kernels.delta_rule import CHUNK
from llmft.model.checks.last_mlp import largest_part
from llmft.model.forward.recurrent import recurrent_layers
from llmft.model.loading.quantized import quantization_of
from llmft.model.lora.adapter import adapter_of
from llmft.model.lora.fused_layer import joins_products
from llmft.model.lora.nf4 import NF4Linear, NF4Stack
from llmft.runtime import compat


@dataclass(frozen=True)
class Weights:
    trained: int
    """A count of values, which are fp32."""
    frozen_bytes: int

    @classmethod
    def of(cls, weights: Iterable[torch.Tensor]) -> Self:
        weights = list(weights)
        return cls(
            trained=sum(weight.numel() for weight in weights if weight.requires_grad),
            frozen_bytes=sum(weight.numel() * weight.dtype.itemsize for weight in weights if not weight.requires_grad),
        )

    def size(self, bytes_a_trained_value: float = 4) -> float:
        return self.trained * bytes_a_trained_value + self.frozen_bytes


@dataclass(frozen=True)
class Shapes:
    total: Weights
    loaded_bytes: float
    """On rank 0's host, before they are sent."""
    block: Weights
    """Those of the largest block."""
    root: Weights
    """All outside the blocks."""
    head: Weights
    embedding: Weights
    is_tied: bool
    block_count: int
    width: int
    vocabulary: int
    attention_heads: int
    mixers: tuple[tuple[int, float], ...]
    """Of each layer that mixes tokens: its width, and how many tokens it spans at most."""
    block_products: float
    """The weights that each token is multiplied by in a block, on average."""
    saved_values: float
    """What a compiled block keeps of each token for backward, but for its own input."""
    redone_values: float
    """The products' inputs, which a compiled block works out again and any other keeps."""
    mlp_values: float
    """The part of `saved_values` that is its MLP's."""
    widest_values: float
    """A token's widest activation."""
    decoded_values: int
    """Those of the largest quantized weight."""
    quantized_values: int
    has_experts: bool
    is_all_adapted: bool
    """Whether each linear layer of the blocks has an adapter that can be fused with it."""

    @classmethod
    def of(cls, model: PreTrainedModel, block_names: Sequence[str]) -> Self:
        config: Any = model.config.get_text_config()
        blocks = [model.get_submodule(name) for name in block_names]
        in_blocks = {id(weight) for block in blocks for weight in block.parameters()}
        largest = max(blocks, key=lambda block: Weights.of(block.parameters()).size(), default=model)
        head, embedding = model.get_output_embeddings() or nn.Identity(), model.get_input_embeddings()
        layers = list(_layers(largest, config))
        width = getattr(config, "hidden_size", None) or min((inputs for inputs, _, _ in layers), default=1)
        inner = max((inputs * share for inputs, _, share in layers), default=width)
        # Each product's output but the last, the attention's, and a recurrent layer's convolution's.
        saved = sum(outputs * share for _, outputs, share in layers) + sum(_channels(largest))
        quantized = [module for module in model.modules() if isinstance(module, NF4Linear | NF4Stack)]
        heads = getattr(config, "num_attention_heads", None) or 0
        return cls(
            total=Weights.of(model.parameters()),
            loaded_bytes=_loaded_bytes(model, quantized),
            block=Weights.of(largest.parameters() if blocks else ()),
            root=Weights.of(weight for weight in model.parameters() if id(weight) not in in_blocks),
            head=Weights.of(head.parameters()),
            embedding=Weights.of(embedding.parameters()),
            is_tied=not set(head.parameters()).isdisjoint(embedding.parameters()),
            block_count=len(blocks),
            width=width,
            vocabulary=1 if isinstance(head, nn.Identity) else config.vocab_size,
            attention_heads=heads,
            mixers=tuple(mixer for block in blocks or [model] for mixer in _mixers(block, heads, width)),
            block_products=statistics.fmean(sum(map(math.prod, _layers(block, config))) for block in blocks or [model]),
            saved_values=saved,
            redone_values=2 * width + inner,
            mlp_values=sum(outputs * share for _, outputs, share in _layers(largest_part(largest), config)),
            has_experts=any(share != 1 for *_, share in layers),
            is_all_adapted=all(map(_is_all_adapted, blocks)),
            widest_values=max(inner, width),
            decoded_values=max((2 * layer.codes.nbytes for layer in quantized), default=0),
            quantized_values=sum(2 * layer.codes.nbytes for layer in quantized),
        )


def _loaded_bytes(model: PreTrainedModel, quantized: Sequence[nn.Module]) -> float:
    """The source is taken to be in bf16, unless it is quantized. What needs no casting stays in its files."""
    adapter, is_decoded = adapter_of(model), quantization_of(model.config)
    plain, dtype = (adapter.merged_structure, adapter.frozen_dtype) if adapter else (model, torch.float32)
    is_cast = adapter and (adapter.config.use_dora if is_decoded else dtype != torch.bfloat16)
    if is_cast or not compat.MAPS_WEIGHTS:
        return plain.num_parameters() * dtype.itemsize
    made = [weight.numel() for weight in plain.parameters() if weight.ndim == 3 or is_decoded]
    # The largest that is stacked or decoded, beside its parts.
    converting = 2 * dtype.itemsize * max(made, default=0)
    return converting + sum(Weights.of(layer.parameters()).size() for layer in quantized)


def _is_all_adapted(block: nn.Module) -> bool:
    adapted = {part for layer in block.modules() if joins_products(layer) for part in layer.modules()}
    return all(part in adapted for part in block.modules() if isinstance(part, nn.Linear))


def _channels(block: nn.Module) -> list[int]:
    parts = (part for layer in recurrent_layers(block) for part in layer.children())
    return [part.in_channels for part in parts if isinstance(part, nn.Conv1d)]


def _mixers(block: nn.Module, heads: int, width: int) -> Iterable[tuple[int, float]]:
    """A recurrent layer's kernels do about the work of attention within a chunk."""
    yield from ((channels, CHUNK) for channels in _channels(block))
    recurrent = recurrent_layers(block)
    attention = [layer for layer in block.modules() if "Attention" in type(layer).__name__ and layer not in recurrent]
    # One is often wrapped in another.
    for layer in attention[-1:] if heads else ():
        size = getattr(layer, "head_dim", None)
        yield heads * size if size else width, getattr(layer, "sliding_window", None) or math.inf


def _layers(block: nn.Module, config: Any) -> Iterable[tuple[int, int, float]]:
    """Each matrix product's inputs and outputs, and how often a token goes through it."""
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
    shares = {
        id(module): chosen / len(experts)
        for name, experts in block.named_modules()
        if isinstance(experts, nn.ModuleList) and name.endswith("experts")
        for module in experts.modules()
    }
    for name, module in block.named_modules():
        if ".lora_" in name:
            continue
        if isinstance(module, nn.Linear | NF4Linear):
            yield module.in_features, module.out_features, shares.get(id(module), 1)
        elif isinstance(module, Conv1D):
            yield module.nx, module.nf, 1
        elif "expert" in name:
            stacks = [
                *module.parameters(recurse=False),
                *(part for part in module.children() if type(part) is NF4Stack),
            ]
            for rows, columns in (stack.shape[1:] for stack in stacks if len(stack.shape) == 3):
                yield (rows, columns, chosen) if getattr(module, "is_transposed", False) else (columns, rows, chosen)
