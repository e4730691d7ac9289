"""Compares the layers' kernels with plain formulas in fp32, at the model's own sizes, and then the model's logits."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from llmft.kernels.adapted_mlp import adapted_mlp
from llmft.kernels.adapted_products import WIDE, thin_gradients
from llmft.model.checks.kernels import LAYERS_ROUNDING, check_loss_kernel
from llmft.model.checks.layer_kinds import made_up, plain_gated, plain_norm, plain_rotary
from llmft.model.checks.probe import Probe, difference, require
from llmft.model.forward.layer_kernels import GatedMlp, Layers, Norm, on_kernels
from llmft.model.lora.fused_layer import joint_rank

_TOKENS, _NARROW = 75, 64


def kernel_checks(probe: Probe, layers: Layers) -> list[Callable[[], None]]:
    """They do not touch the model, so they may run in other threads."""
    needed = dict.fromkeys(check for layer, kind in layers.items() for check in _checks_of(layer, kind))
    return [functools.partial(check, probe.device, probe.paths.compute_dtype, *sizes) for check, *sizes in needed]


def check_layer_kernels(probe: Probe, layers: Layers, length: int) -> None:
    for check in kernel_checks(probe, layers):
        check()
    if probe.paths.uses_loss_kernel:
        check_loss_kernel(probe, _TOKENS)
    probe, example = probe.steady, probe.example(length)
    expected = probe.logits([example], probe.paths.layout)
    with on_kernels(layers):
        require(probe.agree(probe.logits([example], probe.paths.layout), expected), "they change its logits")


def _checks_of(layer: Any, kind: object) -> Iterator[tuple[Any, ...]]:
    if isinstance(kind, Norm):
        for check in (_check_norm, _check_summed_norm):
            yield check, len(layer.weight), layer.weight.dtype, layer.weight.requires_grad
    elif isinstance(kind, GatedMlp):
        parts = [getattr(layer, name) for name in kind.names]
        yield _check_gated, parts[0].out_features, kind.is_gelu
        if rank := joint_rank(parts):
            yield _check_adapted_mlp, parts[0].out_features, kind.is_gelu, rank
            yield _check_thin_gradients, rank
    else:
        yield _check_rotary, layer.head_dim


def _check_norm(device: torch.device, dtype: torch.dtype, width: int, own: torch.dtype, trains: bool) -> None:
    from llmft.kernels.rms_norm_triton import rms_norm

    states, weight = made_up(device, dtype, [_TOKENS, width], [width])
    _compare("norms", rms_norm, plain_norm, [states.requires_grad_(), weight.to(own).requires_grad_(trains)], 0.1, 1)


def _check_summed_norm(device: torch.device, dtype: torch.dtype, width: int, own: torch.dtype, trains: bool) -> None:
    from llmft.kernels.rms_norm_triton import summed_and_normed

    def plain(states: torch.Tensor, added: torch.Tensor, *settings: Any) -> torch.Tensor:
        return torch.stack([states + added, plain_norm(states + added, *settings)])

    states, added, weight = made_up(device, dtype, [_TOKENS, width], [_TOKENS, width], [width])
    inputs = [states.requires_grad_(), added.requires_grad_(), weight.to(own).requires_grad_(trains)]
    _compare("residual sums", lambda *inputs: torch.stack(summed_and_normed(*inputs)), plain, inputs, 0.1, 1)


def _check_rotary(device: torch.device, dtype: torch.dtype, size: int) -> None:
    from llmft.kernels.rotary_triton import rotary

    states, *angles = made_up(device, dtype, [2, 3, _TOKENS, size], *[[1, _TOKENS, size]] * 2)
    _compare("rotary embeddings", rotary, plain_rotary, [states.requires_grad_(), *angles])


def _check_gated(device: torch.device, dtype: torch.dtype, width: int, is_gelu: bool) -> None:
    from llmft.kernels.gating_triton import gated

    inputs = [part.requires_grad_() for part in made_up(device, dtype, *[[_TOKENS, width]] * 2)]
    _compare("gates", gated, plain_gated, inputs, is_gelu)


def _check_adapted_mlp(device: torch.device, dtype: torch.dtype, width: int, is_gelu: bool, rank: int) -> None:
    def ours(rows: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        factors = list(zip(parts[1::3], parts[2::3], strict=True))
        return adapted_mlp(rows, [(weight, None) for weight in parts[::3]], factors, is_gelu)

    def plain(rows: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        gate, up, last = (parts[at] + parts[at + 2] @ parts[at + 1] for at in (0, 3, 6))
        return plain_gated(rows @ gate.T, rows @ up.T, is_gelu) @ last.T

    sides = (width, _NARROW), (width, _NARROW), (_NARROW, width)
    shapes = [shape for rows, columns in sides for shape in ([rows, columns], [rank, columns], [rows, rank])]
    rows, *parts = made_up(device, dtype, [_TOKENS, _NARROW], *shapes)
    parts = [(part / part.shape[1] ** 0.5).requires_grad_(at % 3 > 0) for at, part in enumerate(parts)]
    _compare("MLPs with LoRA", ours, plain, [rows.requires_grad_(), *parts])


def _check_thin_gradients(device: torch.device, dtype: torch.dtype, rank: int) -> None:
    gradient, up, low = parts = made_up(device, dtype, [_TOKENS, WIDE], [WIDE, rank], [_TOKENS, rank])
    expected = gradient.float() @ up.float(), gradient.float().T @ low.float()
    _require_alike("adapters' gradients", thin_gradients(*parts), expected)


@torch.enable_grad()
def _compare(what: str, ours: Any, plain: Any, inputs: list[torch.Tensor], *settings: Any) -> None:
    outputs = ours(*inputs, *settings).float(), plain(*(part.float() for part in inputs), *settings)
    [direction] = made_up(inputs[0].device, inputs[0].dtype, list(outputs[1].shape), seed=1)
    leaves = [part for part in inputs if part.requires_grad]
    _require_alike(what, *([output, *torch.autograd.grad(output, leaves, direction.float())] for output in outputs))


def _require_alike(what: str, actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    require(max(map(difference, actual, expected)) <= LAYERS_ROUNDING, f"their {what} differ from torch's")
