"""Writes examples as MDS shards, with notes on what tokens alone do not tell."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.batches.sample import Sample, TokenSequence
from llmft.data.shape.answers import Answered, ObjectiveKeys
from llmft.data.shape.rows import TokenRow
from llmft.data.tokenize.loading import template_arguments, vocabulary_fingerprint
from llmft.data.tokenize.samples import SampleMaker
from llmft.data.tokenize.summary import Summary
from llmft.kinds import KINDS, Kind
from llmft.runtime import ConfigError, listed

# 2 has examples of several sequences, and 3 an objective's keys. Shards are written as the lowest that holds them.
FORMAT_VERSION = 3
# In the index, which Streaming reads past, so that the notes can never be missing or of other shards.
_NOTES = "llmft"


@dataclass(frozen=True)
class Notes:
    summary: Summary
    longest: int


def write_shards(
    examples: Iterable[Sample],
    summary: Callable[[], Summary],
    tokenizer: PreTrainedTokenizerBase | None,
    kind: Kind,
    keys: ObjectiveKeys,
    target_responses: str,
    folder: Path,
    shard_bytes: int,
) -> int:
    """Returns how many examples there were. `summary` is called after the last."""
    from streaming import MDSWriter

    count, longest, version = 0, 0, 3 if keys.names else 1
    columns = dict.fromkeys(["input_ids", "labels"], "ndarray:int32") | ({"number": "float64"} if keys.names else {})
    with MDSWriter(out=str(folder), columns=columns, size_limit=shard_bytes, hashes=["xxh64"]) as writer:
        for example in examples:
            flat = {"input_ids": example.input_ids, "labels": example.labels}
            row = flat if keys.names else kind.as_row(TokenSequence(**flat))
            writer.write({name: np.asarray(ids, np.int32) for name, ids in row.items()} | {"number": example.number})
            count, longest = count + 1, max(longest, example.longest)
            version = max(version, min(2, len(example.sequences)))
    counts = summary().counts() | {"stops": {"last": sorted(summary().stop_token_ids)}}
    notes = {
        "format_version": version,
        "vocabulary": vocabulary_fingerprint(tokenizer),
        "kind": kind.name,
        "template": _template_fingerprint(tokenizer),
        "target_responses": target_responses,
        "longest": longest,
        "account": counts | {"findings": {"rows": {}, "tokens": 0, "unknown_tokens": 0}},
    } | ({"objective_keys": keys.settings()} if keys.names else {})
    index = folder / "index.json"
    index.write_text(json.dumps(json.loads(index.read_bytes()) | {_NOTES: notes}))
    return count


def row_of(stored: dict[str, np.ndarray]) -> Answered | Sample:
    example = Sample.from_flat(stored["input_ids"], stored["labels"], number=float(stored.get("number", 0)))
    if "number" in stored:
        return example
    row = TokenRow(stored["input_ids"].tolist(), stored["labels"].tolist())
    return example if len(example.sequences) > 1 else Answered([row])


def read_notes(index: dict[str, Any], key: str, maker: SampleMaker) -> Notes | None:
    """None for shards that llmft did not write."""
    if (notes := index.get(_NOTES)) is None:
        return None
    if notes["format_version"] > FORMAT_VERSION:
        raise ConfigError(f"{key}: a newer llmft prepared these shards; upgrade llmft to read them.")
    if (then := notes.get("objective_keys", [])) != (now := maker.keys.settings()):
        held, needed = (listed(names, "and", len(names)) if names else "supervised rows" for names in (then, now))
        raise ConfigError(f"{key}: these shards hold {held}, and the objective needs {needed}; prepare them again.")
    if (kind := KINDS[notes["kind"]]) is not maker.kind:
        raise ConfigError(f"{key}: these shards were prepared for {kind.words} models; prepare them again.")
    own = vocabulary_fingerprint(maker.tokenizer)
    if None not in (own, notes["vocabulary"]) and own != notes["vocabulary"]:
        raise ConfigError(
            f"{key}: these shards were prepared with another tokenizer, so their ids mean other text; "
            "use that one with its tokenizer.chat_template, or prepare them again."
        )
    differences = []
    if own and notes["vocabulary"] and notes["template"] != _template_fingerprint(maker.tokenizer):
        differences.append("another chat template than the export will have")
    if (notes["target_responses"], maker.config.target_responses) == ("all", "last"):
        differences.append("all replies as targets, which target_responses cannot change")
    if notes["longest"] > maker.longest:
        differences.append(f"examples of up to {notes['longest']:,} tokens, which max_seq_len does not split")
    if differences:
        problem = f"these shards were prepared with {listed(differences, 'and')}"
        warnings.warn(f"{key}: {problem}; prepare them again, or undo the change.", stacklevel=1)
    # Stored shards may also list what ends a call, and what ends only `earlier` replies.
    stops = notes["account"]["stops"]
    ends = [*stops.get("call", ()), *(stops.get("last") or stops.get("earlier", ()))]
    return Notes(Summary.from_json(notes["account"] | {"findings": {}, "stop_token_ids": ends}), notes["longest"])


def _template_fingerprint(tokenizer: PreTrainedTokenizerBase | None) -> str:
    template, arguments = getattr(tokenizer, "chat_template", None), template_arguments(tokenizer)
    return hashlib.sha256(json.dumps([template, arguments] if arguments else template).encode()).hexdigest()
