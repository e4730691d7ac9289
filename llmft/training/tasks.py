"""`eval_tasks`: the model answers each row, and scorers judge the answers."""

import hashlib
import itertools
import statistics
import warnings
from typing import Any

from llmft.config.schema import TaskConfig
from llmft.data.pipeline import records_of
from llmft.data.questions import read_questions
from llmft.data.tokenize.samples import SampleMaker
from llmft.inference.generator import Generator
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.run.records import Record
from llmft.scoring.scorers import Scorers

# The same on any hardware, for a scorer that looks at a row's neighbours.
_ROWS_A_CALL = 64


class Task:
    """Every rank makes one."""

    def __init__(self, settings: TaskConfig, key: str, maker: SampleMaker):
        self.settings, self._scorers = settings, Scorers(settings.scorers, f"{key}.scorers")
        self.questions, self.summary = read_questions(maker, records_of(maker), settings.limit)
        self._scorers.check_rows(self.questions, maker.key)

    def describe(self) -> str:
        return f"Task {self.settings.label}: {self.summary.describe()}"

    def fingerprint(self) -> str:
        return hashlib.sha256(str([question.checksum() for question in self.questions]).encode()).hexdigest()

    def evaluate(self, generator: Generator, folder: RunFolder, step: int) -> Record:
        """Every rank must call this. It gives the line for `metrics.jsonl`, and keeps the answers."""
        rank, world_size, questions = ranks.rank(), ranks.world_size(), self.questions
        own = generator.answer([each.request(self.settings.max_new_tokens) for each in questions[rank::world_size]])
        shares = ranks.gather(own)
        answers = [shares[at % world_size][at // world_size] for at in range(len(questions))]
        with ranks.together():
            starts = range(0, len(questions), _ROWS_A_CALL)[rank::world_size]
            calls = {start: self._lines(slice(start, start + _ROWS_A_CALL), answers) for start in starts}
        calls = dict(itertools.chain(*(each.items() for each in ranks.gather(calls))))
        lines = [line for start in sorted(calls) for line in calls[start]]
        with ranks.together():
            if rank == 0:
                folder.put_answers(self.settings.label, step, lines)
        record: Record = {"step": step, "eval_set": self.settings.label}
        for name in self._scorers.names:
            scores = [line["scores"][name] for line in lines if line["scores"][name] is not None]
            record[f"eval_{name}"] = statistics.fmean(scores) if scores else None
            if not scores and rank == 0:
                warnings.warn(f"{self.settings.label}: {name} gives None for every row; check it.", stacklevel=1)
        return record | {"cut_off": statistics.fmean(answer[-1] not in generator.stop_tokens for answer in answers)}

    def _lines(self, rows: slice, answers: list[list[int]]) -> list[dict[str, Any]]:
        questions, scores = self.questions[rows], self._scorers.score(self.questions[rows], answers[rows])
        return [
            {"row": question.row, "prompt": question.prompt, "response": question.columns.get("response")}
            | question.written(answer)
            | {"scores": {name: own[at] for name, own in scores.items()}}
            for at, (question, answer) in enumerate(zip(questions, answers[rows], strict=True))
        ]
