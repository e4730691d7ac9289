"""Runs the checks in order, and says which fast paths have passed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from llmft.activations.checkpointing import Shortcuts
from llmft.activations.second_pass import IdleProducts
from llmft.batches.grouping import split_share
from llmft.batches.microbatch import Layout, Microbatch
from llmft.batches.sample import Sample
from llmft.model.checks.adapters import require_adapters_to_run
from llmft.model.checks.attention_audit import AttentionAudit
from llmft.model.checks.blocks import check_blocks
from llmft.model.checks.building import Builders
from llmft.model.checks.compile_cache import compile_cache
from llmft.model.checks.context import check_context
from llmft.model.checks.experts import require_grouped_products
from llmft.model.checks.fused_loss import check_fused_loss
from llmft.model.checks.kernels import attention_trials, check_loss_kernel, check_tiled_attention
from llmft.model.checks.last_mlp import check_last_mlp, largest_part
from llmft.model.checks.layer_kernels import check_layer_kernels, kernel_checks
from llmft.model.checks.layout import (
    LONGEST_PROBE,
    SHORT,
    check_layout,
    check_positions,
    check_same_as_eager,
    is_causal,
    probe_length,
    reaches_within,
)
from llmft.model.checks.precision import check_narrow_stream, explaining_dtype_errors
from llmft.model.checks.prefixes import check_shared_prefix
from llmft.model.checks.probe import Probe, problem_of
from llmft.model.checks.recurrent import check_recurrent_kernels, suits_recurrent_kernels
from llmft.model.checks.residual import find_residuals
from llmft.model.checks.tiles import check_tiles
from llmft.model.forward.compiling import MOST_GRAPHS, fast_loss_kernel, kinds_to_compile
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.forward.last_mlp import LastMlp
from llmft.model.forward.layer_kernels import Layers
from llmft.model.forward.recurrent import recurrent_layers
from llmft.model.loading.architecture import caps_attention_scores
from llmft.parallel import ranks
from llmft.parallel.context import ContextGroup
from llmft.parallel.dims import CONTEXT
from llmft.runtime import ConfigError, compat, muted, say
from llmft.sharding.apply import reshard

Switch = Literal["auto"] | bool
# For each kind of block. One usually takes 10 to 30.
_SECONDS_TO_COMPILE = 150


def choose_fast_paths(
    probe: Probe,
    blocks: Sequence[nn.Module],
    *,
    longest: int,
    usual_lengths: Sequence[int],
    max_tokens: int,
    packing: Switch = "auto",
    share_prefix: Switch | None = None,
    fused_loss: Switch = "auto",
    compile: Switch = "auto",
    repays_compiling: Callable[[Layers], bool] = lambda layers: True,
    layers: Layers | None = None,
    may_need_tiles: bool = True,
    context: ContextGroup | None = None,
) -> FastPaths:
    """Every rank must call this, with the same arguments, after sharding and before building the optimizer.

    `probe` has the precision. `usual_lengths` are those in a rank's share of a step. `layers` are for our kernels.
    A switch that is true is an error if its check fails. `share_prefix` is None where there is nothing to share.
    """
    model, is_gpu, short = probe.model, probe.device.type == "cuda", min(longest, SHORT)
    goes_by_length = compile == "auto" and is_gpu
    compiles = repays_compiling if goes_by_length else lambda layers: compile is True
    was_training = model.training
    model.eval()
    with (
        torch.no_grad(),
        muted("transformers"),
        torch.random.fork_rng([probe.device] * is_gpu),
        explaining_dtype_errors(probe),
        Builders(probe.device) as builders,
    ):
        require_grouped_products(probe)
        require_adapters_to_run(probe, short)
        builders.start(kernel_checks(probe, layers or {}))
        if probe.paths.compute_dtype == torch.bfloat16 and not isinstance(model, FSDPModule):
            probe = probe.on(narrows_stream=not problem_of(lambda: check_narrow_stream(probe, blocks, short)))
        # The fused loss comes first, as it spares the later checks a long example's logits.
        probe, loss_words = _choose_loss(probe, fused_loss, short)
        if layers and probe.paths.uses_loss_kernel:
            builders.start([functools.partial(check_loss_kernel, probe, short)])
        probe, layout_words = _choose_layout(probe, packing, longest, builders, bool(layers) or compiles({}))
        probe, prefix_words = _choose_sharing(probe, share_prefix, probe_length(model.config, longest))
        # Padded batches need several compiled graphs, and this would double them.
        has_a_graph_to_spare = 0 < len(kinds_to_compile(blocks)) < MOST_GRAPHS
        if (
            (probe.paths.fused_loss or model.kind.scores)
            and has_a_graph_to_spare
            and probe.paths.layout is Layout.PACKED
        ):
            probe = _choose_last_mlp(probe, blocks[-1], short)
        probe = _choose_tiles(probe, blocks, short) if may_need_tiles else probe
        probe = probe if context is None else _require_context(probe, blocks, context, max(short, 2), layout_words)
        builders.wait()
        probe, layer_words = _choose_layer_kernels(probe, blocks, layers, short) if layers else (probe, "")
        compile_words = "not compiled" + " (it would not repay its time)" * goes_by_length
        if wants_compiling := compiles(probe.paths.layers):
            probe, compile_words = _choose_compile(probe, compile, blocks, _usual(probe, usual_lengths, max_tokens))
    if probe.paths.fp8 and is_gpu and not probe.paths.compiled and (wants_compiling or compile is False):
        say("precision: without the compiler, amp_fp8's casts cost more than its products save; use amp_bf16.")
    reshard(model)
    model.train(was_training)
    words = layout_words, prefix_words, loss_words, layer_words, compile_words
    return replace(probe.paths, description="; ".join(filter(None, words)))


def _choose_loss(probe: Probe, switch: Switch, length: int) -> tuple[Probe, str]:
    if probe.model.kind.scores:
        _refuse_if_required("fused_loss", switch, "it gives scores, and no logits")
        return probe, ""
    found = []
    problem = "turned off" if switch is False else problem_of(lambda: found.append(check_fused_loss(probe, length)))
    if problem is None:
        return probe.on(logit_transform=found[0]), "fused loss"
    _refuse_if_required("fused_loss", switch, problem)
    return probe, f"plain loss ({problem})"


def _choose_sharing(probe: Probe, switch: Switch | None, length: int) -> tuple[Probe, str]:
    if switch is None:
        return probe, ""
    problem = "turned off" if switch is False else None if probe.paths.layout is Layout.PACKED else "it is not packed"
    if (problem := problem or problem_of(lambda: check_shared_prefix(probe, length))) is None:
        return probe.on(shares_prefixes=True), "shared prefixes"
    _refuse_if_required("share_prefix", switch, problem)
    return probe, f"no shared prefixes ({problem})"


def _choose_last_mlp(probe: Probe, block: nn.Module, length: int) -> Probe:
    model, last = probe.model, LastMlp(block, largest_part(block))
    if model.balances_experts or model.reads_every_position or problem_of(lambda: check_last_mlp(probe, last, length)):
        return probe
    return probe.on(last_mlp=last)


def _choose_tiles(probe: Probe, blocks: Sequence[nn.Module], length: int) -> Probe:
    parts: set[nn.Module] = set()
    if not any(weight.requires_grad for weight in probe.model.parameters()) or problem_of(
        lambda: parts.update(check_tiles(probe, blocks, length))
    ):
        return probe
    return probe.on(
        shortcuts={block: Shortcuts(tuple(filter(parts.__contains__, block.children()))) for block in blocks}
    )


def _require_context(
    probe: Probe, blocks: Sequence[nn.Module], context: ContextGroup, length: int, words: str
) -> Probe:
    problem = None if probe.paths.layout is Layout.PACKED else f"it runs {words}"
    if problem := problem or problem_of(lambda: check_context(probe, blocks, context, length)):
        name = type(probe.model.model).__name__
        raise ConfigError(f"{CONTEXT}: ranks cannot share an example of {name}, since {problem}; set it to 1.")
    return probe.on(context=context)


def _choose_layout(probe: Probe, switch: Switch, longest: int, builders: Builders, builds: bool) -> tuple[Probe, str]:
    audit, kernel_words, length = AttentionAudit(), "", probe_length(probe.model.config, longest)
    if probe.model.kind.packs:
        problem = problem_of(lambda: audit.run(probe, length))
        obstacles = audit.obstacles if audit.layers else ["it does not use transformers' attention interface"]
        problem = ranks.first_reported(next(iter(obstacles), problem))
        audit.has_softcap = any(ranks.gather(audit.has_softcap))
    else:
        audit.has_softcap = caps_attention_scores(probe.model.config)
        problem = f"{probe.model.kind.words} models are not packed"
    # Unless other kernels are being built, ours are worth their seconds only where there is no flash kernel.
    builds = (builds or audit.flash_obstacle is not None) and problem is None and switch is not False
    shapes = list(audit.tiled_shapes) if builds else []
    builders.start(attention_trials(probe, shapes))
    probe = _choose_padded_attention(probe, audit, min(length, SHORT))

    if unseen := [reach for reach in reaches_within(probe.model.config, longest) - audit.reaches if reach >= length]:
        words = f"its layers change past {min(unseen):,} tokens, too far to check"
        _refuse_if_required("packing", switch, words)
        return probe.on(layout=Layout.SINGLE), f"one example at a time ({words})"
    problem = "turned off" if switch is False else problem
    if problem is None:
        builders.wait()
        # Ranks on different cards may choose differently, which changes no collective.
        obstacle = problem_of(lambda: check_tiled_attention(probe, shapes, longest))
        probe = probe.on(tiled_attention=bool(shapes) and obstacle is None)
        kernel_words = f" (not by llmft's own kernels: {obstacle})" if obstacle else ""
        probe, recurrent_words = _choose_recurrent_kernels(probe, length)
        kernel_words += recurrent_words
    if not probe.paths.recurrent_kernels:
        problem = problem or problem_of(lambda: check_layout(probe, Layout.PACKED, length))
    problem = problem or problem_of(lambda: check_positions(probe, min(length, SHORT)))
    if problem is None:
        words = _packed_words(audit.untiled_obstacle if probe.paths.tiled_attention else audit.flash_obstacle)
        return probe.on(layout=Layout.PACKED), words + kernel_words
    _refuse_if_required("packing", switch, problem)
    if padding_problem := problem_of(lambda: check_layout(probe, Layout.PADDED, length)):
        return probe.on(layout=Layout.SINGLE), f"one example at a time ({padding_problem})"
    return probe.on(layout=Layout.PADDED), f"padded (no packing: {problem})"


def _choose_recurrent_kernels(probe: Probe, length: int) -> tuple[Probe, str]:
    if not recurrent_layers(probe.model) or not suits_recurrent_kernels(probe):
        return probe, ""
    trial = probe.on(recurrent_kernels=True)
    problem = problem_of(lambda: check_recurrent_kernels(trial, min(length, SHORT)))
    if problem := problem or problem_of(lambda: check_layout(trial, Layout.PACKED, length)):
        return probe, f" (recurrent layers in transformers' own code, since with kernels {problem})"
    return trial, ""


def _choose_padded_attention(probe: Probe, audit: AttentionAudit, length: int) -> Probe:
    """Eager attention defines the model. transformers' default, SDPA, drops soft caps without a word."""
    model, dtype = probe.model, probe.paths.compute_dtype
    if model.own_attention != "eager" and (audit.has_softcap or problem_of(lambda: check_same_as_eager(probe, length))):
        probe = probe.on(padded_attention="eager")
    if not all(ranks.gather(bool(probe.logits([probe.example(length)])[0].isfinite().all()))):
        fix = "use precision=fp32 or amp_bf16" if dtype == torch.float16 else "check its weights"
        raise ConfigError(f"model: its logits are not finite in {dtype}; {fix}.")
    if not model.kind.sees_ahead and not all(ranks.gather(is_causal(probe, length))):
        raise ConfigError(
            f"model: in {type(model.model).__name__} a token sees the ones after it, so it would copy its targets; "
            "name a causal model, or for a BERT-like one set model.name=hf_masked_lm or "
            "model.config_overrides.is_decoder=true."
        )
    return probe


def _usual(probe: Probe, lengths: Sequence[int], max_tokens: int) -> Microbatch:
    share, paths = [Sample((probe.example(min(length, LONGEST_PROBE)),)) for length in lengths], probe.paths
    count = 1 if paths.context is None else paths.context.size
    group = max(split_share(share, paths.layout, min(max_tokens, count * LONGEST_PROBE)), key=len)
    return probe.model.kind.collate(group, paths.layout, paths.row_multiple * count, paths.shares_prefixes)


def _choose_layer_kernels(probe: Probe, blocks: Sequence[nn.Module], layers: Layers, length: int) -> tuple[Probe, str]:
    trial = probe.on(layers=layers, residuals=find_residuals(blocks, layers))
    batch = _usual(probe, [length] * 3, 3 * length)
    problem = problem_of(lambda: check_layer_kernels(probe, layers, length))
    if problem := problem or problem_of(lambda: check_blocks(trial.steady, blocks, batch, None)):
        return probe, f"no layer kernels ({problem})"
    return trial.on(loss_kernel=fast_loss_kernel(probe.device)), "layer kernels"


def _choose_compile(probe: Probe, switch: Switch, blocks: Sequence[nn.Module], batch: Microbatch) -> tuple[Probe, str]:
    idle: dict[nn.Module, IdleProducts] = {}
    trial, seconds = probe.on(compiled=True, residuals={}), None if switch is True else _SECONDS_TO_COMPILE
    with compile_cache(probe):
        problem = problem_of(lambda: idle.update(check_blocks(trial, blocks, batch, seconds)))
    if problem:
        _refuse_if_required("compile", switch, problem)
        return probe, f"not compiled ({problem})"
    shortcuts = {**probe.paths.shortcuts}
    shortcuts |= {block: replace(shortcuts.get(block, Shortcuts()), idle=own) for block, own in idle.items()}
    return trial.on(shortcuts=shortcuts, loss_kernel=fast_loss_kernel(probe.device)), "compiled"


def _refuse_if_required(key: str, switch: Switch, problem: str) -> None:
    if switch is True:
        raise ConfigError(f"{key}: true cannot be used with this model, because {problem}; set it to auto.")


def _packed_words(flash_obstacle: str | None) -> str:
    if flash_obstacle is None:
        return "packed, with flash attention"
    upgrade = f": {compat.GET_CURRENT_STACK}" if flash_obstacle == "on this torch" else ""
    return f"packed (no variable-length flash attention {flash_obstacle}{upgrade})"
