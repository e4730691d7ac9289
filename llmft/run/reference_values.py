"""The reference's log-probability of each answer, kept with the run in numbered parts."""

import dataclasses
import hashlib
import io
import json
import zipfile

import numpy as np

from llmft.batches.sample import Sample, TokenSequence
from llmft.config.run_files import REFERENCE
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.runtime import RunError
from llmft.storage.folders import storage_errors

Covered = dict[str, tuple[int, int]]
"""By a checksum of an order of examples, a range of its steps that needs nothing more."""


class ReferenceValues:
    """Every rank makes one, and has all values. `mark` is a checksum of the reference."""

    def __init__(self, folder: RunFolder, mark: str):
        self._storage, self._mark = folder.storage / REFERENCE, mark
        with ranks.together(), folder.reading():
            found = self._read() if ranks.rank() == 0 else ({}, {}, 0)
        self._values, self.covered, self._next_part = ranks.from_rank_zero(found)

    def lacks(self, sample: Sample) -> bool:
        return any(key_of(answer) not in self._values for answer in sample.answers)

    def given_to(self, sample: Sample) -> Sample:
        """And to its companion."""
        try:
            values = tuple(self._values[key_of(answer)] for answer in sample.answers)
        except KeyError:
            raise RunError(
                f"{self._storage} was made for other examples, so the data has changed; delete it, and run again."
            ) from None
        companion = sample.companion and self.given_to(sample.companion)
        return dataclasses.replace(sample, reference=values, companion=companion)

    def add(self, own: dict[int, float], covered: Covered) -> None:
        """Every rank must call this, with the values that it has computed."""
        values = {key: value for each in ranks.gather(own) for key, value in each.items()}
        self._values |= values
        self.covered |= covered
        with ranks.together(), storage_errors(RunError, f"cannot write to {self._storage}", "mend that and run again"):
            if ranks.rank() == 0:
                keys, part = np.array(list(values), np.uint64), io.BytesIO()
                np.savez(part, keys=keys, values=list(values.values()), covered=json.dumps(self.covered))
                self._storage.put(f"{self._mark}-{self._next_part}.npz", part.getvalue())
        self._next_part += 1

    def _read(self) -> tuple[dict[int, float], Covered, int]:
        names = (name.removeprefix(f"{self._mark}-").removesuffix(".npz") for name in self._storage.names())
        count = 1 + max((int(name) for name in names if name.isdigit()), default=-1)
        values, covered, gaps = dict[int, float](), {}, []
        for number in range(count):
            try:
                with np.load(self._storage.fetch(f"{self._mark}-{number}.npz")) as part:
                    values.update(zip(part["keys"].tolist(), part["values"].tolist(), strict=True))
                    covered = json.loads(str(part["covered"]))
            except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
                gaps.append(number)
        # What a lost part held is found missing, and computed again.
        return values, {} if gaps else covered, count


def key_of(answer: tuple[TokenSequence, ...]) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for sequence in answer:
        digest.update(np.concatenate([[len(sequence)], sequence.input_ids, sequence.labels[1:]], dtype="<i4").tobytes())
    return int.from_bytes(digest.digest())
