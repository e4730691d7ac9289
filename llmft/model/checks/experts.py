"""Tries the grouped products on the device, whose kernels differ by GPU and by type."""

import itertools
from typing import Any

import torch

from llmft.config.adapter import KEY
from llmft.kernels.grouped_product import Stack, grouped_product, routes_of
from llmft.model.checks.probe import Probe, difference, problem_of, require
from llmft.model.experts.layers import use_triton_products, uses_grouped_products
from llmft.model.lora.experts import adapters_of
from llmft.model.lora.nf4 import NF4Stack
from llmft.runtime import ConfigError, say

_TOKENS, _CHOSEN, _WIDTH = 150, 2, 144
_ROUNDING = 0.02


def require_grouped_products(probe: Probe) -> None:
    """Every rank must call this. Where they fail, plain experts go back to their own loop."""
    model = probe.model.model
    if not uses_grouped_products(model):
        return
    if probe.device.type == "cuda" and probe.paths.compute_dtype != torch.float32:
        if (problem := problem_of(lambda: _check(probe, in_triton=True))) is None:
            use_triton_products(model)
            return
        say(f"The experts take torch's grouped products, since llmft's own fail here: {problem}.")
    if (problem := problem_of(lambda: _check(probe, in_triton=False))) is None:
        return
    if adapters_of(model) or any(isinstance(part, NF4Stack) for part in model.modules()):
        raise ConfigError(
            f"{KEY}: adapters and NF4 on experts need torch's grouped products, and here {problem}; "
            "set target_parameters=[] and remove model.quantization."
        )
    say(f"The experts run one by one, since torch's grouped products fail here: {problem}.")
    model.set_experts_implementation("eager")


@torch.enable_grad()
def _check(probe: Probe, in_triton: bool) -> None:
    """With the model's own number of experts and rank, since the kernels are built for those."""
    device, dtype, model = probe.device, probe.paths.compute_dtype, probe.model.model
    layer: Any = next(part for part in model.modules() if hasattr(part, "is_transposed"))
    count, transposes = layer.num_experts, not layer.is_transposed
    ranks = {rank for adapter in adapters_of(model).values() for rank in adapter.r.values()}
    # Skewed, so that one run has several tiles and every second one is empty.
    chosen = (torch.rand(_TOKENS, _CHOSEN, device=device) ** 8 * count).long() // 2 * 2
    routes, order = routes_of(chosen, count)
    for rank, spreads in itertools.product(ranks or [0], [True, False]):
        shapes = (_TOKENS * (1 if spreads else _CHOSEN),), (count, _WIDTH), *[(count, rank)] * (2 if rank else 0)
        leaves = [torch.randn(*shape, _WIDTH, device=device).to(dtype).float().requires_grad_() for shape in shapes]
        states, values, *factors = leaves
        stack, adapter = Stack(values.to(dtype), None, _WIDTH, transposes), (*factors,) or None
        ours = grouped_product(states.to(dtype), routes, stack, adapter, spreads, in_triton)  # type: ignore[arg-type]
        matrices = (values.mT if transposes else values) + (factors[0].mT @ factors[1] if rank else 0)
        rows = states[routes.tokens] if spreads else states
        plain = (rows.unsqueeze(1) @ matrices[chosen.flatten()[order]]).squeeze(1)
        plain = plain if spreads else plain[routes.places].sum(1)
        direction = torch.randn_like(plain)
        actual, expected = ([out, *torch.autograd.grad(out, leaves, direction)] for out in (ours.float(), plain))
        require(max(map(difference, actual, expected)) <= _ROUNDING, "they differ from a loop's")
