"""Has the model answer a few prompts: before training, at each evaluation and at the end."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from composer import Callback, Logger, State
from composer.utils import model_eval_mode

from llmft.config import Config
from llmft.data.read.values import RowError
from llmft.data.steps.dealing import BaseSteps
from llmft.data.tokenize.prompts import prompt_and_answer, prompt_ids
from llmft.inference.answers import answer, text_of
from llmft.kinds import Kind
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.runtime import ConfigError, explained
from llmft.sharding.apply import reshard


@dataclass(frozen=True)
class _Question:
    ids: list[int]
    texts: dict[str, str]
    """The `prompt`, and the data's own answer as `reference` if there is one."""


class Samples(Callback):
    def __init__(self, config: Config, kind: Kind, tokenizer: Any, steps: Mapping[str, BaseSteps], folder: RunFolder):
        assert config.samples is not None
        assert config.max_seq_len is not None
        if kind.hides_tokens or kind.scores:
            raise ConfigError(
                f"samples: a {'scoring' if kind.scores else 'masked'} model writes no answers; set samples=null."
            )
        if tokenizer is None:
            raise ConfigError("samples: the model comes without a tokenizer; set tokenizer.name, or samples=null.")
        self._kind, self._tokenizer, self._folder = kind, tokenizer, folder
        self._stop_token_ids = steps["train_loader"].dataset.summary.stop_token_ids
        self._max_seq_len, self._max_new_tokens = config.max_seq_len, config.samples.max_new_tokens
        self._sampled_step: int | None = None
        if isinstance(prompts := config.samples.prompts, int):
            examples = steps.get("eval_loader", steps["train_loader"]).first(prompts)
            self._questions = [self._from_data(*prompt_and_answer(example.sequences[0])) for example in examples]
        else:
            self._questions = list(map(self._from_text, prompts))

    def fit_start(self, state: State, logger: Logger) -> None:
        if state.timestamp.batch.value == 0:
            self._sample(state)

    def eval_end(self, state: State, logger: Logger) -> None:
        self._sample(state)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._sample(state)

    def _from_data(self, prompt: list[int], reference: list[int]) -> _Question:
        shown = [token for token in reference if token not in self._stop_token_ids]
        return _Question(prompt, {"prompt": self._text(prompt), "reference": self._text(shown)})

    def _from_text(self, prompt: str) -> _Question:
        try:
            ids = prompt_ids(self._tokenizer, self._kind, prompt)
        except RowError as error:
            raise ConfigError(f"samples.prompts: {error}") from None
        if len(ids) >= self._max_seq_len:
            raise ConfigError(
                f"samples.prompts: {prompt[:40]!r} comes to {len(ids):,} tokens, and max_seq_len leaves it no room "
                "for an answer; shorten it."
            )
        return _Question(ids, {"prompt": prompt})

    def _sample(self, state: State) -> None:
        if self._sampled_step == (step := state.timestamp.batch.value):
            return
        self._sampled_step, device = step, ranks.torch_device(state.device)
        with model_eval_mode(state.model):
            samples = [
                question.texts | {"answer": self._answer(state.model, question.ids, device)}
                for question in self._questions
            ]
        reshard(state.model)
        with ranks.together():
            if ranks.rank() == 0:
                self._folder.add_samples(step, samples)

    def _answer(self, model: Any, prompt: list[int], device: torch.device) -> str:
        room = self._max_seq_len - (1 if self._kind.has_encoder else len(prompt))
        causes = AttributeError, LookupError, NotImplementedError, TypeError, ValueError
        with explained(f"samples: {type(model.model).__name__} cannot generate", "set samples=null", causes):
            return self._text(answer(model, prompt, device, min(self._max_new_tokens, room), self._stop_token_ids))

    def _text(self, ids: list[int]) -> str:
        return text_of(self._tokenizer, ids)
