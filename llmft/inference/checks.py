"""Finds the fastest way of decoding whose logits are those of each whole sequence alone."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from llmft.batches.microbatch import Layout
from llmft.inference.decoder import Decoder
from llmft.kernels.cached_attention import Rows, cached_attention, plain_cached_attention
from llmft.model.checks.attention_audit import AttentionAudit
from llmft.model.checks.layout import SHORT, UNMOVED
from llmft.model.checks.probe import Probe, difference, problem_of, require
from llmft.model.checks.routes import pinned_routes

_LENGTHS, _STEPS = (3, 9), 3
_ROUNDING_OF_A_LAYER = 0.02


@dataclass(frozen=True)
class Decoding:
    caches: bool = False
    pads: bool = False
    is_static: bool = False
    bytes_a_token: float = 0
    """Of a row's cache."""
    bytes_a_row: float = 0
    description: str = ""


Opening = Callable[[Decoding], contextlib.AbstractContextManager[Callable[[], Decoder]]]
"""Sets the model up for a way of decoding, and gives what makes its decoders."""


def choose_decoding(probe: Probe, opening: Opening, may_be_static: bool) -> Decoding:
    """Every rank must call this."""
    prompts = [probe.example(2 * length).input_ids[:length].tolist() for length in _LENGTHS]

    def logits(way: Decoding, prompts: list[list[int]], pad_id: int = 0) -> torch.Tensor:
        with opening(way) as new_decoder, pinned_routes(probe.model):
            decoders.append(decoder := new_decoder())
            rows = torch.tensor([len(prompts) - 1, 0, 0], device=probe.device)
            found = [decoder.start(prompts, rows, _STEPS, pad_id)[1]]
            decoder.keep(torch.arange(1, 3, device=probe.device))
            found += [decoder.step(rows[1:] + token)[0] for token in prompts[0][:_STEPS]]
            return torch.stack(found)

    def check(way: Decoding) -> None:
        given = prompts if way.pads else prompts[:1]
        require(probe.agree(list(actual := logits(way, given)), list(expected)), "its logits differ from its own")
        if way.pads:
            require(probe.paths.layout is not Layout.SINGLE, "its logits depend on their neighbours")
            require(difference(logits(way, given, prompts[1][0]), actual) <= UNMOVED, "padding leaks into a prompt")

    decoders: list[Decoder] = []
    way, expected = Decoding(), logits(Decoding(), prompts[:1])
    if problem := problem_of(lambda: check(replace(way, caches=True))):
        return replace(way, description=f"without a cache (with one, {problem})")
    way = Decoding(True, False, False, *_sizes(decoders[-1], _LENGTHS[0] + _STEPS))
    if problem := problem_of(lambda: check(replace(way, pads=True))):
        return replace(way, description=f"in batches of one length (with padding, {problem})")
    way = replace(way, pads=True, description="in batches")
    if not may_be_static:
        return way
    static = replace(way, is_static=True, description="in batches, from CUDA graphs")
    problem = problem_of(lambda: _check_attention(probe)) or problem_of(lambda: check(static))
    return replace(way, description=f"in batches (no CUDA graphs: {problem})") if problem else static


def _sizes(decoder: Decoder, length: int) -> tuple[float, float]:
    tensors = {id(tensor): (name, tensor) for name, tensor in _tensors_in(decoder.cache)}.values()
    sizes = [(name in ("keys", "values"), tensor.nbytes / len(decoder.mask)) for name, tensor in tensors]
    return sum(size for grows, size in sizes if grows) / length, sum(size for grows, size in sizes if not grows)


def _tensors_in(value: Any, name: Any = None) -> Iterator[tuple[Any, torch.Tensor]]:
    if torch.is_tensor(value):
        yield name, value
    elif isinstance(value, list | dict) or hasattr(value, "reorder_cache"):
        parts = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else vars(value)
        for own, part in parts.items():
            yield from _tensors_in(part, own)


def _check_attention(probe: Probe) -> None:
    """That the model asks only for what the kernel does, and the kernel itself, with a small window and cap."""
    require(probe.model.kind.packs, "it has an encoder")
    (audit := AttentionAudit()).run(probe, SHORT)
    require(audit.layers and not audit.obstacles, next(iter(audit.obstacles), "its attention is of its own make"))
    device, dtype, random = probe.device, probe.paths.compute_dtype, torch.Generator().manual_seed(0)
    rows = Rows(*(torch.tensor(values, device=device) for values in ([2, 0], [0, 131], [140])))
    for heads, key_heads, size, has_window, has_softcap, has_sinks in audit.shapes:
        shapes = (2, heads, size), *[(3, key_heads, 150, size)] * 2, (heads,)
        *states, sinks = (torch.randn(shape, generator=random).to(device, dtype) for shape in shapes)
        scoring = size**-0.5, 70 if has_window else None, 2.0 if has_softcap else None, sinks if has_sinks else None
        (query, key, value), wide = states, [each.float() for each in states]
        exact = plain_cached_attention(wide[0], wide[1], wide[2], rows, *scoring)
        ours = cached_attention(query, key, value, rows, *scoring)
        require(difference(ours, exact) <= _ROUNDING_OF_A_LAYER, "our attention kernel differs from torch's")
