"""Picks the microbatch budget, and lowers it when memory runs out all the same."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from composer import Algorithm, Event, Logger, State

from llmft.activations.checkpointing import reserve_host_memory, save_memory
from llmft.batches.microbatch import Microbatch
from llmft.config import Config
from llmft.memory.advice import single_example_problem
from llmft.memory.budget import Budget
from llmft.memory.fit import estimated_fit, measured_fit
from llmft.memory.footprint import Footprint
from llmft.memory.forecast import SURE_SHARE, budget_choices
from llmft.memory.recovery import PassFailed, Recovery
from llmft.memory.trials import EVALUATION, READING, TRAINING, Trials
from llmft.objectives.language_model import LanguageModel
from llmft.parallel import ranks
from llmft.runtime import RunError, say
from llmft.runtime.errors import Retry
from llmft.sharding.apply import reshard
from llmft.sharding.exchange import Exchange
from llmft.sharding.journal import Journal

Result = TypeVar("Result")

_STARTS = (Event.FIT_START, Event.EVAL_STANDALONE_START)
_BEGINS_PASS = {Event.BEFORE_FORWARD: TRAINING, Event.EVAL_BEFORE_FORWARD: EVALUATION}
_ENDS_PASS = (Event.AFTER_TRAIN_BATCH, Event.EVAL_AFTER_FORWARD)


class AutoMicrobatching(Algorithm):
    """`share_tokens` is about the most that a rank gets of a step."""

    def __init__(self, config: Config, model: LanguageModel, footprint: Footprint, journal: Journal, share_tokens: int):
        self._config, self._footprint = config, footprint
        self._blocks = footprint.plan.blocks_of(model.model)
        self._choices = budget_choices(config, footprint, share_tokens)
        self._recovery = Recovery(
            torch.nn.ModuleList(filter(None, [model, model.teacher])), journal, model.paths.context
        )
        self._trials = Trials(model, self._blocks, footprint, self._recovery)
        self._has_started = self._has_kept_more = False
        self._trusts_the_estimate = True
        self._kind = TRAINING
        self._microbatch = (0, 0)
        self.budgets = {TRAINING: self._choices.roomiest, EVALUATION: Budget(self._choices.roomiest.tokens)}

    def match(self, event: Event, state: State) -> bool:
        return event in _BEGINS_PASS or event in _ENDS_PASS or (event in _STARTS and not self._has_started)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event in _BEGINS_PASS:
            self._kind = _BEGINS_PASS[event]
            within_step = Exchange.within_step(self._footprint.plan, state.batch["is_first"], state.batch["is_last"])
            self._recovery.begin(self._kind, within_step if self._kind == TRAINING else Exchange())
            self._prepare_for(state.batch)
        elif event in _ENDS_PASS:
            self._recovery.end()
        else:
            self.start(state)

    def attempt(self, state: State, work: Callable[[], Result]) -> Result:
        """Run a step or an evaluation. If a rank runs out of memory, all lower the budget and raise `Retry`."""

        def drop_results() -> None:
            state.outputs, state.loss = torch.Tensor(), torch.Tensor()

        try:
            return self._recovery.attempt(work, drop_results)
        except PassFailed as failure:
            failed = list(filter(None, ranks.gather(self._microbatch if failure.on_this_rank else None)))
            was_too_bold = failure.on_this_rank and self._has_kept_more
        if self._kind == TRAINING and ranks.largest(was_too_bold):
            self._trusts_the_estimate = False
        else:
            self._lower(state, failed)
        raise Retry

    def read(self, state: State, kind: str, work: Callable[[int, Callable[[Microbatch], None]], Result]) -> Result:
        """Forward passes alone, until they fit. `work` gets the budget's tokens, and what to call before each pass."""

        def begin(batch: Microbatch) -> None:
            self._recovery.begin(READING, Exchange())
            self._kind = kind
            self._prepare_for(batch)

        def whole() -> Result:
            result = work(self.budgets[kind].tokens, begin)
            self._recovery.end()
            return result

        while True:
            with contextlib.suppress(Retry):
                return self.attempt(state, whole)

    def use(self, state: State, budget: Budget, kind: str = TRAINING) -> None:
        """From the next step or evaluation on."""
        self.budgets[kind] = budget
        state.device_train_microbatch_size = self.budgets[TRAINING].tokens
        save_memory(self._blocks, self.budgets[TRAINING])
        for evaluator in state.evaluators:
            evaluator.device_eval_microbatch_size = self.budgets[EVALUATION].tokens

    def start(self, state: State) -> None:
        """Finds the budgets. The first step or evaluation does so, unless they are needed earlier."""
        self._has_started = True
        # A task's evaluator has no metrics, and runs no microbatches.
        was_training, evaluates = state.model.training, any(state.eval_metrics.values())
        save_memory(self._blocks, self._choices.leanest)
        if self._footprint.device.type == "cuda":
            fit = measured_fit(
                self._config, self._choices, self._footprint, self._trials, state.optimizers[0], evaluates
            )
        else:
            fit = estimated_fit(self._config, self._choices, self._footprint, self._trials, evaluates)
        objective = cast(LanguageModel, state.model).objective
        if (objective.needs_reference or objective.needs_first_logprobs) and ranks.world_size() > 1:
            with torch.compiler.set_stance("force_eager"):
                self._trials.rehearse(READING, min(self._footprint.longest, 16))
        state.model.train(was_training)
        reshard(state.model)
        state.model.zero_grad()
        self.budgets[EVALUATION] = fit.evaluation
        self.use(state, fit.training)
        # Now, so that a background save does not count on that memory too.
        reserve_host_memory(self._blocks, fit.training.offloaded, self._footprint.offloaded_input(fit.training))
        say(f"Microbatches: {self._described(TRAINING)}{fit.remark}")

    def _prepare_for(self, batch: Microbatch) -> None:
        """One that is smaller than the budget's fullest may keep more. Only ranks that share it must agree on that."""
        self._microbatch = batch["num_parts"], batch["input_ids"].numel()
        budget = own = self.budgets[TRAINING]
        if self._trusts_the_estimate and budget.recomputed:
            own = dataclasses.replace(budget, tokens=self._microbatch[1] // self._footprint.plan.dims.context)
            own = self._choices.lighter(own, self._footprint.exactly, SURE_SHARE * self._footprint.training(budget))
        save_memory(self._blocks, own)
        self._has_kept_more = own.depth < budget.depth

    def _lower(self, state: State, failed: list[tuple[int, int]]) -> None:
        """`failed` has the parts and the tokens of each microbatch that did not fit."""
        kind, step = self._kind, state.timestamp.batch.value + (self._kind == TRAINING)
        place = f"step {step}" if kind == TRAINING else f"the evaluation at step {step}"
        divisible = min((tokens for parts, tokens in failed if parts > 1), default=None)
        budget = self._choices.after_failure(
            self.budgets[kind], divisible and divisible // self._footprint.plan.dims.context
        )
        if budget is None or (kind == EVALUATION and divisible is None):
            longest = max(tokens for _, tokens in failed)
            raise RunError(f"{place}: {single_example_problem(self._config, self._footprint, longest)}")
        self.use(state, budget, kind)
        say(f"Out of memory in {place}; trying it again with {self._described(kind)}")

    def _described(self, kind: str) -> str:
        budget = self.budgets[kind]
        savings = budget.described(len(self._blocks))
        alone = f"; for an example of {self._footprint.longest:,}" if budget.tokens < self._footprint.largest else ""
        return f"up to {budget.tokens:,} tokens{alone * bool(savings)}{', ' * bool(savings)}{savings}"
