"""Compares the outputs and gradients of blocks that are compiled or on our kernels with their own."""

import contextlib
import functools
import gc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from llmft.activations.checkpointing import Forward, forward_owner, recomputed
from llmft.activations.second_pass import IdleProducts, Passes
from llmft.activations.tiles import states_of
from llmft.batches.microbatch import Microbatch
from llmft.model.checks.kernels import check_float8_casts, check_loss_kernel
from llmft.model.checks.probe import ROUNDING, Probe, difference, require
from llmft.model.forward.compiling import compiled, kinds_to_compile, outer_norms
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.forward.layer_kernels import on_kernels
from llmft.model.lora.adapter import adapter_of
from llmft.model.lora.fused_layer import finding_siblings, fuse_adapters, unfuse_adapters
from llmft.runtime import compat, first_line
from llmft.runtime.signals import OutOfTime, time_limit

# A last bit in bf16 can move a gradient in fp8 by a quarter, so two right versions of a block differ by about a tenth.
_FP8_ROUNDING = 0.25
_LAST_PRODUCTS = 4


def check_blocks(
    probe: Probe, blocks: Sequence[nn.Module], batch: Microbatch, seconds: float | None
) -> dict[nn.Module, IdleProducts]:
    """`batch` should be of the usual size: the compiler tunes its kernels to the first shapes that it sees."""
    compiles = probe.paths.compiled
    norms = outer_norms(probe.model, blocks, probe.paths.layers) if compiles else []
    compat.keep_settings_static([*blocks, *norms] if compiles else [])
    problems: list[str] = []
    if adapter_of(probe.model) is not None:
        with finding_siblings(blocks):
            probe.logits([probe.example(2)])
    # The first of each kind, and the last, whose MLP or adapters may be unlike the others'.
    kinds = kinds_to_compile(blocks)
    tried = {block for kind in kinds for block in kind if block in (kind[0], blocks[-1])}
    idle = {kind[0]: IdleProducts() for kind in kinds if compiles and compat.INTERCEPTS_COMPILED_CODE}
    with contextlib.ExitStack() as stack:
        for block in {*tried, *norms}:
            owner = forward_owner(block)
            stack.callback(setattr, owner, "forward", owner.forward)
            trial = block, owner.forward, probe.paths, seconds, problems, idle
            owner.forward = functools.partial(_try_block, *trial)
        stack.callback(probe.model.eval)
        if gc.isenabled():
            # The compiler makes millions of objects, and collecting takes a seventh of its time.
            stack.callback(gc.enable)
            gc.disable()
        probe.model.train()
        # A rank whose compiler fails would leave the others of its context waiting within a block.
        probe.on(context=probe.paths.context and probe.paths.context.rehearsing()).run(batch)
    require(not problems, next(iter(problems), ""))
    if probe.paths.fp8:
        check_float8_casts(probe.device)
    if probe.paths.uses_loss_kernel and not probe.paths.layers:
        check_loss_kernel(probe, len(batch["target_positions"]))
    return {block: idle[kind[0]] for kind in kinds if kind[0] in idle for block in kind}


def _try_block(
    block: nn.Module,
    forward: Forward,
    paths: FastPaths,
    seconds: float | None,
    problems: list[str],
    idle: dict[nn.Module, IdleProducts],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands in for a block's forward, where FSDP has gathered its weights.

    It must not raise: the compiler may fail on one node alone, and the others would wait for it at the next block.
    """
    if problems:
        return forward(*args, **kwargs)
    name = type(block).__name__.removeprefix("FSDP")
    rounding = _FP8_ROUNDING if paths.fp8 else ROUNDING[paths.compute_dtype]
    faster = paths.residuals[block].in_place_of(forward) if block in paths.residuals else forward
    faster = compiled(faster) if paths.compiled else faster
    try:
        expected, again = (_results(block, forward, args, kwargs) for _ in range(2))
        fuse_adapters(block)
        with on_kernels({part: paths.layers[part] for part in block.modules() if part in paths.layers}):
            with time_limit(seconds):
                actual = _results(block, faster, args, kwargs)
            # With dropout on, two uncompiled runs differ too.
            allowed = max(rounding, 2 * max(map(difference, again, expected)))
            if max(map(difference, actual, expected)) > allowed:
                problems.append(f"a {'compiled ' * paths.compiled}{name} gives other results")
            elif block in idle:
                idle[block] = _idle_products(block, faster, args, kwargs)
    except OutOfTime:
        problems.append(f"compiling a block took over {seconds:g} s; set compile=true to wait for it")
    except Exception as error:
        doing = "compiling" if paths.compiled else f"a {name}"
        problems.append(f"{doing} raised {type(error).__name__}: {first_line(error)}")
    unfuse_adapters(block)
    return forward(*args, **kwargs)


def _idle_products(block: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> IdleProducts:
    """Without one of those, the gradients are as close to the whole pass's as that is to itself."""
    device = next(block.parameters()).device

    def results(passes: Passes) -> list[torch.Tensor]:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            return _results(block, functools.partial(recomputed, forward, passes), args, kwargs)

    expected = results(whole := Passes(False, IdleProducts()))

    def distance(trial: IdleProducts) -> float:
        return max(map(difference, results(Passes(False, trial)), expected))

    allowed = 2 * distance(idle := IdleProducts(whole.products))
    for number in range(len(whole.products))[-_LAST_PRODUCTS:]:
        trial = IdleProducts(whole.products, idle.numbers | {number})
        idle = trial if distance(trial) <= allowed < math.inf else idle
    return idle


@torch.enable_grad()
def _results(block: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The block's output, its gradient by the input, and the norm of each of its gradients."""
    hidden = (args[0] if args else kwargs["hidden_states"]).detach().requires_grad_()
    others, kwargs = [_as_in_training(value, hidden) for value in args[1:]], dict(kwargs)
    kwargs |= {name: _as_in_training(value, hidden) for name, value in kwargs.items() if isinstance(value, Mapping)}
    output = forward(hidden, *others, **kwargs) if args else forward(**kwargs | {"hidden_states": hidden})
    output = states_of(output)
    direction = torch.randn(output.shape, device=output.device, generator=torch.Generator(output.device).manual_seed(0))
    weights = [weight for weight in block.parameters() if weight.requires_grad]
    # Training's backward pass runs outside autocast too.
    with torch.autocast(output.device.type, enabled=False):
        gradients = torch.autograd.grad(output, [hidden, *weights], direction.to(output.dtype), materialize_grads=True)
    return [output.detach(), gradients[0], torch.stack([gradient.float().norm() for gradient in gradients])]


def _as_in_training(value: Any, hidden: torch.Tensor) -> Any:
    """Other states and shared keys take a gradient there, and the block would be compiled again for that."""
    if isinstance(value, Mapping):
        return type(value)(compat.map_leaves(torch.Tensor, _with_gradient, dict(value)))  # type: ignore[call-arg]
    is_states = torch.is_tensor(value) and value.shape[:-1] == hidden.shape[:-1]
    return _with_gradient(value) if is_states else value


def _with_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())
