"""Finds a classifier's classes in its training data, or else in its head."""

from dataclasses import dataclass, field, replace

from llmft.config import DatasetConfig
from llmft.data.pipeline import records_of
from llmft.data.shape.answers import Answered, Columns, Parser, Record, taken_out
from llmft.data.shape.labels import REGRESSION, SINGLE, Classes, Label
from llmft.data.tokenize.samples import SampleMaker
from llmft.runtime import ConfigError

_KEY = "train_loader.dataset"


@dataclass(frozen=True)
class _Collecting(Classes):
    found: set[Label] = field(default_factory=set)

    def split(self, record: Record, columns: Columns, parse: Parser) -> Answered:
        # A row that is skipped brings no class.
        parse(*taken_out(record, columns, ["label", "text_pair"])[1:])
        self.found.add(self.label_of(record, columns))
        return Answered([])


def settle_classes(classes: Classes, dataset: DatasetConfig) -> Classes:
    if classes.is_settled:
        return classes
    keys, streams = _Collecting(), {f"{_KEY}.streams.{name}": dataset.of_stream(name) for name in dataset.streams or ()}
    for key, section in (streams or {_KEY: dataset}).items():
        if section.local or section.remote:
            raise ConfigError(
                f"objective.labels: shards are not read beforehand; list the classes, and set "
                f"objective.problem_type, such as {SINGLE}."
            )
        maker = SampleMaker(section, key, None, max_seq_len=2, vocab_size=0, keys=keys)
        for place, record in records_of(maker):
            maker.row(place, record)
    return classes.settled(keys.found)


def classes_of_a_head(classes: Classes, names: tuple[str, ...], problem_type: str | None) -> Classes:
    """The objective's own settings come first. A head that states no problem has the one that transformers assumes."""
    labels = classes.labels or names
    if not labels and not classes.is_settled:
        raise ConfigError(
            f"objective.labels: neither a {_KEY} nor a head of the model tells the classes; "
            "name a classifier with --model, or list them."
        )
    usual = problem_type or (SINGLE if labels[1:] else REGRESSION)
    problem = usual if classes.problem_type == "auto" else classes.problem_type
    return replace(classes, labels=labels * (problem != REGRESSION), problem_type=problem)
