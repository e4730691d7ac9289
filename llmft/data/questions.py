"""Reads prompts for the model to answer. They stay in memory, with all their columns."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from llmft.batches.request import Request, room_for_an_answer
from llmft.batches.sample import Sample, trained_on
from llmft.data.pipeline import Records
from llmft.data.read.values import RowError
from llmft.data.shape.prompts import Prompts
from llmft.data.shape.rows import ChatRow
from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.chat.reading_back import ReplyReader
from llmft.data.tokenize.prompts import ids_before_the_answer
from llmft.data.tokenize.samples import BadRow, SampleMaker
from llmft.data.tokenize.summary import Summary
from llmft.runtime import ConfigError


@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    place: str
    row: int
    """Its number in its dataset, from 0."""
    ids: tuple[int, ...]
    prompt: str | list[dict[str, Any]]
    columns: dict[str, Any]
    room: int
    """For the answer's tokens."""
    reader: ReplyReader
    tools: list[dict[str, Any]]

    def request(self, max_new_tokens: int, seed: int = 0) -> Request:
        return Request(self.ids, min(max_new_tokens, self.room), seed)

    def written(self, answer: list[int]) -> dict[str, Any]:
        """As a file keeps it: the `answer`, with any calls and reasoning beside it."""
        message = self.reader.message(answer, self.tools)
        return {"answer": message.pop("content")} | {key: message[key] for key in message if key != "role"}

    def completion(self, answer: list[int]) -> Any:
        """As a scorer gets it."""
        return self.reader.text(answer) if isinstance(self.prompt, str) else [self.reader.message(answer, self.tools)]

    def checksum(self) -> int:
        """Of 48 bits, which a sample's number can hold."""
        content = json.dumps([self.row, self.ids, sorted(self.columns.items())], default=str)
        return int.from_bytes(hashlib.blake2b(content.encode(), digest_size=6).digest())


def read_questions(
    maker: SampleMaker, records: Records, limit: int | None = None, drops_long_ones: bool = False
) -> tuple[list[Question], Summary]:
    """`maker` has `Prompts` for its keys, and the most tokens of a prompt with its answer as `max_seq_len`."""
    if maker.kind.hides_tokens or maker.kind.scores:
        kind = "scoring" if maker.kind.scores else "masked"
        raise ConfigError(f"{maker.key}: a {kind} model writes no answers; name another model, or remove that section.")
    summary = Summary()
    drops = maker.config.overlong == "drop" or (drops_long_ones and maker.config.overlong != "error")
    questions = list(_questions(maker, itertools.islice(records, limit), summary, drops))
    if not questions:
        raise ConfigError(f"{maker.key}: it has no prompt to answer: {summary.describe()}; add some, or shorter ones.")
    empty = dict.fromkeys(name for question in questions for name in question.columns)
    return [dataclasses.replace(each, columns=empty | each.columns) for each in questions], summary


def as_dataset(questions: Iterable[Question], summary: Summary, keys: Prompts) -> Dataset:
    """Of the prompts' tokens. The keys get to know what stands behind each."""
    known = {float(question.checksum()): question for question in questions}
    keys.questions.update(known)
    samples = (Sample((trained_on(np.array(known[number].ids, np.int32), []),), number=number) for number in known)
    return Dataset.of(samples, summary)


def _questions(maker: SampleMaker, records: Records, summary: Summary, drops: bool) -> Iterator[Question]:
    stops, has_encoder = summary.stop_token_ids, maker.kind.has_encoder
    reader = functools.cache(lambda *template: ReplyReader(maker.encoder.text, stops, *template))

    def question(place: str, number: int, asked: Any) -> Question | BadRow:
        if isinstance(asked, BadRow):
            return asked
        [row] = asked.rows
        try:
            ids = ids_before_the_answer(maker.encoder, maker.kind, row, stops)
            maker.check_vocabulary(trained_on(np.array(ids), []))
        except RowError as error:
            return maker.bad_row(place, error)
        chat, prompt = (row, row.messages[:-1]) if isinstance(row, ChatRow) else (row.as_chat(), row.prompt)
        room = room_for_an_answer(len(ids), maker.max_seq_len, has_encoder)
        columns, own = dict(asked.columns), json.dumps(chat.arguments)
        return Question(place, number, tuple(ids), prompt, columns, room, reader(own, bool(chat.tools)), chat.tools)

    for number, (place, record) in enumerate(records):
        summary.read += 1
        if isinstance(found := question(place, number, maker.row(place, record)), BadRow):
            maker.skip(place, found, summary)
        elif found.room > 0:
            yield found
        elif drops:
            summary.dropped["with no room for an answer within max_seq_len"] += 1
        else:
            raise ConfigError(
                f"{place}: the prompt leaves no room for an answer within {maker.max_seq_len:,} tokens; shorten it, "
                "or set overlong: drop in the dataset's section."
            )
