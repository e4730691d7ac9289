"""torchao's fp8 product with less traffic, for compiled blocks. The compiler's own transposing casts are slow."""

from typing import Any

import torch
from torchao.float8.float8_utils import amax_to_scale

from llmft.runtime import compat

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


class Float8Product(torch.autograd.Function):
    """`rows @ weight.T`. The card wants both factors contiguous along the sum, so backward needs transposes."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        rows_scale, weight_scale = _scale(rows, VALUES), _scale(weight, VALUES)
        left, *rows_transposed = cast(rows, rows_scale, VALUES, plain=True, transposed=weight.requires_grad)
        [right] = cast(weight, weight_scale, VALUES, plain=True, transposed=False)
        # The weight itself, which FSDP frees and gathers again.
        ctx.save_for_backward(rows_scale, weight_scale, weight, *rows_transposed)
        return compat.float8_product(left, right, rows_scale, weight_scale, rows.dtype, sums_coarsely=True)

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        rows_scale, weight_scale, weight, *rows_transposed = ctx.saved_tensors
        scale = _scale(d_output, GRADIENTS)
        left, *transposed = cast(d_output, scale, GRADIENTS, plain=True, transposed=len(rows_transposed) > 0)
        [right] = cast(weight, weight_scale, VALUES, plain=False, transposed=True)
        d_rows = compat.float8_product(left, right, scale, weight_scale, d_output.dtype)
        if not rows_transposed:
            return d_rows, None
        return d_rows, compat.float8_product(transposed[0], rows_transposed[0], scale, rows_scale, weight.dtype)


def _scale(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Row by row first, so that the compiler joins it to the kernel that makes the values.
    return amax_to_scale(values.abs().amax(1).amax(), dtype)


@torch.library.custom_op("llmft::cast_to_float8", mutates_args=())
def cast(
    values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> list[torch.Tensor]:
    """The scaled matrix and then its transpose, each if it is asked for."""
    results, limit = _empty_results(values, scale, dtype, plain, transposed), torch.finfo(dtype).max
    if values.is_cuda:
        from llmft.kernels.float8_triton import cast_into

        cast_into(values.contiguous(), scale, results[0] if plain else None, results[-1] if transposed else None, limit)
        return results
    scaled = (values.float() * scale).clamp(-limit, limit)
    sources = [scaled] * plain + [scaled.T] * transposed
    return [result.copy_(source) for result, source in zip(results, sources, strict=True)]


def _empty_results(
    values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> list[torch.Tensor]:
    shapes = [values.shape] * plain + [values.shape[::-1]] * transposed
    return [values.new_empty(shape, dtype=dtype) for shape in shapes]


cast.register_fake(_empty_results)
