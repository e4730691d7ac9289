"""What differs between the current stack and the stock one, and every private name of torch that we use."""

import shlex
from collections.abc import Iterable
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.fx.experimental._config
import transformers

try:
    from torch.nn.attention.varlen import varlen_attn
except ImportError:
    varlen_attn = None  # type: ignore[assignment]

VERSIONS = {"torch": str(torch.__version__), "transformers": transformers.__version__}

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

# torch 2.10 has the function, but without windows or a scale.
HAS_VARLEN_ATTENTION = varlen_attn is not None and torch.__version__ >= "2.11"


def way_to_current_stack() -> str:
    package = Path(__file__).parent
    in_wheel = package / "requirements.lock"
    lock = in_wheel if in_wheel.exists() else package.parent / "requirements.lock"
    return f"`pip install --no-deps -r {shlex.quote(str(lock))}` installs the current stack"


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
) -> torch.Tensor:
    """Causal attention within each example of `[tokens, heads, head size]` tensors."""
    behind = -1 if window is None else window - 1
    inputs = (query, key, value, boundaries, boundaries, longest, longest)
    if not dropout:
        return varlen_attn(*inputs, scale=scale, window_size=(behind, 0))  # type: ignore[return-value]
    return _flash_attention_with_dropout(inputs, scale, behind, dropout)


@torch.compiler.disable
def _flash_attention_with_dropout(inputs: tuple, scale: float | None, behind: int, dropout: float) -> torch.Tensor:
    # The kernel under varlen_attn, which itself offers no dropout.
    return torch.ops.aten._flash_attention_forward(
        *inputs, dropout, True, False, scale=scale, window_size_left=behind, window_size_right=0
    )[0]


def keep_settings_static(blocks: Iterable[torch.nn.Module]) -> None:
    """Have the compiler take the blocks' numeric attributes as constants, even with dynamic shapes."""
    # Or a norm's epsilon becomes a CPU tensor, with C++ kernels of its own.
    torch._dynamo.config.specialize_float = True
    # Or sizes that happen to be equal at first are compiled as one, and again when they differ.
    torch.fx.experimental._config.use_duck_shape = False
    for block in blocks:
        for module in block.modules():
            # Or the head size is symbolic under FSDP, and rotary embeddings take ten times as long.
            # FSDP's hooks run outside our graphs, so the compiler need not know of it.
            module._is_fsdp_managed_module = False  # type: ignore[assignment]


mark_static = torch._dynamo.mark_static


def reduce_scatter_averages(device: torch.device) -> bool:
    """Whether the backend obeys `ReduceOp.AVG`. torch 2.7's gloo silently sums instead. All ranks must call this."""
    result = torch.empty(1, device=device)
    dist.reduce_scatter_tensor(result, torch.ones(dist.get_world_size(), device=device), op=dist.ReduceOp.AVG)
    return round(result.item()) == 1


def count_edits(tensors: Iterable[torch.Tensor]) -> int:
    """Grows whenever one of the tensors is changed in place."""
    return sum(tensor._version for tensor in tensors)
