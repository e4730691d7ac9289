"""Runs the checks in order, turns on the fast paths that pass, and says which did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from llmft.batches.grouping import Layout, split_share
from llmft.batches.microbatch import Microbatch
from llmft.batches.sample import Sample
from llmft.data.kinds import Kind
from llmft.model.checks.adapters import require_adapters_to_run
from llmft.model.checks.attention_audit import AttentionAudit
from llmft.model.checks.compile_cache import compile_cache
from llmft.model.checks.compiler import check_compiler, compile_model
from llmft.model.checks.fused_loss import check_fused_loss
from llmft.model.checks.last_mlp import check_last_mlp, largest_part
from llmft.model.checks.layout import SHORT, check_layout, check_positions, check_same_as_eager, is_causal, probe_length
from llmft.model.checks.precision import explaining_dtype_errors
from llmft.model.checks.probe import Probe, problem_of
from llmft.model.checks.stream import narrow_stream
from llmft.model.checks.tiles import check_tiled_attention
from llmft.model.forward.last_mlp import LastMlp
from llmft.model.loading.architecture import caps_attention_scores
from llmft.objectives.language_model import LanguageModel
from llmft.parallel import ranks
from llmft.runtime import compat
from llmft.runtime.console import muted, say
from llmft.runtime.errors import ConfigError
from llmft.sharding.apply import reshard
from llmft.training.data_spec import Splitter

Switch = Literal["auto"] | bool


@dataclass(frozen=True)
class FastPaths:
    layout: Layout
    fused_loss: bool
    compiled: bool
    description: str


def choose_fast_paths(
    model: LanguageModel,
    blocks: Sequence[nn.Module],
    device: torch.device,
    *,
    longest: int,
    usual_lengths: Sequence[int],
    max_tokens: int,
    packing: Switch = "auto",
    fused_loss: Switch = "auto",
    compile: Switch = "auto",
    repays_compiling: bool = True,
    row_multiple: int = 1,
) -> FastPaths:
    """Every rank must call this, with the same arguments, after sharding and before building the optimizer.

    `longest` is the longest example's length, and `usual_lengths` are those in a rank's share of a step.
    A switch that is true is an error if its check fails.
    """
    probe = Probe(model, device)
    goes_by_length = compile == "auto" and device.type == "cuda"
    compiles = repays_compiling if goes_by_length else compile is True
    was_training = model.training
    model.eval()
    with (
        torch.no_grad(),
        muted("transformers"),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        explaining_dtype_errors(model),
    ):
        require_adapters_to_run(probe, min(longest, SHORT))
        if model.compute_dtype == torch.bfloat16 and not isinstance(model, FSDPModule):
            model.narrows_stream = narrow_stream(probe, blocks, min(longest, SHORT))
        # The fused loss comes first, as it spares the later checks a long example's logits.
        is_fused, loss_words = _choose_loss(probe, fused_loss, min(longest, SHORT))
        layout, layout_words = _choose_layout(probe, packing, probe_length(model.config, longest), compiles)
        # Padded batches need several compiled graphs, and this would double them.
        if is_fused and blocks and layout is Layout.PACKED:
            _choose_last_mlp(probe, blocks[-1], min(longest, SHORT))
        if compiles:
            share = [Sample((probe.example(length),)) for length in usual_lengths]
            group = max(split_share(share, layout, max_tokens), key=len)
            batch = Splitter(layout, None, row_multiple, model.kind).collate(group)
            is_compiled, compile_words = _choose_compile(probe, compile, blocks, batch)
        else:
            reason = " (the run is too short to repay it)" if goes_by_length else ""
            is_compiled, compile_words = False, f"not compiled{reason}"
    if model.trains_in_fp8 and device.type == "cuda" and not is_compiled:
        say("precision: without the compiler, amp_fp8's casts cost more than its products save; use amp_bf16.")
    reshard(model)
    model.train(was_training)
    return FastPaths(layout, is_fused, is_compiled, "; ".join([layout_words, loss_words, compile_words]))


def _refuse_if_required(key: str, switch: Switch, problem: str) -> None:
    if switch is True:
        raise ConfigError(f"{key}: true cannot be used with this model, because {problem}; set it to auto.")


def _choose_loss(probe: Probe, switch: Switch, length: int) -> tuple[bool, str]:
    problem = "turned off" if switch is False else problem_of(lambda: check_fused_loss(probe, length))
    if problem is None:
        return True, "fused loss"
    _refuse_if_required("fused_loss", switch, problem)
    probe.model.logit_transform = None
    return False, f"plain loss ({problem})"


def _choose_last_mlp(probe: Probe, block: nn.Module, length: int) -> None:
    model, last = probe.model, LastMlp(block, largest_part(block))
    # These may read the states at any position.
    is_extended = type(model).forward is not LanguageModel.forward or type(model).loss is not LanguageModel.loss
    if model.balances_experts or is_extended:
        return
    if problem_of(lambda: check_last_mlp(probe, last, length)) is None:
        model.last_mlp = last


def _choose_layout(probe: Probe, switch: Switch, length: int, compiles: bool) -> tuple[Layout, str]:
    audit = AttentionAudit()
    if probe.model.kind is Kind.CAUSAL:
        problem = problem_of(lambda: audit.run(probe, length))
        obstacles = audit.obstacles if audit.layers else ["it does not use transformers' attention interface"]
        problem = ranks.first_reported(next(iter(obstacles), problem))
        audit.has_softcap = any(ranks.gather(audit.has_softcap))
    else:
        audit.has_softcap = caps_attention_scores(probe.model.config)
        problem = f"{probe.model.kind.words} models are not packed"
    _choose_padded_attention(probe, audit, min(length, SHORT))

    problem = "turned off" if switch is False else problem
    kernel_words = _choose_tiles(probe, audit) if compiles and problem is None else ""
    problem = problem or problem_of(lambda: check_layout(probe, Layout.PACKED, length))
    problem = problem or problem_of(lambda: check_positions(probe, min(length, SHORT)))
    if problem is None:
        return Layout.PACKED, _packed_words(audit.flash_obstacle) + kernel_words
    _refuse_if_required("packing", switch, problem)
    if padding_problem := problem_of(lambda: check_layout(probe, Layout.PADDED, length)):
        return Layout.SINGLE, f"one example at a time ({padding_problem})"
    return Layout.PADDED, f"padded (no packing: {problem})"


def _choose_tiles(probe: Probe, audit: AttentionAudit) -> str:
    """Ranks on different cards may choose differently, which changes no collective."""
    problem = problem_of(lambda: check_tiled_attention(probe, sorted(audit.tiled_shapes)))
    probe.model.uses_tiled_attention = bool(audit.tiled_shapes) and problem is None
    return f" (not by llmft's own kernels: {problem})" if problem else ""


def _choose_padded_attention(probe: Probe, audit: AttentionAudit, length: int) -> None:
    """Eager attention defines the model. transformers' default, SDPA, drops soft caps without a word."""
    model = probe.model
    if model.padded_attention != "eager" and (
        audit.has_softcap or problem_of(lambda: check_same_as_eager(probe, length))
    ):
        model.padded_attention = "eager"
    if not all(ranks.gather(bool(probe.logits([probe.example(length)])[0].isfinite().all()))):
        fix = "use precision=fp32 or amp_bf16" if model.compute_dtype == torch.float16 else "check its weights"
        raise ConfigError(f"model: its logits are not finite in {model.compute_dtype}; {fix}.")
    if model.kind is not Kind.MASKED and not all(ranks.gather(is_causal(probe, length))):
        raise ConfigError(
            f"model: in {type(model.model).__name__} a token sees the ones after it, so it would copy its targets; "
            "name a causal model, or for a BERT-like one set model.name=hf_masked_lm or "
            "model.config_overrides.is_decoder=true."
        )


def _packed_words(flash_obstacle: str | None) -> str:
    if flash_obstacle is None:
        return "packed, with flash attention"
    upgrade = f": {compat.way_to_current_stack()}" if flash_obstacle == "on this torch" else ""
    return f"packed (no variable-length flash attention {flash_obstacle}{upgrade})"


def _choose_compile(probe: Probe, switch: Switch, blocks: Sequence[nn.Module], batch: Microbatch) -> tuple[bool, str]:
    with compile_cache(probe.model, probe.device):
        problem = problem_of(lambda: check_compiler(probe, blocks, batch))
    if problem:
        _refuse_if_required("compile", switch, problem)
        return False, f"not compiled ({problem})"
    compile_model(probe.model, blocks, probe.device)
    return True, "compiled"
