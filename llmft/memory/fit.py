"""Finds the budgets of a run that is about to start: by trials on a GPU, and from the estimate on a CPU."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

from llmft.config import Config
from llmft.config.units import parse_size, shown
from llmft.hardware.device_memory import host_memory_a_rank, tensor_limit
from llmft.memory.advice import single_example_problem
from llmft.memory.budget import Budget, Choices, room_within, search
from llmft.memory.footprint import Footprint
from llmft.memory.forecast import packing_budget
from llmft.memory.trials import EVALUATION, TRAINING, Trials
from llmft.parallel import ranks
from llmft.runtime import ConfigError, say
from llmft.sharding.tensors import local_part

_REHEARSAL_TOKENS = 16
# A longer example would take minutes. Its memory is the estimate, scaled by how that has done at this length.
_LONGEST_TRIAL = 32768


@dataclass(frozen=True)
class Fit:
    training: Budget
    evaluation: Budget
    remark: str


def measured_fit(
    config: Config,
    choices: Choices,
    footprint: Footprint,
    trials: Trials,
    optimizer: torch.optim.Optimizer,
    evaluates: bool,
) -> Fit:
    longest, cut = footprint.longest, footprint.with_examples_of(min(footprint.longest, _LONGEST_TRIAL))
    trials.rehearse(TRAINING, min(longest, _REHEARSAL_TOKENS))
    own = tensor_limit(footprint.device), torch.cuda.memory_allocated() + _state_to_come(footprint, optimizer)
    limit, held = min(ranks.gather(own), key=lambda sizes: sizes[0] - sizes[1])
    room = room_within(limit, held)

    def peak(kind: str, budget: Budget) -> float:
        estimate = Footprint.training if kind == TRAINING else Footprint.evaluation
        tried = (
            budget if cut.longest == longest else dataclasses.replace(budget, tokens=min(budget.tokens, cut.longest))
        )
        size = trials.peak(kind, cut.fullest(tried), cut.longest) * estimate(footprint, budget) / estimate(cut, tried)
        # The trial had the use of the room that the optimizer's state will take.
        return size if held + size <= limit else math.inf

    found = search(choices, footprint.training, functools.partial(peak, TRAINING), room)
    if found is None and choices.leanest.tokens > footprint.largest:
        say(f"device_train_microbatch_tokens: {choices.leanest.tokens:,} do not fit, so there will be fewer.")
        choices = dataclasses.replace(choices, leanest=dataclasses.replace(choices.leanest, tokens=footprint.largest))
        found = search(choices, footprint.training, functools.partial(peak, TRAINING), room)
    if found is None:
        raise ConfigError(f"max_seq_len: {single_example_problem(config, footprint, longest)}")
    training, size = packing_budget(config, footprint, choices, found[0]), found[1]
    evaluation = Budget(training.tokens)
    if evaluates:
        # At full length, since the compiler tunes its kernels to the first shapes that it sees.
        trials.rehearse(EVALUATION, cut.longest)
        if training.tokens < choices.roomiest.tokens and not training.is_tiled:
            choices = dataclasses.replace(choices, leanest=evaluation, roomiest=Budget(choices.roomiest.tokens))
            evaluation, _ = search(choices, footprint.evaluation, functools.partial(peak, EVALUATION), room) or (
                evaluation,
                0,
            )
    # So that the run's own peak shows, and not that of a trial that was too large.
    torch.cuda.reset_peak_memory_stats()
    return Fit(training, evaluation, f"; at most {shown(held + size)} of the {shown(limit)} free for tensors")


def estimated_fit(config: Config, choices: Choices, footprint: Footprint, trials: Trials, evaluates: bool) -> Fit:
    """A trial would take a CPU as long as a step, and a host that runs out kills the process."""
    if ranks.world_size() > 1:
        for kind in [TRAINING, EVALUATION] if evaluates else [TRAINING]:
            trials.rehearse(kind, min(footprint.longest, _REHEARSAL_TOKENS))
    room = room_within(host_memory_a_rank(), footprint.gradients + (0 if footprint.in_files else footprint.optimizer))
    if config.max_device_memory is not None:
        room = min(room, (parse_size(config.max_device_memory) or 0) - footprint.resident)
    budget = choices.fastest(footprint.training, min(ranks.gather(room)))
    training = packing_budget(config, footprint, choices, budget) if budget else choices.last_resort
    return Fit(training, Budget(training.tokens), "" if budget else "; even that may take more memory than there is")


def _state_to_come(footprint: Footprint, optimizer: torch.optim.Optimizer) -> float:
    if footprint.plan.offload != "none":
        return 0
    values = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return max(0, footprint.optimizer - sum(local_part(value).nbytes for value in values))
