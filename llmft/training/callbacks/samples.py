"""Has the model answer a few prompts: before training, at each evaluation and at the end."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from composer import Callback, Logger, State

from llmft.batches.request import Request
from llmft.batches.sample import TokenSequence
from llmft.config import Config
from llmft.data.read.values import RowError
from llmft.data.shape.answers import ObjectiveKeys
from llmft.data.shape.labels import Verdicts
from llmft.data.steps.dealing import BaseSteps
from llmft.data.tokenize.chat.reading_back import ReplyReader
from llmft.data.tokenize.prompts import prompt_and_answer, prompt_ids
from llmft.data.tokenize.text.positions import TextTokenizer
from llmft.inference.generator import Generator
from llmft.kinds import Kind
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.runtime import ConfigError


@dataclass(frozen=True)
class _Question:
    ids: list[int]
    texts: dict[str, str]
    """The `prompt`, and the data's own answer as `reference` if there is one."""


class Samples(Callback):
    generator: Generator
    """Set once the model is there. The prompts are checked before that."""

    def __init__(
        self,
        config: Config,
        kind: Kind,
        keys: ObjectiveKeys,
        tokenizer: Any,
        steps: Mapping[str, BaseSteps],
        folder: RunFolder,
    ):
        assert config.samples is not None
        assert config.max_seq_len is not None
        if kind.hides_tokens or kind.scores:
            raise ConfigError(
                f"samples: a {'scoring' if kind.scores else 'masked'} model writes no answers; set samples=null."
            )
        if tokenizer is None:
            raise ConfigError("samples: the model comes without a tokenizer; set tokenizer.name, or samples=null.")
        self._kind, self._tokenizer, self._folder = kind, tokenizer, folder
        self._text = TextTokenizer(tokenizer)
        self._stop_token_ids = steps["train_loader"].dataset.summary.stop_token_ids
        self._max_seq_len, self._max_new_tokens = config.max_seq_len, config.samples.max_new_tokens
        self._sampled_step: int | None = None
        if isinstance(prompts := config.samples.prompts, int):
            data, has_verdicts = [*steps.values()][:2][-1], isinstance(keys, Verdicts)
            # A pair is a good and a bad example of one prompt.
            examples = data.first(2 * prompts if has_verdicts else prompts)
            judged = [(has_verdicts and not example.number, example.sequences[0]) for example in examples]
            judged.sort(key=lambda pair: pair[0])
            self._questions = [self._from_data(sequence, is_bad) for is_bad, sequence in judged[:prompts]]
        else:
            self._questions = list(map(self._from_text, prompts))

    def fit_start(self, state: State, logger: Logger) -> None:
        if state.timestamp.batch.value == 0:
            self._sample(state)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._sample(state)

    eval_after_all = eval_standalone_end = fit_end

    def _from_data(self, sequence: TokenSequence, is_bad: bool) -> _Question:
        prompt, answer = prompt_and_answer(sequence)
        reference = [] if is_bad else answer
        shown = [token for token in reference if token not in self._stop_token_ids]
        decoded = ReplyReader(self._text, ()).decoded
        return _Question(prompt, {"prompt": decoded(prompt)} | ({"reference": decoded(shown)} if reference else {}))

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
        self._sampled_step, generator = step, self.generator
        own = self._questions[ranks.rank() :: ranks.world_size()]
        shares = ranks.gather(generator.answer(list(map(self._request, own))))
        answers = [shares[at % len(shares)][at // len(shares)] for at in range(len(self._questions))]
        reader = ReplyReader(self._text, generator.stop_tokens)
        samples = [
            each.texts | {"answer": reader.decoded(ids)} for each, ids in zip(self._questions, answers, strict=True)
        ]
        with ranks.together():
            if ranks.rank() == 0:
                self._folder.add_samples(step, samples)

    def _request(self, question: _Question) -> Request:
        room = self._max_seq_len - (1 if self._kind.has_encoder else len(question.ids))
        return Request(tuple(question.ids), min(self._max_new_tokens, room))
