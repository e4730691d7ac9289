"""MDS samples to rows."""

from typing import Any

import numpy as np

from llmft.batches.sample import IGNORED
from llmft.data.read.values import RowError
from llmft.data.shape.answers import Answered
from llmft.data.shape.rows import TokenRow
from llmft.data.tokenize.samples import BadRow, SampleMaker

_TOKEN_KEYS = ("tokens", "input_ids", "labels")


def row_of_sample(maker: SampleMaker, place: str, sample: dict[str, Any]) -> Answered | BadRow:
    try:
        return _row(maker, place, sample)
    except RowError as error:
        return maker.bad_row(place, error)


def _row(maker: SampleMaker, place: str, sample: dict[str, Any]) -> Answered | BadRow:
    """llm-foundry's converters write `tokens`, text that is tokenised and joined already, or tokenised `turns`."""
    record, config = {name: _plain(name, value) for name, value in sample.items()}, maker.config
    if config.columns or config.preprocessing_fn or "input_ids" in record or not record.keys() & {"tokens", "turns"}:
        return maker.row(place, record)
    if "turns" in record:
        return maker.row(place, _joined_turns(record["turns"], config.target_responses == "all"))
    row = maker.row(place, {"input_ids": record["tokens"]})
    if isinstance(row, Answered) and isinstance(tokens := row.rows[0], TokenRow):
        row.rows[0] = TokenRow(tokens.input_ids, tokens.labels, is_document=True)
    return row


def _joined_turns(turns: Any, trains_all: bool) -> dict[str, list[int]]:
    """A turn's `input_ids` are its prompt alone, and its `labels` the answer."""
    ids, labels = list[int](), list[int]()
    try:
        for number, turn in enumerate(turns, start=1):
            ids += turn["input_ids"] + turn["labels"]
            trained = turn["labels"] if trains_all or number == len(turns) else []
            labels += [IGNORED] * (len(ids) - len(labels) - len(trained)) + trained
    except (KeyError, TypeError):
        raise RowError("turns is no list of input_ids and labels; name its meaning in columns.") from None
    return {"input_ids": ids, "labels": labels}


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, bytes) and name in _TOKEN_KEYS:
        if len(value) % 8 or np.abs(ids := np.frombuffer(value, "<i8")).max(initial=0) >= 2**31:
            raise RowError(f"the bytes of {name} are not int64 token ids; write them as an ndarray.")
        return ids.tolist()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
