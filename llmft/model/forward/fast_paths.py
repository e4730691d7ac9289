"""How a model computes. Nothing here changes its result beyond rounding."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from llmft.activations.checkpointing import Shortcuts
from llmft.batches.microbatch import Layout
from llmft.kernels.cross_entropy import CrossEntropyKernel, LogitTransform, cross_entropy_and_gradient
from llmft.model.forward.last_mlp import LastMlp
from llmft.model.forward.layer_kernels import Layers
from llmft.model.forward.packed_attention import PACKED_ATTENTION
from llmft.model.forward.residual import Residual
from llmft.parallel.context import ContextGroup


@dataclass(frozen=True)
class FastPaths:
    """By default, the plain path."""

    compute_dtype: torch.dtype = torch.float32
    fp8: bool = False
    layout: Layout = Layout.PADDED
    row_multiple: int = 1
    padded_attention: str | None = None
    """None for the one that the model came with."""
    packed_attention: str = PACKED_ATTENTION
    shares_prefixes: bool = False
    tiled_attention: bool = False
    recurrent_kernels: bool = False
    logit_transform: LogitTransform | None = None
    """Set where the head is known to be all that stands between the hidden states and the logits, but for this."""
    narrows_stream: bool = False
    """The embeddings give bf16, as they do under FSDP. Autocast alone leaves the states between blocks in fp32."""
    last_mlp: LastMlp | None = None
    context: ContextGroup | None = None
    """The ranks that each take a part of a packed row."""
    shortcuts: Mapping[nn.Module, Shortcuts] = field(default_factory=dict)
    """Of each block, where memory is short."""
    layers: Layers = field(default_factory=dict)
    """Those that run on our kernels."""
    residuals: Mapping[nn.Module, Residual] = field(default_factory=dict)
    """The uncompiled blocks whose norms do their sums."""
    compiled: bool = False
    loss_kernel: CrossEntropyKernel = cross_entropy_and_gradient
    description: str = ""

    @property
    def fused_loss(self) -> bool:
        return self.logit_transform is not None

    @property
    def uses_loss_kernel(self) -> bool:
        # It takes gradients before the loss scale is known, and fp16's range cannot hold them unscaled.
        return self.fused_loss and self.compute_dtype != torch.float16
