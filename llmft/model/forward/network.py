"""Any transformers language model as a Composer model, which turns a microbatch into `Predictions`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from composer.models import ComposerModel
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from llmft.activations.checkpointing import allow_shortcuts, forward_owner
from llmft.batches.microbatch import Microbatch
from llmft.kinds import CAUSAL, Kind
from llmft.model.forward.compiling import compile_blocks
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.forward.inner_calls import InnerCalls
from llmft.model.forward.layer_kernels import put_on_kernels
from llmft.model.forward.packing import mark_chunked_layers, packing_arguments
from llmft.model.forward.per_layer_inputs import deal_per_layer_inputs_once
from llmft.model.forward.predictions import Part, Predictions
from llmft.model.forward.recurrent import keep_examples_apart
from llmft.model.loading.architecture import balances_experts
from llmft.model.lora.adapter import adapter_of
from llmft.model.lora.fused_layer import fuse_adapters
from llmft.model.lora.nf4 import NF4Linear, NF4Stack
from llmft.parallel.context import ContextGroup
from llmft.runtime import ConfigError, compat, muted

Result = TypeVar("Result")


class Network(ComposerModel):
    """It is FSDP's root, so the head's weights are gathered only within its `forward`.

    Composer's HuggingFaceModel would import every architecture of transformers', which takes seconds.
    """

    kind: ClassVar[Kind]
    reads_every_position = False
    """Whether a subclass may use the last block's output away from the targets."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None):
        super().__init__()
        self.model: Any = model
        self.config: Any = model.config
        self.tokenizer: Any = tokenizer
        self.balances_experts = balances_experts(model.config)
        self._paths = FastPaths()
        self._attention = self.own_attention = compat.attention_of(model)
        self._inner_calls, self._is_running = InnerCalls(model, self._as_an_ordinary_model), False
        self._attention_chunk = mark_chunked_layers(model)
        if self.kind.packs:
            keep_examples_apart(model)
        deal_per_layer_inputs_once(model)
        for embedding in (part for part in model.modules() if isinstance(part, nn.Embedding)):
            embedding.register_forward_hook(self._narrowed)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        was_running, self._is_running = self._is_running, True
        try:
            return super().__call__(*arguments, **options)
        finally:
            self._is_running = was_running

    @property
    def paths(self) -> FastPaths:
        return self._paths

    def use(self, paths: FastPaths, blocks: Sequence[nn.Module]) -> None:
        """Once, for paths that have passed their checks."""
        self._paths = paths
        allow_shortcuts(paths.shortcuts)
        put_on_kernels(paths.layers)
        for block in blocks if paths.compiled or paths.layers else ():
            fuse_adapters(block)
        for block, residual in paths.residuals.items():
            forward_owner(block).forward = residual.in_place_of(forward_owner(block).forward)
        if paths.compiled:
            compile_blocks(self, blocks, paths.layers)

    @contextlib.contextmanager
    def trying(self, paths: FastPaths) -> Iterator[None]:
        chosen, self._paths = self._paths, paths
        try:
            yield
        finally:
            self._paths = chosen

    def describe(self) -> str:
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        if (adapter := adapter_of(self)) is None:
            return f"{type(self.model).__name__}, {sum(weight.numel() for weight in self.parameters()):,} parameters"
        base = f"{adapter.merged_structure.num_parameters():,} parameters"
        base += " in NF4" * any(isinstance(layer, NF4Linear | NF4Stack) for layer in self.modules())
        return f"{type(self.model).__name__}, {base}, {trained:,} trained with LoRA"

    def forward(self, batch: Microbatch) -> dict[str, Any]:
        """For a batch without labels: its `logits`, at its `target_positions` if it has them."""
        ids = batch.get("target_ids", batch["input_ids"])
        everywhere: Microbatch = {"labels": ids, "target_positions": torch.arange(ids.numel(), device=ids.device)}
        logits = self.predict(everywhere | batch, Predictions.logits)
        return {"logits": logits if "target_positions" in batch else logits.unflatten(0, ids.shape)}

    def predict(self, batch: Microbatch, read: Callable[[Predictions], Result]) -> Result:
        """For `forward` to call."""
        labels, positions = batch["labels"], batch.get("target_positions")
        is_listed, context = positions is not None, self._paths.context if "boundaries" in batch else None
        positions = self.kind.target_positions(labels) if positions is None else positions
        targets = batch["target_labels"] if "target_labels" in batch else self.kind.labels_at(labels, positions)
        part = None
        if context is not None:
            labels = context.own(labels)
            part = Part(context, (positions // labels.numel() == context.rank).nonzero().squeeze(1))
            positions = positions[part.targets] % labels.numel()
        sparing = self._sparing_the_last_mlp(positions if is_listed else None, labels.numel())
        with self._inner_calls.own(), self.autocast(labels.device), sparing:
            states, balancing = self._final_states(batch, context)
            if states.shape[:2] != labels.shape:
                raise ConfigError(
                    f"model: {type(self.model).__name__} does not give one output for each token, so no label has "
                    "its place; name another model."
                )
            states = states.flatten(0, 1).index_select(0, positions)
            return read(Predictions(targets, balancing, states, self.kind.head(self.model), self._paths, batch, part))

    def read(self, batch: Microbatch, read: Callable[[Predictions], Result]) -> Result:
        """The same from outside. Under sharding every rank must call this."""
        return self.predict(batch, read)

    def generate(self, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        """transformers' own. Under sharding every rank must call this, and stop at the same token."""
        with self.generating(input_ids.device):
            return self.model.generate(input_ids=input_ids, **kwargs)

    @contextlib.contextmanager
    def generating(self, device: torch.device) -> Iterator[None]:
        self.use_attention(self._paths.padded_attention)
        # Each new length of the cache would be compiled anew.
        with self._inner_calls.own(), self.autocast(device), torch.compiler.set_stance("force_eager"):
            yield

    def autocast(self, device: torch.device) -> torch.autocast:
        dtype = self._paths.compute_dtype
        return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)

    @contextlib.contextmanager
    def _as_an_ordinary_model(self) -> Iterator[None]:
        """Under sharding every rank must call the inner model together."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.use_attention, self._attention)
            self.use_attention(self._paths.padded_attention)
            # A subclass's own forward has its weights gathered, and its precision is its own affair.
            if not self._is_running:
                embedding = self.model.get_input_embeddings()
                if isinstance(self, FSDPModule) and isinstance(next(embedding.parameters()), DTensor):
                    self.unshard()
                    stack.callback(self.reshard)
                if any(weight.dtype != torch.float32 for weight in self.parameters()):
                    stack.enter_context(self.autocast(next(embedding.parameters()).device))
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _narrowed(self, embedding: nn.Module, inputs: Any, output: Any) -> Any:
        if self._paths.narrows_stream and torch.is_tensor(output) and torch.is_autocast_enabled(output.device.type):
            return output.to(self._paths.compute_dtype)
        return output

    def _sparing_the_last_mlp(self, positions: Any, tokens: int) -> contextlib.AbstractContextManager[None]:
        # An evaluation would gain less than its own compiled graph costs.
        if self._paths.last_mlp is None or not self.training or positions is None:
            return contextlib.nullcontext()
        return self._paths.last_mlp.on_targets(positions, tokens)

    def _final_states(
        self, batch: Microbatch, context: ContextGroup | None
    ) -> tuple[torch.Tensor, tuple[float, torch.Tensor] | None]:
        """For every position, the head's input on the fused path, or else the model's own logits."""
        paths, is_packed, head_inputs = self._paths, "boundaries" in batch, []
        self.use_attention(paths.packed_attention if is_packed else paths.padded_attention)
        if is_packed:
            inputs = packing_arguments(
                batch, paths.tiled_attention, self._attention_chunk, paths.recurrent_kernels, context
            )
        else:
            inputs = {"attention_mask": batch.get("attention_mask")}
        ids = batch["input_ids"] if context is None else context.own(batch["input_ids"])
        inputs |= {"input_ids": ids, "return_dict": True} | self.kind.model_inputs(self.model, batch)

        def bypass(head: nn.Module, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
            head_inputs.append(arguments[0])
            return arguments[0][..., :1, :].detach()

        head = self.kind.head(self.model)
        with head.register_forward_pre_hook(bypass) if paths.fused_loss else contextlib.nullcontext():
            logits, outputs = self.kind.run(self.model, inputs)
        return head_inputs[0] if paths.fused_loss else logits, self._balancing_loss(outputs)

    def _balancing_loss(self, outputs: Any) -> tuple[float, torch.Tensor] | None:
        if not self.balances_experts or self.kind.scores:
            return None
        weight = getattr(self.model, "router_aux_loss_coef", getattr(self.model, "aux_loss_coef", None))
        if weight is None or self.kind is not CAUSAL or not torch.is_tensor(getattr(outputs, "aux_loss", None)):
            raise ConfigError(
                f"model: its config turns on the experts' balancing loss, which {type(self.model).__name__} does not "
                "hand out; set model.config_overrides.output_router_logits=false."
            )
        return weight, outputs.aux_loss.float()

    def use_attention(self, name: str | None) -> None:
        # It stays set after the forward pass, because activation checkpointing runs the blocks again in backward.
        if (name := name or self.own_attention) != self._attention:
            with muted("transformers"):
                # T5's stacks have copies of the config, which transformers would pass over.
                for part in self.model.modules():
                    if isinstance(part, PreTrainedModel) and type(part.config) is type(self.model.config):
                        part.set_attn_implementation(name)
            self._attention = name
