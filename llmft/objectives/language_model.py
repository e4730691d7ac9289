"""A model together with its objective, as Composer trains it: a class for each kind."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torchmetrics import Metric
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from llmft.batches.grouping import extend_to, split_share, taken_apart
from llmft.batches.microbatch import OWN_INPUT, Layout, Microbatch
from llmft.batches.prefixes import size_when_sharing
from llmft.batches.sample import IGNORED, Sample, TokenSequence
from llmft.kinds import CAUSAL, CAUSAL_SCORER, ENCODER_SCORER, MASKED, SEQ2SEQ
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.forward.network import Network
from llmft.model.forward.predictions import Predictions
from llmft.model.lora.adapter import adapter_of
from llmft.objectives.base import Objective
from llmft.objectives.supervised import Supervised, cross_entropy
from llmft.objectives.totals import Loss, require_free_names
from llmft.parallel import ranks
from llmft.runtime import ConfigError

_FILLER = TokenSequence(np.zeros(2, np.int32), np.array([IGNORED, 3], np.int32))


class LanguageModel(Network):
    """Its objective is supervised training, unless a recipe gives it the config's."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None):
        super().__init__(model, tokenizer)
        self.reads_every_position = self.overrides("forward", "loss")
        self._supervised = _ModelsOwn(self) if self.overrides("token_losses", "loss") else Supervised()
        self.objective: Objective = self._supervised
        self.teacher: LanguageModel | None = None

    @property
    def context_size(self) -> int:
        """So many ranks get the same microbatch, and the same loss."""
        return 1 if self.paths.context is None else self.paths.context.size

    @classmethod
    def overrides(cls, *names: str) -> bool:
        return any(getattr(cls, name) is not getattr(LanguageModel, name) for name in names)

    def token_losses(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The hook of `Supervised`, for a subclass of the model."""
        return cross_entropy(logits, labels)

    def train_for(self, objective: Objective) -> None:
        if self.overrides("token_losses"):
            raise ConfigError(f"objective.name: {type(self).__name__}.token_losses would go unused; remove either.")
        self.objective = objective
        if getattr((body := self.model.base_model).config, "rescale_every", 0):
            # Or eval mode, which turns dropout off, would divide the weights that train. The export keeps the setting.
            body.config = copy.copy(body.config)
            body.config.rescale_every = 0
        self.train(self.training)

    def learn_from(self, teacher: "LanguageModel") -> None:
        # No submodule: it is sharded by itself, and never saved.
        vars(self)["teacher"] = teacher

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.objective.has_dropout or self.objective.needs_reference:
            self.model.eval()
        return self

    def use(self, paths: FastPaths, blocks: Sequence[torch.nn.Module]) -> None:
        if paths.layout is Layout.SINGLE and not self.objective.adds_up_over_tokens:
            raise ConfigError(
                f"objective.name: it needs a row's sequences in one pass, and {type(self.model).__name__} takes "
                f"{paths.description.partition('; ')[0]}; name another model."
            )
        super().use(paths, blocks)

    def groups(self, share: Sequence[Sample], max_tokens: int, max_examples: int | None) -> list[list[Sample]]:
        """Every rank must call this. All get equally many microbatches, since each one gathers the weights."""
        max_tokens *= self.context_size
        layout, size = self.paths.layout, size_when_sharing if self.paths.shares_prefixes else len
        share = list(map(self.objective.to_compute, share))
        if self.objective.adds_up_over_tokens:
            share = [part for example in share for part in taken_apart(example, layout, max_tokens, size)]
        groups = split_share(share, layout, max_tokens, max_examples, size)
        return extend_to(groups, ranks.largest(len(groups), within_step=True))

    def collate(self, samples: Sequence[Sample]) -> Microbatch:
        """With no samples it is a filler: a rank that has none left must still join each gather and reduction."""
        filler = Sample.of_answers([[_FILLER]] * max(1, len(self.objective.answers)))
        batch = self.kind.collate(
            samples or [filler],
            self.paths.layout,
            self.paths.row_multiple * self.context_size,
            self.paths.shares_prefixes,
        )
        batch["weight"] = sum(map(self.objective.weight, samples))
        batch["num_parts"] = sum(len(each.sequences) if self.objective.adds_up_over_tokens else 1 for each in samples)
        inputs: Any = {OWN_INPUT + name: each for name, each in self.objective.inputs(samples or [filler]).items()}
        batch |= inputs
        return batch if samples else batch | {"num_examples": 0, "num_tokens": 0, "num_targets": 0}

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.teacher is not None and arguments and "labels" in (batch := arguments[0]):
            # Before FSDP's hooks, so that the two models' gathers never interleave.
            with torch.no_grad():
                arguments = batch | {"teacher": self.teacher.read(batch, lambda own: own)}, *arguments[1:]
        return super().__call__(*arguments, **options)

    def forward(self, batch: Microbatch) -> dict[str, Any]:
        """The mean to minimise as `loss`, with the objective's `sums`, their `weight`, and `num_targets`."""
        if "labels" not in batch:
            return super().forward(batch)
        return self.predict(batch, functools.partial(self._outputs, batch))

    def loss(self, outputs: dict[str, Any], batch: Microbatch) -> torch.Tensor:
        return outputs["loss"]

    def eval_forward(self, batch: Microbatch, outputs: Any = None) -> dict[str, Any]:
        # Through __call__, or FSDP would not gather the weights.
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train: bool) -> dict[str, Metric]:
        return {} if is_train else {"Loss": Loss(self.objective.derived, self.context_size)}

    def update_metric(self, batch: Microbatch, outputs: dict[str, Any], metric: Metric) -> dict:
        metric.update(outputs)
        return {}

    def _outputs(self, batch: Microbatch, predictions: Predictions) -> dict[str, Any]:
        num_targets = batch.get("num_targets", len(predictions.labels))
        weight, counts = batch.get("weight", num_targets), float(num_targets > 0)
        # A plain batch has no samples for another objective to read.
        objective = self.objective if "weight" in batch else self._supervised
        # A filler's loss is zero, but stays attached to the graph so that its rank joins the reductions.
        sums = {
            name: term.sum(dtype=torch.promote_types(term.dtype, torch.float32)) * counts
            for name, term in objective.terms(predictions).items()
        }
        if "loss" not in sums:
            raise ConfigError(f"objective: {type(objective).__name__}.terms gives no loss; add that key.")
        require_free_names(sums)
        loss = sums.get("objective", sums["loss"]).float() / (weight or 1)
        if predictions.balancing is not None:
            factor, aux_loss = predictions.balancing
            loss = loss + counts * factor * aux_loss
            sums |= {"aux_loss": aux_loss * weight} if self.training else {}
        sums = {name: total.detach() for name, total in sums.items()}
        return {"loss": loss, "sums": sums, "weight": weight, "num_targets": num_targets}


class _ModelsOwn(Supervised):
    def __init__(self, model: LanguageModel):
        self._model = model

    def token_losses(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self._model.token_losses(logits, labels)


class CausalLM(LanguageModel):
    """Each position predicts the next label."""

    kind = CAUSAL


class MaskedLM(LanguageModel):
    """Each position predicts its own label."""

    kind = MASKED


class Seq2SeqLM(LanguageModel):
    """`input_ids` are the source and `labels` the target."""

    kind = SEQ2SEQ


class CausalScorer(LanguageModel):
    """A sequence's scores are read at its last token."""

    kind = CAUSAL_SCORER

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None):
        super().__init__(model, tokenizer)
        # transformers finds that token by it.
        adapter = adapter_of(model)
        for config in (model.config, (adapter.merged_structure if adapter else model).config) if tokenizer else ():
            config.pad_token_id = config.get_text_config().pad_token_id = self.tokenizer.pad_token_id


class EncoderScorer(LanguageModel):
    kind = ENCODER_SCORER


OWN_CLASSES = {model.kind: model for model in (CausalLM, Seq2SeqLM, MaskedLM, CausalScorer, EncoderScorer)}
