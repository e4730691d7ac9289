"""Applies a plan: moves rank 0's weights to the devices one block at a time, and shards them there."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from llmft.activations.checkpointing import allow_recomputing, save_memory
from llmft.hardware.host_memory import give_freed_memory_back
from llmft.hardware.host_tensors import copied_into, pinned_zeros, zeros_in_files
from llmft.parallel import ranks
from llmft.runtime import ConfigError, compat
from llmft.sharding.experts import give_idle_experts_gradients
from llmft.sharding.journal import Journal
from llmft.sharding.offload import Offload, ReduceHook
from llmft.sharding.plan import FSDPPlan


def apply_fsdp_plan(
    model: Any,
    plan: FSDPPlan,
    device: torch.device,
    journal: Journal | None = None,
    widens: bool = False,
    is_overwritten: bool = False,
) -> None:
    """Shard `model` in place. Only rank 0's values count: other ranks may hold it on the meta device.

    Build the optimizer afterwards. One built before would hold weights that no longer train.
    If it `widens`, each weight becomes fp32, but for a frozen one in the type that the run computes in.
    One that `is_overwritten` by a checkpoint next is neither read nor sent.
    """
    blocks = plan.blocks_of(model.model)
    for block in blocks:
        give_idle_experts_gradients(block)
    allow_recomputing(blocks)
    save_memory(blocks, plan.savings)
    _receive(model.buffers(), device)
    # Only rank 0 has read the source's. With other stop tokens it would end an answer alone.
    if (generation := ranks.from_rank_zero(getattr(model.model, "generation_config", None))) is not None:
        model.model.generation_config = generation

    def receive(weights: Iterable[torch.Tensor]) -> None:
        _receive(weights, device, plan.compute_dtype if widens else None, is_overwritten)

    if plan.strategy is None:
        receive(model.parameters())
    else:
        _shard(model, blocks, plan, device, journal or Journal(), receive)
        for method in filter(lambda name: hasattr(model, name), ("generate", "read")):
            register_fsdp_forward_method(model, method)


def reshard(model: nn.Module) -> None:
    """Put the shards back in place of the gathered weights that a forward pass with no backward leaves behind."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def abandon_passes(model: nn.Module) -> None:
    """Like `reshard`, which does nothing after a pass that an error has cut short, or whose backward is awaited."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            compat.abandon_pass(module)


def _shard(
    model: nn.Module, blocks: list[nn.Module], plan: FSDPPlan, device: torch.device, journal: Journal, receive: Callable
) -> None:
    compat.require_known_fsdp()
    backend_averages = compat.reduce_scatter_averages(device)
    if plan.strategy == "HYBRID_SHARD" and not backend_averages:
        raise ConfigError(
            f"fsdp_config.sharding_strategy: HYBRID_SHARD does not work on a CPU with torch {torch.__version__}; "
            f"use FULL_SHARD, or upgrade: {compat.GET_CURRENT_STACK}."
        )
    mesh = plan.dims.mesh(device.type) if backend_averages else plan.dims.mesh(device.type)["shard"]
    # Inputs are left as they are: autocast converts what needs it.
    precision = MixedPrecisionPolicy(plan.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    with ranks.together():
        zeros = zeros_in_files(plan.offload_path) if plan.offload_path else pinned_zeros
    offload = None if plan.offload == "none" else Offload(device, zeros)
    for unit in [*blocks, model]:
        receive([parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)])
        # The root holds the head, which backward needs first.
        frees_weights = unit is not model and plan.frees_gathered_blocks
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=frees_weights)
        assert isinstance(unit, FSDPModule)
        compat.allow_frozen_weights_of_other_dtypes(unit)
        compat.gather_as_stored(unit)
        compat.watch_process_groups(unit, journal.watch)
        hooks: list[ReduceHook] = []
        if not backend_averages:
            hooks.append(
                functools.partial(_finish_average, journal.watch(dist.group.WORLD) if plan.dims.replicas > 1 else None)
            )
        if offload is not None:
            with ranks.together():
                hooks.append(offload.add(unit))
        if plan.offload == "nvme":
            give_freed_memory_back()
        if hooks:
            unit.set_all_reduce_hook(functools.partial(_run_each, hooks))


def _run_each(hooks: list[ReduceHook], gradients: torch.Tensor) -> None:
    for hook in hooks:
        hook(gradients)


def _finish_average(replicas: Any, gradients: torch.Tensor) -> None:
    if replicas is not None:
        dist.all_reduce(gradients, group=replicas)
    gradients.div_(ranks.world_size())


def _receive(
    tensors: Iterable[torch.Tensor],
    device: torch.device,
    frozen_dtype: torch.dtype | None = None,
    is_overwritten: bool = False,
) -> None:
    """Give each tensor rank 0's value on `device`. It stays the same object, so that tied weights stay tied.

    With a `frozen_dtype`, all become fp32 but the frozen ones of that type.
    """
    tensors = list(tensors)
    for tensor, dtype in zip(tensors, ranks.from_rank_zero([tensor.dtype for tensor in tensors]), strict=True):
        received = torch.empty(tensor.shape, dtype=dtype, device=device)
        if ranks.rank() == 0 and not is_overwritten:
            copied_into(received, tensor.detach())
        if ranks.world_size() > 1 and not is_overwritten:
            # Through an alias: the backend's thread holds its tensor a moment longer, and a held one cannot be swapped.
            dist.broadcast(received.data, src=0)
        if frozen_dtype and dtype.is_floating_point and (tensor.requires_grad or dtype != frozen_dtype):
            received = received.float()
        if isinstance(tensor, nn.Parameter):
            received = nn.Parameter(received, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, received)
