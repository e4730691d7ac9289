"""torchao's fp8 product with less traffic, for compiled blocks. The compiler's own transposing casts are slow."""

from typing import Any

import torch
from torchao.float8.float8_utils import amax_to_scale

from llmft.kernels.float8_casts import GRADIENTS, VALUES, cast
from llmft.runtime import compat


class Float8Product(torch.autograd.Function):
    """`rows @ weight.T`. The card wants both factors contiguous along the sum, so backward needs transposes."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        rows_scale, weight_scale = _scale(rows, VALUES), _scale(weight, VALUES)
        [left] = cast(rows, rows_scale, VALUES, plain=True, transposed=False)
        [right] = cast(weight, weight_scale, VALUES, plain=True, transposed=False)
        # Not their casts: FSDP frees the weight and gathers it again, and the compiler works most rows out again.
        ctx.save_for_backward(rows_scale, weight_scale, weight, rows if weight.requires_grad else None)
        return compat.float8_product(left, right, 1 / rows_scale, 1 / weight_scale, rows.dtype, sums_coarsely=True)

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        rows_scale, weight_scale, weight, rows = ctx.saved_tensors
        scale = _scale(d_output, GRADIENTS)
        left, *transposed = cast(d_output, scale, GRADIENTS, plain=True, transposed=rows is not None)
        [right] = cast(weight, weight_scale, VALUES, plain=False, transposed=True)
        d_rows = compat.float8_product(left, right, 1 / scale, 1 / weight_scale, d_output.dtype, sums_coarsely=True)
        if rows is None:
            return d_rows, None
        [right] = cast(rows, rows_scale, VALUES, plain=False, transposed=True)
        return d_rows, compat.float8_product(transposed[0], right, 1 / scale, 1 / rows_scale, weight.dtype)


def _scale(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Row by row first, so that the compiler joins it to the kernel that makes the values.
    return amax_to_scale(values.abs().amax(1).amax(), dtype)
