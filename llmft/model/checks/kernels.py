"""Compares our Triton kernels with torch's. In a whole block's results, rounding would hide a fault."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from llmft.kernels import cross_entropy, float8_casts
from llmft.kernels.attention import LONG, TILE, tiled_attention, tiles_of
from llmft.kernels.float8_casts import GRADIENTS, VALUES
from llmft.kernels.plain_attention import plain_attention
from llmft.model.checks.probe import Probe, difference, require
from llmft.model.forward.compiling import fast_loss_kernel

_LENGTHS = [3 * TILE + 5, 2 * TILE + 5, 1, TILE - 6, 2 * TILE]
# The last example shares a prefix.
_QUERIES = [*_LENGTHS[:-1], TILE - 9]
# One layer's rounding, not a whole model's.
LAYERS_ROUNDING = 0.02


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    size: int
    has_window: bool
    has_softcap: bool
    has_sinks: bool


def attention_trials(probe: Probe, shapes: Iterable[AttentionShape]) -> Iterator[Callable[[], object]]:
    # Without Triton the check says so.
    with contextlib.suppress(ImportError):
        for shape in shapes:
            from llmft.kernels.attention_triton import each_kernel

            query, key = (
                torch.zeros(TILE, count, shape.size, device=probe.device, dtype=probe.paths.compute_dtype)
                for count in (shape.heads, shape.key_heads)
            )
            *scoring, sinks = _scoring(shape, torch.zeros(shape.heads, device=probe.device))
            yield from each_kernel(query, key, sinks, tiles_of([TILE], probe.device).table, TILE, *scoring)


def _scoring(shape: AttentionShape, sinks: torch.Tensor) -> Any:
    """With a window and a cap that are small enough to matter. The kernels are the same for any."""
    traits = zip((TILE + 9, 2.0, sinks), (shape.has_window, shape.has_softcap, shape.has_sinks), strict=True)
    return shape.size**-0.5, *(value if has_it else None for value, has_it in traits)


@torch.enable_grad()
def check_tiled_attention(probe: Probe, shapes: Iterable[AttentionShape], longest: int) -> None:
    device, dtype = probe.device, probe.paths.compute_dtype
    # Where the run has long examples, the first one here counts as such.
    tiles = tiles_of(_LENGTHS, device, _QUERIES, _LENGTHS[0] if longest >= LONG else LONG)
    for shape in shapes:
        heads, key_heads, size, *_, has_sinks = shape
        direction, *states = (
            torch.randn(sum(lengths), count, size, device=device).to(dtype).float().requires_grad_()
            for lengths, count in [(_QUERIES, heads)] * 2 + [(_LENGTHS, key_heads)] * 2
        )
        sinks = torch.randn(heads, device=device, requires_grad=True)
        scoring = _scoring(shape, sinks)
        query, key, value = (part.to(dtype) for part in states)
        ours = tiled_attention(query, key, value, tiles, *scoring)
        query, key, value = (part.transpose(0, 1).unsqueeze(0) for part in states)
        exact = plain_attention(query, key, value, torch.tensor(_LENGTHS), *scoring, 0, torch.tensor(_QUERIES))
        leaves = states + [sinks] * has_sinks
        actual, expected = ([out, *torch.autograd.grad(out, leaves, direction)] for out in (ours.float(), exact[0]))
        require(max(map(difference, actual, expected)) <= LAYERS_ROUNDING, "they differ from torch's")


def check_float8_casts(device: torch.device) -> None:
    # Of few bits, since Ada cards round by way of fp16.
    values, scale = (torch.randn(272, 144) * torch.randn(272, 144).exp()).bfloat16(), torch.tensor(100.0)
    kinds = (torch.float32, VALUES), (torch.bfloat16, VALUES), (torch.bfloat16, GRADIENTS)
    for (source, dtype), outputs in itertools.product(kinds, [(True, True), (True, False), (False, True)]):
        actual = float8_casts.cast(values.to(device, source), scale.to(device), dtype, *outputs)
        expected = float8_casts.cast(values.to(source), scale, dtype, *outputs)
        _require_same_casts(actual, expected)
    parts = values.split([112, 32], 1)
    by_row = (float8_casts.rounded_rows([part.to(place) for part in parts])[:2] for place in (device, "cpu"))
    _require_same_casts(*by_row)


def _require_same_casts(actual: Iterable[torch.Tensor], expected: Iterable[torch.Tensor]) -> None:
    for ours, torchs in zip(actual, expected, strict=True):
        require(torch.equal(ours.cpu().float(), torchs.float()), "our fp8 casts differ from torch's")


def check_loss_kernel(probe: Probe, num_targets: int) -> None:
    model, transform = probe.model, probe.paths.logit_transform
    vocab_size = model.kind.head(model.model).out_features
    rows = min(num_targets, cross_entropy.chunk_size(vocab_size, num_targets, probe.device))
    dtype, random = probe.paths.compute_dtype, torch.Generator(probe.device).manual_seed(0)
    raw = torch.randn(rows, vocab_size, device=probe.device, dtype=dtype, generator=random).mul_(4)
    labels = torch.randint(vocab_size, (rows,), device=probe.device, generator=random)
    assert transform is not None
    expected = cross_entropy.cross_entropy_and_gradient(raw[:16], labels[:16], transform)
    # As in training, or it would be compiled a second time.
    with torch.no_grad(), torch.autocast(probe.device.type, dtype, dtype != torch.float32, cache_enabled=False):
        actual = fast_loss_kernel(probe.device)(raw, labels, transform, True)
    require(probe.agree([result[:16] for result in actual], expected), "the loss's kernel gives other results")
