"""A folder of MDS shards, whose rows are fetched and tokenised when a step needs them."""

import bisect
import contextlib
import hashlib
import itertools
import json
import os
import queue
import threading
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

from composer.utils import dist

from llmft.batches.sample import Sample
from llmft.config.units import parse_size, shown
from llmft.data.shards import prepared
from llmft.data.shards.local_folder import INDEX, claim_cache, shard_files
from llmft.data.shards.order import SHARDS_A_WINDOW
from llmft.data.shards.other_writers import row_of_sample
from llmft.data.tokenize.samples import BadRowError, SampleMaker
from llmft.data.tokenize.summary import Summary
from llmft.parallel import ranks
from llmft.runtime import ConfigError, RunError, explained

_ROWS_CHECKED_AT_THE_START = 32
_DOWNLOADS_AT_ONCE = 2
_LEAST_SHARDS_CACHED = 4


class Shards:
    """Making one reads only the index."""

    def __init__(self, maker: SampleMaker):
        # Streaming takes seconds to import.
        from llmft.data.shards.download import fetch

        config, self.key, self._maker = maker.config, maker.key, maker
        self._source = _joined(config.remote or config.local, config.split)
        self._cache = _joined(config.local, config.split) if config.remote and config.local else None
        if self._cache and Path(self._cache).resolve() == Path(self._source).resolve():
            self._cache = None
        self._source_key = f"{self.key}.{'remote' if config.remote else 'local'}"
        fix = "name a folder of MDS shards, and check split and the credentials"
        with explained(f"{self._source_key}: cannot read its {INDEX}", fix):
            self._index = fetch(self._source, INDEX)
            index = json.loads(self._index)
            self.sizes = [int(shard["samples"]) for shard in index["shards"]]
            files = [shard_files(shard) for shard in index["shards"]]
            self._check(index, [file["basename"] for pair in files for file in pair])
        if "://" not in self._source:
            self._require_whole(files)
        self._firsts = list(itertools.accumulate(self.sizes, initial=0))
        self._limit = self._cache_limit(max(sum(file["bytes"] for file in pair) for pair in files))
        is_compressed = any(shard["compression"] for shard in index["shards"])
        # Unpacking and evicting must not happen among the user's own shards.
        self._reads_in_place = not ("://" in self._source or self._cache or is_compressed or self._limit)
        self._notes = prepared.read_notes(index, self._source_key, maker)
        self.summary = Summary(stop_token_ids=self._notes.summary.stop_token_ids) if self._notes else Summary()
        self._wanted: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._waiting: set[int] = set()
        self._files: Any = None

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def longest(self) -> int:
        return min(self._maker.longest, self._notes.longest if self._notes else self._maker.longest)

    def fingerprint(self) -> str:
        """Of the shards' sizes and, where the index has them, their checksums."""
        shards = [(shard["samples"], shard["raw_data"]) for shard in json.loads(self._index)["shards"]]
        settings = [self._maker.settings(), self._maker.config.preprocessing_fn]
        return hashlib.sha256(json.dumps([shards, settings], sort_keys=True).encode()).hexdigest()

    def describe(self) -> str:
        origin = f"prepared from {self._notes.summary.describe()}" if self._notes else "counted as they are read"
        return f"{len(self):,} rows in {len(self.sizes):,} shard(s), {origin}"

    def open(self) -> None:
        """Every rank must call this. It tries the first rows, so that a wrong setting fails before the model loads."""
        from llmft.data.shards.download import ShardFiles

        if self._files is not None:
            return
        folder, source = Path(self._source).resolve(), None if self._reads_in_place else self._source
        claim = contextlib.ExitStack()
        with ranks.together():
            if source is not None and dist.get_local_rank() == 0:
                folder = claim_cache(self.key, self._index, source, self._cache, claim)
        folder = ranks.gather(folder)[ranks.rank() - dist.get_local_rank()]
        room = self._limit and self._limit - len(self._index)
        self._files = ShardFiles(json.loads(self._index)["shards"], folder, source, room)
        # The folder stays this job's until its last download has ended.
        end = threading.Barrier(_DOWNLOADS_AT_ONCE, claim.close)
        for _ in range(0 if self._reads_in_place else _DOWNLOADS_AT_ONCE):
            threading.Thread(target=self._download, args=[end], name="shards", daemon=True).start()
        trial = Summary(stop_token_ids=self.summary.stop_token_ids)
        with ranks.together():
            for row in range(min(len(self), next(filter(None, self.sizes)), _ROWS_CHECKED_AT_THE_START)):
                self.examples(row, trial)
            if trial.read == len(self):
                self._maker.require_targets(trial, "the folder")
            elif not self._notes:
                # A later row may be the first with a call.
                self.summary.stop_token_ids |= self._maker.encoder.stops_of_chats()

    def close(self) -> None:
        """Leaves the downloads to a later job in this process."""
        self._waiting.clear()
        for _ in range(_DOWNLOADS_AT_ONCE):
            self._wanted.put(None)

    def examples(self, row: int, summary: Summary | None = None) -> list[Sample]:
        place = f"{self._source_key} row {row + 1}"
        sample = self._sample(row)
        try:
            # Columns and preprocessing had their turn when shards were prepared.
            parsed = prepared.row_of(sample) if self._notes else row_of_sample(self._maker, place, sample)
            return self._maker.examples(place, parsed, summary or self.summary)
        except BadRowError as error:
            raise ConfigError(
                f"{error} To go on without such rows, set {self.key.partition('.')[0]}.dataset.bad_rows: skip; to go "
                "on with mended shards, set resume_on_changed_data: true."
            ) from None

    def fetch_ahead(self, row: int) -> None:
        if not self._reads_in_place and (shard := self._shard_of(row)) not in self._waiting:
            self._waiting.add(shard)
            self._wanted.put(shard)

    def _download(self, end: threading.Barrier) -> None:
        while (shard := self._wanted.get()) in self._waiting:
            # The step that needs it tries again, and reports a failure.
            with contextlib.suppress(Exception):
                self._files.prepare(shard)
            self._waiting.discard(shard)
        end.wait()

    def _shard_of(self, row: int) -> int:
        return bisect.bisect_right(self._firsts, row) - 1

    def _sample(self, row: int) -> dict[str, Any]:
        shard = self._shard_of(row)
        fix = "mend that and run the same command again"
        with explained(f"{self._source_key}: cannot read shard {shard}", fix, kind=RunError):
            return self._files.row(shard, row - self._firsts[shard])

    def _check(self, index: dict[str, Any], names: list[str]) -> None:
        if not sum(self.sizes):
            raise ConfigError(f"{self._source_key}: its shards hold no rows; write them again.")
        if index["version"] != 2 or any(shard["format"] != "mds" for shard in index["shards"]):
            raise ConfigError(f"{self._source_key}: its shards are not MDS of version 2; write them with MDSWriter.")
        if any("pkl" in shard["column_encodings"] for shard in index["shards"]):
            raise ConfigError(f"{self._source_key}: a column is pickled, and reading it could run code; use json.")
        if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in names):
            raise ConfigError(f"{self._source_key}: its index names a file outside the folder; write it again.")

    def _require_whole(self, files: list[list[dict[str, Any]]]) -> None:
        for forms in files:
            paths = {Path(self._source, file["basename"]): file["bytes"] for file in forms}
            if not any(path.is_file() and path.stat().st_size == size for path, size in paths.items()):
                raise ConfigError(
                    f"{self._source_key}: {[*paths][-1]} is missing or not whole; copy it again, or name in remote "
                    "where to fetch it from."
                )

    def _cache_limit(self, largest_shard: int) -> int | None:
        if (limit := parse_size(self._maker.config.cache_limit or "")) is None:
            return None
        needed = len(self._index) + (_LEAST_SHARDS_CACHED + _DOWNLOADS_AT_ONCE) * largest_shard
        ample = len(self._index) + min(len(self.sizes), 2 * SHARDS_A_WINDOW) * largest_shard
        if limit < needed:
            raise ConfigError(
                f"{self.key}.cache_limit: it holds too few of these shards; use {shown(max(ample, needed))}."
            )
        if limit < ample and self._maker.config.shuffle and self.key.startswith("train_loader"):
            warnings.warn(
                f"{self.key}.cache_limit: below {shown(ample)}, shards are fetched again and again.", stacklevel=1
            )
        return limit


def _joined(folder: str | None, split: str | None) -> str:
    return "/".join(filter(None, [os.path.expanduser(str(folder)).rstrip("/"), split]))
