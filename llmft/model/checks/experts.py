"""Tries the grouped products on the device, whose kernel differs by GPU and by type."""

import torch

from llmft.config.adapter import KEY
from llmft.kernels.grouped_product import grouped_product
from llmft.model.checks.probe import Probe, difference, problem_of, require
from llmft.model.experts.layers import uses_grouped_products
from llmft.model.lora.experts import adapters_of
from llmft.model.lora.nf4 import NF4Stack
from llmft.runtime import ConfigError, say

_COUNTS = [0, 37, 1, 0, 130]
_ROUNDING = 0.02


def require_grouped_products(probe: Probe) -> None:
    """Every rank must call this. Where they fail, plain experts go back to their own loop."""
    model = probe.model.model
    if not uses_grouped_products(model) or (problem := problem_of(lambda: _check(probe))) is None:
        return
    if adapters_of(model) or any(isinstance(part, NF4Stack) for part in model.modules()):
        raise ConfigError(
            f"{KEY}: adapters and NF4 on experts need torch's grouped products, and here {problem}; "
            "set target_parameters=[] and remove model.quantization."
        )
    say(f"The experts run one by one, since torch's grouped products fail here: {problem}.")
    model.set_experts_implementation("eager")


@torch.enable_grad()
def _check(probe: Probe) -> None:
    device, dtype, rows = probe.device, probe.paths.compute_dtype, sum(_COUNTS)
    ends = torch.tensor(_COUNTS, device=device).cumsum(0, dtype=torch.int32)
    for transposes in (False, True):
        direction, states, stack = (
            torch.randn(shape, device=device).to(dtype).float().requires_grad_()
            for shape in ((rows, 8), (rows, 72), (len(_COUNTS), 72, 8))
        )
        ours = grouped_product(states.to(dtype), (stack.mT if transposes else stack).to(dtype), ends, transposes)
        plain = torch.cat([part @ matrix for part, matrix in zip(states.split(_COUNTS), stack, strict=True)])
        actual, expected = (
            [out, *torch.autograd.grad(out, [states, stack], direction)] for out in (ours.float(), plain)
        )
        require(max(map(difference, actual, expected)) <= _ROUNDING, "they differ from a loop's")
