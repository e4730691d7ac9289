"""Checks that an example's logits do not depend on what shares its microbatch, nor on its own later tokens."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from transformers import PretrainedConfig

from llmft.batches.microbatch import Layout
from llmft.batches.sample import TokenSequence
from llmft.model.checks.probe import Probe, difference, require

SHORT = 24
# Some checks hold a mask of its square.
LONGEST_PROBE = 16384
# Changing a neighbour changes no shape, so even in bf16 the logits stay put, but for the order of experts' fp32 sums.
UNMOVED = 2e-6
_SAME_KERNELS = 1e-4
_REACH_KEY = re.compile(r"window|attention_chunk|index_topk|floor_scale")


def probe_length(architecture: PretrainedConfig, longest: int) -> int:
    """A length past every window, chunk or change of rotary scale that the longest example reaches."""
    return min(longest, max([0, *reaches_within(architecture, min(longest, LONGEST_PROBE + 1))]) + SHORT)


def reaches_within(architecture: PretrainedConfig, longest: int) -> set[int]:
    return {reach for reach in _reaches(architecture.get_text_config().to_dict()) if reach < longest}


def _reaches(settings: dict[str, Any]) -> Iterator[int]:
    yield from (value for key, value in settings.items() if _REACH_KEY.search(key) and type(value) is int)
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    # These kinds pick their frequencies by the longest example of a microbatch.
    if rope.get("rope_type", rope.get("type")) in ("longrope", "dynamic"):
        yield (settings | rope).get("original_max_position_embeddings") or settings["max_position_embeddings"]


def check_same_as_eager(probe: Probe, length: int) -> None:
    example = probe.example(length)
    expected = probe.steady.on(padded_attention="eager").logits([example])
    require(probe.agree(probe.steady.logits([example]), expected), "it differs from eager attention")


def is_causal(probe: Probe, length: int) -> bool:
    example, other = probe.example(length), probe.example(length)
    [before] = probe.logits([example])
    changed = len(before) - len(before) // 2
    parts = (example.input_ids, other.input_ids), (example.labels, other.labels)
    input_ids, labels = (np.concatenate([own[:-changed], new[-changed:]]) for own, new in parts)
    if probe.model.kind.has_encoder:
        # mBART's decoder starts from the target's last token, which names the language.
        input_ids[-1] = labels[-1] = example.labels[-1]
    [after] = probe.logits([TokenSequence(input_ids, labels)])
    return probe.agree([after[:-changed]], [before[:-changed]])


def check_positions(probe: Probe, length: int) -> None:
    """Both comparisons are between the same kernels on the same shapes, so they are as sharp in bf16 as in fp32."""
    example = probe.example(length)
    eager = probe.on(packed_attention="eager", padded_attention="eager", recurrent_kernels=False)
    first, second = probe.logits([example, example], Layout.PACKED)
    require(difference(second, first) <= _SAME_KERNELS, "its positions do not restart with each packed example")
    [given], [own] = eager.logits([example], Layout.PACKED), eager.logits([example])
    require(difference(given, own) <= _SAME_KERNELS, "it numbers positions in a way of its own")


def check_layout(probe: Probe, layout: Layout, length: int) -> None:
    short = min(length, SHORT)
    lengths = [max(1, short // 2 - 1), length, max(1, short - 7)]
    examples = [probe.example(length) for length in lengths]
    together = probe.logits(examples, layout)

    # The middle example changes: one neighbour shows a leak forwards, the other backwards.
    changed = probe.logits(
        [examples[0], probe.example(length), examples[2]], layout, pad_id=int(examples[1].input_ids[0])
    )
    moved = max(difference(changed[index], together[index]) for index in (0, 2))
    require(moved <= UNMOVED, f"{layout.value} examples leak into each other")

    together, alone = probe.steady.logits(examples, layout), [probe.steady.logits([each])[0] for each in examples]
    require(probe.agree(together, alone), f"a {layout.value} example's logits differ from its own")
