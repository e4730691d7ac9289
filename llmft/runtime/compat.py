"""What differs between the two stacks, and the private names of torch, Triton and transformers' models that we use."""

import contextlib
import datetime
import functools
import inspect
import operator
import os
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch.distributed as dist
import torch.fx.experimental._config
import torch.utils._pytree
import transformers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.utils import chat_template_utils

from llmft.runtime.errors import ConfigError

try:
    from torch.nn.attention.varlen import varlen_attn
except ImportError:
    varlen_attn = None  # type: ignore[assignment]

VERSIONS = {"torch": str(torch.__version__), "transformers": transformers.__version__}
GET_CURRENT_STACK = "`llmft-install` installs the current stack"

# All that the pickle in a distributed checkpoint needs, beside dtypes. None of these runs other code.
CHECKPOINT_INDEX_GLOBALS = frozenset(
    [
        "torch.Size",
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
        "torch.distributed.checkpoint.metadata.Metadata",
        "torch.distributed.checkpoint.metadata.MetadataIndex",
        "torch.distributed.checkpoint.metadata.TensorProperties",
        "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
        "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        "torch.serialization._get_layout",
    ]
)

# The methods of a process group that FSDP's gathers and reductions arrive at.
FSDP_COLLECTIVES = ("_allgather_base", "_reduce_scatter_base", "allreduce")

# torch 2.10 has the function, but without windows or a scale.
HAS_VARLEN_ATTENTION = varlen_attn is not None and torch.__version__ >= "2.11"

# transformers 5 gives each tensor the type of the parameter that it replaces, and copies none that has it.
MAPS_WEIGHTS = transformers.__version__ >= "5"

# transformers 5 has its recurrent layers call functions of fixed names, with their own keyword arguments.
HAS_RECURRENT_FUNCTIONS = transformers.__version__ >= "5"

# Earlier ones would leave a block uncompiled within `Intercepting`.
INTERCEPTS_COMPILED_CODE = torch.__version__ >= "2.11"

RUNS_TORCHAO = RUNS_OUR_KERNELS = torch.__version__ >= "2.11"

# On torch 2.7, backward may end while a copy that FSDP's reduce hook has started is still under way.
BACKWARD_AWAITS_REDUCE_HOOKS = torch.__version__ >= "2.11"


class Intercepting(TorchDispatchMode):
    """Hands `handle` each operator's name, what runs it, and its keywords. In compiled code, only those left whole."""

    def __init__(self, handle: Callable[[str, Callable[[], Any], dict[str, Any]], Any]):
        super().__init__()
        self._handle = handle

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(function.name(), lambda: function(*args, **kwargs or {}), kwargs or {})


def cudnn_attention(states: list[torch.Tensor], scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal, of `[1, heads, tokens, head size]`. With the output comes each query's log of its sum of weights."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(*states, None, True, 0.0, True, scale=scale)[:2]


def cudnn_attention_gradients(saved: list[torch.Tensor], scale: float) -> tuple[torch.Tensor, ...]:
    """From the output's gradient, and that function's inputs and results."""
    length, no_seed = saved[0].shape[2], saved[0].new_zeros((), dtype=torch.long)
    unused = no_seed, no_seed, None, None, None, length, length, 0.0
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(*saved, *unused, True, scale=scale)


def varlen_flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    boundaries: torch.Tensor,
    longest: int,
    *,
    scale: float | None,
    window: int | None,
    dropout: float,
    query_boundaries: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention within each example of `[tokens, heads, head size]` tensors. Fewer queries are its last."""
    behind = -1 if window is None else window - 1
    inputs = (
        query,
        key,
        value,
        boundaries if query_boundaries is None else query_boundaries,
        boundaries,
        longest,
        longest,
    )
    if not dropout:
        return varlen_attn(*inputs, scale=scale, window_size=(behind, 0))  # type: ignore[return-value]
    return _flash_attention_with_dropout(inputs, scale, behind, dropout)


@torch.compiler.disable
def _flash_attention_with_dropout(inputs: tuple, scale: float | None, behind: int, dropout: float) -> torch.Tensor:
    # The kernel under varlen_attn, which itself offers no dropout.
    return torch.ops.aten._flash_attention_forward(
        *inputs, dropout, True, False, scale=scale, window_size_left=behind, window_size_right=0
    )[0]


def float8_product(
    left: torch.Tensor,
    right: torch.Tensor,
    left_units: torch.Tensor,
    right_units: torch.Tensor,
    dtype: torch.dtype,
    sums_coarsely: bool = False,
    output: torch.Tensor | None = None,
) -> torch.Tensor:
    """`left @ right.T`, of factors in which 1 stands for their units."""
    options: Any = {"out_dtype": dtype, "use_fast_accum": sums_coarsely} | ({} if output is None else {"out": output})
    # Not `.T`: the compiler would move that of a saved tensor to the forward pass, and hold it past backward.
    return torch._scaled_mm(left, right.t(), left_units, right_units, **options)


def keep_settings_static(blocks: Iterable[torch.nn.Module]) -> None:
    """Or the head size is symbolic under FSDP, and rotary embeddings take ten times as long."""
    for module in (module for block in blocks for module in block.modules()):
        # FSDP's hooks run outside our graphs, so the compiler need not know of it.
        module._is_fsdp_managed_module = False  # type: ignore[assignment]


@contextlib.contextmanager
def compiler_settings(usual_tokens: int) -> Iterator[None]:
    """Around a whole run, since a pass may be compiled at any time."""
    # torch 2.11 would compile backward again for a short row, and then go on using that for the long ones.
    # It joins a norm's sums by row and by column, which pays once they outgrow the cache.
    sums = {"triton.mix_order_reduction_non_strict_mode": True, "triton.mix_order_reduction": usual_tokens >= 8192}
    with (
        # Or a norm's epsilon becomes a CPU tensor, with C++ kernels of its own.
        torch._dynamo.config.patch(specialize_float=True),
        # A model may have four kinds of block, each with a graph for training and one for evaluation, and more.
        torch._dynamo.config.patch(recompile_limit=32),
        # Or sizes that happen to be equal at first are compiled as one, and again when they differ.
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # Backward redoes norms, activation functions and casts, even those that a product reads.
        torch._functorch.config.patch(
            ban_recompute_materialized_backward=False,
            ban_recompute_used_far_apart=False,
            ban_recompute_long_fusible_chains=False,
        ),
        torch._inductor.config.patch(sums if torch.__version__ >= "2.11" else {}),
    ):
        yield


attention_of = operator.attrgetter("config._attn_implementation")
has_sdpa = operator.attrgetter("_supports_sdpa")
compile_chat_template = chat_template_utils._compile_jinja_template
map_leaves = torch.utils._pytree.tree_map_only
mark_static = torch._dynamo.mark_static
multiply_each = torch._foreach_mul_


def block_classes(module: Any) -> Iterable[str]:
    return getattr(module, "_no_split_modules", None) or ()


def experts_of(model: Any) -> str | None:
    return getattr(model.config.get_text_config(), "_experts_implementation", None)


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    return experts._apply_gate(gate_and_up)


def torch_version_of(function: Any) -> Callable[..., Any]:
    """Of one that transformers hands to another package where that is installed."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(function.forward).nonlocals["func"]
    return inspect.unwrap(function)


def commit_of(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def note_commit(config: Any, revision: str | None) -> None:
    """Newer releases of transformers no longer do."""
    config._commit_hash = commit_of(config) or revision


def set_job_timeout(timeout: datetime.timedelta) -> None:
    """A script may have started the process group with another."""
    dist.distributed_c10d._set_pg_timeout(timeout)


def process_group_named(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def job_timeout() -> datetime.timedelta:
    world: Any = dist.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout


def reduce_scatter_averages(device: torch.device) -> bool:
    """Whether the backend obeys `ReduceOp.AVG`. torch 2.7's gloo silently sums instead. All ranks must call this."""
    if dist.get_world_size() == 1 and device.type == "cuda":
        return True
    result = torch.empty(1, device=device)
    dist.reduce_scatter_tensor(result, torch.ones(dist.get_world_size(), device=device), op=dist.ReduceOp.AVG)
    return round(result.item()) == 1


def count_edits(tensors: Iterable[torch.Tensor]) -> int:
    """Grows whenever one of the tensors is changed in place."""
    return sum(tensor._version for tensor in tensors)


def must_be_called(layer: torch.nn.Module) -> bool:
    """Whether it or every module has been given a hook, or it has a `forward` of its own."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    every = torch.nn.modules.module
    forward_hooks = every._global_forward_hooks, every._global_forward_pre_hooks
    backward_hooks = every._global_backward_hooks, every._global_backward_pre_hooks
    return any(hooks + forward_hooks + backward_hooks) or "forward" in layer.__dict__


def start_tritons_compiler() -> None:
    """At its first pass in a process, LLVM sets signal handlers of its own, and that for SIGUSR1 does nothing."""
    # Triton may be missing, or of a release with other names.
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from triton._C.libtriton import ir, passes

        ir.load_dialects(context := ir.context())
        passes.common.add_cse(manager := ir.pass_manager(context))
        # From torch 2.10 on, Triton wants a name for the run.
        manager.run(ir.builder(context).create_module(), *[""] * (torch.__version__ >= "2.10"))


@functools.cache
def keep_tritons_launchers_apart() -> None:
    """All have one name, so Python may load two into one module, and a thread would get another kernel's launcher."""
    lock = threading.Lock()

    def load_a_copy(load: Callable[..., Any], *arguments: str) -> Any:
        with lock:
            return types.SimpleNamespace(**vars(load(*arguments)))

    with contextlib.suppress(ImportError, AttributeError):
        from triton.runtime import build

        build._load_module_from_path = functools.partial(load_a_copy, build._load_module_from_path)


def use_expandable_segments() -> None:
    """Microbatches of ever new lengths would else leave the GPU's memory in pieces."""
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            torch.cuda.memory._set_allocator_settings("expandable_segments:True")


def with_local_part(layout: DTensor, part: torch.Tensor) -> DTensor:
    """`from_local` would move `part` to the mesh's device."""
    return DTensor(part, layout._spec, requires_grad=False)


def require_known_fsdp() -> None:
    if torch.__version__ >= "2.12":
        raise ConfigError(f"torch {torch.__version__}: llmft shards only on 2.7 to 2.11; {GET_CURRENT_STACK}.")


def watch_process_groups(unit: Any, watch: Callable[[Any], Any]) -> None:
    """Have an FSDP unit use `watch(group)` in place of each of its process groups."""
    if (weights := unit._get_fsdp_state()._fsdp_param_group) is not None:
        groups = weights.mesh_info
        _assign(groups, shard_process_group=watch(groups.shard_process_group))
        if groups.replicate_mesh_dim is not None:
            _assign(groups, replicate_process_group=watch(groups.replicate_process_group))


def allow_frozen_weights_of_other_dtypes(unit: Any) -> None:
    """torch 2.7 wants one dtype for all of an FSDP unit's weights, though only those that train are reduced."""
    if torch.__version__ >= "2.8" or (weights := unit._get_fsdp_state()._fsdp_param_group) is None:
        return

    def find_dtypes() -> None:
        for weight in weights.fsdp_params:
            weight.init_dtype_attrs(weights.mp_policy)
        trained = max(weights.fsdp_params, key=lambda weight: weight.sharded_param.requires_grad)
        weights._orig_dtype, weights._reduce_dtype = trained.orig_dtype, trained.reduce_dtype

    weights._init_mp_dtypes = find_dtypes


def gather_as_stored(unit: Any) -> None:
    """Have an FSDP unit leave the type of each weight that its layer names in `gathered_as_stored`."""

    def keep_dtype(weight: Any, policy: Any) -> None:
        type(weight).init_dtype_attrs(weight, policy)
        _assign(weight, param_dtype=None)

    weights = unit._get_fsdp_state()._fsdp_param_group
    for weight in weights.fsdp_params if weights else ():
        if weight._module_info.param_name in getattr(weight._module_info.module, "gathered_as_stored", ()):
            _assign(weight, init_dtype_attrs=types.MethodType(keep_dtype, weight))


def abandon_pass(unit: Any) -> None:
    """Make an FSDP unit forget a pass that an error has cut short, and free its buffers."""
    state = unit._get_fsdp_state()
    _assign(state, _training_state=(idle := type(state._training_state).IDLE))
    _assign(state._state_ctx, iter_forward_root=None, post_backward_final_callback_queued=False)
    _assign(state._comm_ctx, all_gather_state=None, reduce_scatter_state=None, post_forward_order=[])
    if (weights := state._fsdp_param_group) is None:
        return
    _assign(weights, _training_state=idle, _post_forward_indices=[])
    _assign(weights, _all_gather_result=None, _all_reduce_state=None, _partial_reduce_output=None)
    weights.reshard()
    for weight in weights.fsdp_params:
        weight.free_unsharded_param()
        _assign(weight, unsharded_accumulated_grad=None)
        if hasattr(weight, "_unsharded_param"):
            weight._unsharded_param.grad = None


def mute_until_abandoned(unit: Any) -> None:
    """Have an FSDP unit's forward hooks do nothing, as they do while backward recomputes."""
    state = unit._get_fsdp_state()
    _assign(state, _training_state=type(state._training_state).PRE_BACKWARD)


def move_shards_to_host(
    unit: Any, place: Callable[[torch.Tensor], tuple[torch.Tensor, Callable[[], torch.Tensor]]]
) -> list[torch.Tensor]:
    """Returns an FSDP unit's new weights.

    For each flat, padded shard, `place` gives its copy on the host, and what FSDP shall call for it on the device.
    """
    if (weights := unit._get_fsdp_state()._fsdp_param_group) is None:
        return []
    # Later it would put back the shards that it knows.
    weights.lazy_init()
    for weight in weights.fsdp_params:
        on_host, fetch = place(weight._sharded_param_data)
        rows = weight.to_sharded_dtensor(on_host[: weight.sharded_size.numel()].view(weight.sharded_size))
        weight.sharded_param = torch.nn.Parameter(rows, weight.sharded_param.requires_grad)
        weight._setattr_on_modules(weight.sharded_param)
        _assign(weight, _sharded_param_data=types.SimpleNamespace(to=lambda *_, fetch=fetch, **__: fetch()))
        # With the second, backward ends only when the gradients have arrived.
        _assign(weight, offload_to_cpu=True, pin_memory=weights.device.type == "cuda")
    return [weight.sharded_param for weight in weights.fsdp_params]


def _assign(owner: Any, **fields: Any) -> None:
    """Plain assignment would succeed with a name that torch no longer reads."""
    for name, value in fields.items():
        if not hasattr(owner, name):
            raise ConfigError(
                f"torch {torch.__version__}: its FSDP has no {type(owner).__name__}.{name}, which llmft's sharding "
                f"needs; {GET_CURRENT_STACK}."
            )
        setattr(owner, name, value)
