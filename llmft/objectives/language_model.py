"""Any transformers language model, as Composer trains it: a class for each kind."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from composer.models import HuggingFaceModel
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torchmetrics import Metric
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from llmft.batches.microbatch import Microbatch, target_positions
from llmft.batches.sample import IGNORED
from llmft.data.kinds import Kind
from llmft.model.forward import loss
from llmft.model.forward.head import LogitTransform, bypassed
from llmft.model.forward.inner_calls import InnerCalls
from llmft.model.forward.last_mlp import LastMlp
from llmft.model.forward.packed_attention import PACKED_ATTENTION, packing_arguments
from llmft.model.lora.adapter import adapter_of
from llmft.model.lora.token_rows import has_trained_rows, with_trained_rows
from llmft.objectives.metrics import CrossEntropy, TargetTokens, TokenAccuracy
from llmft.runtime.console import muted
from llmft.runtime.errors import ConfigError


class LanguageModel(HuggingFaceModel):
    """Override `token_losses` for another objective. Masking and weighting stay here, so it holds on any hardware.

    A new instance takes the plain path. `choose_fast_paths` turns on what it finds to be right for the model.
    """

    kind: ClassVar[Kind]
    model: Any

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None):
        # Composer would refuse a tokenizer with more tokens than the embedding, though the data may use none of them.
        with muted("composer"), muted("transformers"):
            super().__init__(
                model,
                eval_metrics=[CrossEntropy(), TargetTokens(), TokenAccuracy()],
                shift_labels=self.kind is Kind.CAUSAL,
                should_save_peft_only=False,
            )
        self.tokenizer: Any = tokenizer
        self.compute_dtype = torch.float32
        self.trains_in_fp8 = False
        self.padded_attention: str = model.config._attn_implementation
        self.packed_attention = PACKED_ATTENTION
        self.uses_tiled_attention = False
        self.logit_transform: LogitTransform | None = None
        """Set where the head is known to be all that stands between the hidden states and the logits, but for this."""
        self.narrows_stream = False
        self.last_mlp: LastMlp | None = None
        self.cross_entropy_kernel: loss.CrossEntropyKernel = loss.cross_entropy_and_gradient
        self._attention = self.padded_attention
        self.balances_experts = bool(getattr(model.config.get_text_config(), "output_router_logits", False))
        self._inner_calls, self._is_running = InnerCalls(model, self._as_an_ordinary_model), False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        was_running, self._is_running = self._is_running, True
        try:
            return super().__call__(*arguments, **options)
        finally:
            self._is_running = was_running

    def token_losses(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """One loss for each of a chunk of target positions, from fp32 `[targets, vocabulary]` logits."""
        return nn.functional.cross_entropy(logits, labels, reduction="none")

    @property
    def has_own_objective(self) -> bool:
        own = type(self)
        return own.token_losses is not LanguageModel.token_losses or own.loss is not LanguageModel.loss

    @property
    def uses_loss_kernel(self) -> bool:
        # It takes gradients before the loss scale is known, and fp16's range cannot hold them unscaled.
        return self.logit_transform is not None and not self.has_own_objective and self.compute_dtype != torch.float16

    def describe(self) -> str:
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        if (adapter := adapter_of(self)) is None:
            return f"{type(self.model).__name__}, {sum(weight.numel() for weight in self.parameters()):,} parameters"
        base = f"{adapter.merged_structure.num_parameters():,} parameters"
        return f"{type(self.model).__name__}, {base}, {trained:,} trained with LoRA"

    def forward(self, batch: Microbatch) -> dict[str, Any]:
        """The mean objective as `loss`, with `cross_entropy_sum`, `num_targets` and perhaps the experts' `aux_loss`.

        Without gradients there is `num_correct` too.
        Without labels it returns `logits` instead, at the batch's `target_positions` if it has them.
        The loss is computed here, not in `loss()`, because FSDP has gathered the head's weights only in here.
        """
        input_ids, positions = batch["input_ids"], batch.get("target_positions")
        with self._inner_calls.own(), self.autocast(input_ids.device), self._sparing_the_last_mlp(batch):
            states, outputs = self._final_states(batch)
            balancing = self._balancing_loss(outputs) if self.balances_experts else None
            del outputs
            if (
                states.shape[:2]
                != next(batch[key] for key in ("labels", "target_ids", "input_ids") if key in batch).shape
            ):
                raise ConfigError(
                    f"model: {type(self.model).__name__} does not give one output for each token, so no label has "
                    "its place; name another model."
                )
            if "labels" not in batch:
                return {"logits": self._to_logits(states if positions is None else states.flatten(0, 1)[positions])}
            if positions is None:
                positions = target_positions(batch["labels"], self.kind)
            targets = states.flatten(0, 1).index_select(0, positions)
            labels = batch["labels"].flatten()[positions + (self.kind is Kind.CAUSAL)]
            objective, cross_entropy, *correct = self._summed_losses(targets, labels, input_ids.numel())
        num_targets = batch.get("num_targets", len(positions))
        # A filler's loss is zero, but stays attached to the graph so that its rank joins the reductions.
        counts = float(num_targets > 0)
        results = {
            "loss": objective * (counts / max(num_targets, 1)),
            "cross_entropy_sum": cross_entropy * counts,
            "num_targets": num_targets,
        }
        if correct:
            results["num_correct"] = correct[0] * counts
        if balancing is not None:
            weight, aux_loss = balancing
            results |= {"loss": results["loss"] + counts * weight * aux_loss, "aux_loss": aux_loss.detach()}
        return results

    def loss(self, outputs: dict[str, Any], batch: Microbatch) -> torch.Tensor:
        return outputs["loss"]

    def eval_forward(self, batch: Microbatch, outputs: Any = None) -> dict[str, Any]:
        # Through __call__, or FSDP would not gather the weights.
        return self(batch) if outputs is None else outputs

    def update_metric(self, batch: Microbatch, outputs: dict[str, Any], metric: Metric) -> dict:
        metric.update(outputs)
        return {}

    def generate(self, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        """transformers' own. Under sharding every rank must call this, and stop at the same token."""
        self._use_attention(self.padded_attention)
        # Each new length of the cache would be compiled anew.
        with self._inner_calls.own(), self.autocast(input_ids.device), torch.compiler.set_stance("force_eager"):
            return self.model.generate(input_ids=input_ids, **kwargs)

    def autocast(self, device: torch.device) -> torch.autocast:
        mixed = self.compute_dtype != torch.float32
        return torch.autocast(device.type, self.compute_dtype, enabled=mixed, cache_enabled=False)

    @contextlib.contextmanager
    def _as_an_ordinary_model(self) -> Iterator[None]:
        """Under sharding every rank must call the inner model together."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._use_attention, self._attention)
            self._use_attention(self.padded_attention)
            # A subclass's own forward has its weights gathered, and its precision is its own affair.
            if not self._is_running:
                if isinstance(self, FSDPModule) and isinstance(self._first_weight(), DTensor):
                    self.unshard()
                    stack.callback(self.reshard)
                if any(weight.dtype != torch.float32 for weight in self.parameters()):
                    stack.enter_context(self.autocast(self._first_weight().device))
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _first_weight(self) -> torch.Tensor:
        return next(self.model.get_input_embeddings().parameters())

    def _sparing_the_last_mlp(self, batch: Microbatch) -> contextlib.AbstractContextManager[None]:
        # An evaluation would gain less than its own compiled graph costs.
        if self.last_mlp is None or not self.training or "target_positions" not in batch:
            return contextlib.nullcontext()
        return self.last_mlp.on_targets(batch["target_positions"], batch["input_ids"].numel())

    def _final_states(self, batch: Microbatch) -> tuple[torch.Tensor, Any]:
        """For every position, the head's input on the fused path or else the model's own logits, and all it returns."""
        is_packed = "boundaries" in batch
        self._use_attention(self.packed_attention if is_packed else self.padded_attention)
        if is_packed:
            inputs = packing_arguments(batch, self.uses_tiled_attention)
        else:
            inputs = {"attention_mask": batch.get("attention_mask")}
        inputs |= {"input_ids": batch["input_ids"], "return_dict": True} | self._other_inputs(batch)
        if self.logit_transform is None:
            outputs = self.model(**inputs)
            return outputs.logits, outputs
        with bypassed(self.model.get_output_embeddings()) as head_inputs:
            outputs = self.model(**inputs)
        return head_inputs[0], outputs

    def _balancing_loss(self, outputs: Any) -> tuple[float, torch.Tensor]:
        """With the weight that the model itself would give it."""
        weight = getattr(self.model, "router_aux_loss_coef", getattr(self.model, "aux_loss_coef", None))
        if weight is None or self.kind is not Kind.CAUSAL or not torch.is_tensor(getattr(outputs, "aux_loss", None)):
            raise ConfigError(
                f"model: its config turns on the experts' balancing loss, which {type(self.model).__name__} does not "
                "hand out; set model.config_overrides.output_router_logits=false."
            )
        return weight, outputs.aux_loss.float()

    def _other_inputs(self, batch: Microbatch) -> dict[str, Any]:
        return {"use_cache": False}

    def _use_attention(self, name: str) -> None:
        # It stays set after the forward pass, because activation checkpointing runs the blocks again in backward.
        if name != self._attention:
            with muted("transformers"):
                # T5's stacks have copies of the config, which transformers would pass over.
                for part in self.model.modules():
                    if isinstance(part, PreTrainedModel) and type(part.config) is type(self.model.config):
                        part.set_attn_implementation(name)
            self._attention = name

    def _to_logits(self, states: torch.Tensor) -> torch.Tensor:
        if self.logit_transform is None:
            return states.float()
        head = self.model.get_output_embeddings()
        return self.logit_transform(
            with_trained_rows(head, states, nn.functional.linear(states, head.weight, head.bias))
        )

    def _summed_losses(self, states: torch.Tensor, labels: torch.Tensor, tokens: int) -> tuple[torch.Tensor, ...]:
        head = self.model.get_output_embeddings()
        vocab_size = states.shape[-1] if self.logit_transform is None else head.out_features
        rows = loss.chunk_size(vocab_size, tokens, states.device)
        if not self.uses_loss_kernel or not torch.is_grad_enabled():
            objective = self.token_losses if self.has_own_objective else None
            # A quarter of the rows, since this way holds several fp32 copies of the logits.
            return loss.summed_losses(states, labels, self._to_logits, objective, rows // 4)
        bias = None if head.bias is None else head.bias.to(self.compute_dtype)
        inputs = states.to(self.compute_dtype), head.weight, bias
        own = (head.trained_rows, head.trained_ids) if has_trained_rows(head) else ()
        kernel = self.cross_entropy_kernel
        total = loss.FusedCrossEntropy.apply(*inputs, labels, self.logit_transform, kernel, rows, *own)
        return total, total.detach()


class CausalLM(LanguageModel):
    """Each position predicts the next label."""

    kind = Kind.CAUSAL


class MaskedLM(LanguageModel):
    """Each position predicts its own label."""

    kind = Kind.MASKED

    def _other_inputs(self, batch: Microbatch) -> dict[str, Any]:
        return {}


class Seq2SeqLM(LanguageModel):
    """`input_ids` are the source and `labels` the target. Without labels, give the target as `target_ids`."""

    kind = Kind.SEQ2SEQ

    def _other_inputs(self, batch: Microbatch) -> dict[str, Any]:
        target, config = batch["labels" if "labels" in batch else "target_ids"], self.model.config
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            shifted = self.model.prepare_decoder_input_ids_from_labels(target)
        else:
            shifted = nn.functional.pad(target[:, :-1], (1, 0), value=config.decoder_start_token_id)
            shifted = shifted.masked_fill(shifted == IGNORED, config.pad_token_id)
        return {"decoder_input_ids": shifted, "use_cache": False}
