"""Compares our fp8 casts with torch's, bit for bit. In a block's results, fp8's own rounding would hide a fault."""

import itertools

import torch

from llmft.model.checks.probe import require


def check_float8_casts(device: torch.device) -> None:
    from llmft.kernels.float8_product import GRADIENTS, VALUES, cast

    values, scale = torch.randn(272, 144) * torch.randn(272, 144).exp(), torch.tensor(100.0)
    kinds = (torch.float32, VALUES), (torch.bfloat16, VALUES), (torch.bfloat16, GRADIENTS)
    for (source, dtype), outputs in itertools.product(kinds, [(True, True), (True, False), (False, True)]):
        actual = cast(values.to(device, source), scale.to(device), dtype, *outputs)
        expected = cast(values.to(source), scale, dtype, *outputs)
        for ours, torchs in zip(actual, expected, strict=True):
            require(torch.equal(ours.cpu().float(), torchs.float()), "our fp8 casts differ from torch's")
