"""Group relative policy optimisation (Shao et al., 2024), with one update for each generation, so without clipping."""

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
import torch

from llmft.batches.request import Request, seed_of
from llmft.batches.sample import IGNORED, Sample, TokenSequence
from llmft.config.types import Count, Margin, Rule, Text, Weight
from llmft.data.shape.prompts import Prompts
from llmft.model.forward.predictions import Predictions
from llmft.objectives.on_policy import OnPolicy
from llmft.runtime import ConfigError
from llmft.scoring.scorers import Scorers

_GroupSize = Annotated[int, Rule("a whole number above 1", lambda number: number > 1)]
_Finite = Annotated[float, Rule("a number", math.isfinite)]


@dataclass(frozen=True, eq=False)
class _Answer(TokenSequence):
    advantage: float = 0
    weight: float = 1
    figures: dict[str, float] = field(default_factory=dict)
    """Its part in the sums behind the metrics."""


class GRPO(OnPolicy):
    def __init__(
        self,
        rewards: list[Text] | Text | None = None,
        reward_weights: list[_Finite] | None = None,
        samples: _GroupSize = 8,
        max_new_tokens: Count = 512,
        temperature: Weight = 1,
        beta: Margin = 0,
        loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo",
        scale_rewards: bool = True,
    ):
        self.scorers = Scorers([rewards] if isinstance(rewards, str) else rewards or [], "objective.rewards")
        names, self._keys = self.scorers.names, Prompts()
        if reward_weights is not None and len(reward_weights) != len(names):
            raise ConfigError(f"objective.reward_weights: there are {len(names)} reward(s); give one weight for each.")
        self.reward_weights = dict(zip(names, reward_weights or [1.0] * len(names), strict=True))
        self.samples, self.max_new_tokens, self.temperature = samples, max_new_tokens, temperature
        self.beta, self.loss, self.scale_rewards, self.needs_first_logprobs = beta, loss, scale_rewards, beta > 0
        self._means = ["reward", *(f"reward_{name}" for name in names), "completion_length", "clipped_completions"]
        self._figures = ["squared_reward", *self._means, *(f"count_of_{name}" for name in self._means)]

    def keys(self) -> Prompts:
        return self._keys

    def requests(self, sample: Sample, seed: int, room: Callable[[int], int]) -> list[Request]:
        question = self._keys.questions[sample.number]
        return [question.request(self.max_new_tokens, seed_of(seed, question.row, at)) for at in range(self.samples)]

    def answered(self, sample: Sample, requests: list[Request], answers: list[list[int]], stops: list[int]) -> Sample:
        scores = self.scorers.score([self._keys.questions[sample.number]] * len(answers), answers)
        by_answer = [{name: own[at] for name, own in scores.items()} for at in range(len(answers))]
        rewards, sequences = list(map(self._reward, by_answer)), []
        for answer, own, reward, advantage in zip(answers, by_answer, rewards, self._advantages(rewards), strict=True):
            values = [reward, *own.values(), len(answer), answer[-1] not in stops]
            known = {name: value for name, value in zip(self._means, values, strict=True) if value is not None}
            figures = known | {f"count_of_{name}": 1 for name in known} | {"squared_reward": (reward or 0) ** 2}
            weight = {"dapo": len(answer), "grpo": 1, "dr_grpo": self.max_new_tokens}[self.loss]
            tokens = requests[0].with_answer(answer)
            sequences.append(_Answer(tokens.input_ids, tokens.labels, None, advantage, weight, figures))
        return Sample(tuple(sequences))

    def to_compute(self, sample: Sample) -> Sample:
        """A group with nothing to learn from shrinks to two tokens, which bring its weight and its figures."""
        answers = _answers([sample])
        if self.beta or any(answer.advantage for answer in answers):
            return sample
        ids = answers[0].input_ids[-2:]
        return Sample((_Answer(ids, np.array([IGNORED, ids[1]]), None, 0, self.weight(sample), _summed(answers)),))

    def weight(self, sample: Sample) -> float:
        return sum(answer.weight for answer in _answers([sample]))

    def inputs(self, samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        answers = _answers(samples)
        lengths, sums = np.array([answer.num_targets for answer in answers]), _summed(answers)
        shares = 1 / lengths if self.loss == "grpo" else np.ones(len(answers))
        references = [np.zeros(each.num_targets) if each.reference is None else each.reference for each in answers]
        by_token = {"shares": shares.repeat(lengths), "references": np.concatenate(references)}
        by_token["advantages"] = np.repeat([answer.advantage for answer in answers], lengths)
        inputs = {name: torch.tensor(values, dtype=torch.float32) for name, values in by_token.items()}
        return inputs | {"figures": torch.tensor([sums.get(name, 0) for name in self._figures], dtype=torch.float64)}

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        logp, inputs = predictions.at_temperature(self.temperature).token_logprobs(), predictions.inputs
        # It is 1, with the gradient of the policy's ratio to the one that has written the answers.
        ratio = (logp - logp.detach()).exp()
        terms = {f"_{name}": total for name, total in zip(self._figures, inputs["figures"], strict=True)}
        losses = -inputs["advantages"]
        if self.beta:
            gap = inputs["references"] - logp
            terms["_kl"] = gap.exp() - gap - 1
            losses = losses + self.beta * terms["_kl"]
        return {"loss": ratio * losses * inputs["shares"], **terms}

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        counts = {name: means[f"_count_of_{name}"] for name in self._means}
        figures = {name: means[f"_{name}"] / count for name, count in counts.items() if count}
        if "reward" not in figures:
            warnings.warn("objective.rewards: all have given None for a whole step; check them.", stacklevel=1)
        elif not means["_squared_reward"]:
            problem = "objective.rewards: all answers of a step have scored 0, which teaches nothing"
            warnings.warn(f"{problem}; if that goes on, start with supervised training or easier rows.", stacklevel=1)
        figures["target_tokens"] = round(means["_completion_length"] * means["_weight"])
        if (count := round(counts["reward"] * means["_weight"])) > 1:
            variance = means["_squared_reward"] / counts["reward"] - figures["reward"] ** 2
            figures["reward_std"] = math.sqrt(max(0, variance) * count / (count - 1))
        return figures | ({"kl": means["_kl"] / means["_completion_length"]} if self.beta else {})

    def _reward(self, scores: dict[str, float | None]) -> float | None:
        weighted = [self.reward_weights[name] * score for name, score in scores.items() if score is not None]
        return sum(weighted) if weighted else None

    def _advantages(self, rewards: list[float | None]) -> list[float]:
        if len(set(known := [reward for reward in rewards if reward is not None])) < 2:
            return [0.0] * len(rewards)
        mean, scale = statistics.fmean(known), float(np.std(known, ddof=1)) + 1e-4 if self.scale_rewards else 1
        return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def _answers(samples: Sequence[Sample]) -> list[_Answer]:
    """The start-up trials make up plain sequences."""
    sequences = (sequence for sample in samples for sequence in sample.sequences)
    return [each if isinstance(each, _Answer) else _Answer(each.input_ids, each.labels) for each in sequences]


def _summed(answers: list[_Answer]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for answer in answers:
        sums.update(answer.figures)
    return dict(sums)
