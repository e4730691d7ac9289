"""The calls of flash-linear-attention's kernels for the gated delta rule."""

import functools
import pkgutil
from typing import Any

import torch
from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
from fla.utils import IS_NVIDIA_HOPPER

# The library would build about 90 variants of its kernels to time them, which takes minutes. These won on an H100.
_OWN, _COMMON = "fla.ops.gated_delta_rule", "fla.ops.common"
_ON_HOPPER = {
    "fla.ops.utils.cumsum:chunk_local_cumsum_scalar_kernel": (2, 3, {}),
    f"{_OWN}.chunk_fwd_intra:chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": (1, 3, {"BK": 32}),
    f"{_OWN}.chunk_fwd_intra:chunk_gated_delta_rule_fwd_kernel_inter_solve": (2, 3, {"BK": 64, "BV": 64}),
    f"{_OWN}.chunk_fwd_wy:chunk_gated_delta_rule_fwd_kernel_wy": (4, 3, {}),
    f"{_OWN}.chunk_bwd_wy:chunk_gated_delta_rule_bwd_kernel_wy_dqkg": (4, 1, {"BK": 64, "BV": 128}),
    f"{_COMMON}.chunk_delta_h:chunk_gated_delta_rule_fwd_kernel_h_blockdim64": (4, 3, {"BV": 64}),
    f"{_COMMON}.chunk_delta_h:chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": (4, 2, {"BV": 32}),
    f"{_COMMON}.chunk_o:chunk_fwd_kernel_o": (4, 3, {"BK": 64, "BV": 64}),
    f"{_COMMON}.chunk_o:chunk_bwd_kernel_dv_local": (4, 3, {}),
}


def forward(states: list[torch.Tensor], boundaries: torch.Tensor, chunks: torch.Tensor, scale: float) -> Any:
    sums, output, inverses, *_ = chunk_gated_delta_rule_fwd(
        *states, scale, None, False, cu_seqlens=boundaries, chunk_indices=chunks
    )
    return output, sums, inverses


def gradients(saved: list[torch.Tensor], boundaries: torch.Tensor, chunks: torch.Tensor, scale: float) -> Any:
    *states, d_output = saved
    d_query, d_key, d_value, d_rate, d_decay, *_ = chunk_gated_delta_rule_bwd(
        *states, scale, None, d_output, None, cu_seqlens=boundaries, chunk_indices=chunks
    )
    return [d_query, d_key, d_value, d_decay, d_rate]


def _only_the_known(known: tuple, own_filter: Any, variants: list[Any], *arguments: Any, **options: Any) -> list[Any]:
    """Where the library allows that one. Its filters keep out variants that are wrong on some cards."""
    allowed = own_filter(variants, *arguments, **options) if own_filter else variants
    return [one for one in allowed if (one.num_warps, one.num_stages, one.kwargs) == known] or allowed


if IS_NVIDIA_HOPPER:
    for name, known in _ON_HOPPER.items():
        tuner = pkgutil.resolve_name(name).fn
        tuner.early_config_prune = functools.partial(_only_the_known, known, tuner.early_config_prune)
