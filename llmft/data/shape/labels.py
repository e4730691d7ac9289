"""Rows with a `label`: whether their answer is good, their class or classes, or a number to predict."""

import contextlib
import dataclasses
import re
from collections.abc import Collection
from typing import Any, Self

from llmft.data.read.values import RowError, as_structure, as_text, plain_key, shown
from llmft.data.shape import answers
from llmft.data.shape.answers import Answered, Columns, ObjectiveKeys, Parser, Record
from llmft.data.shape.class_names import require_plain_classes
from llmft.data.shape.rows import ChatRow, TextRow
from llmft.runtime import ConfigError, listed

SINGLE, MULTIPLE, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
_PAIR = ("chosen", "rejected")
_VERDICTS = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}
_WITH_COMMA = re.compile(r"-?\d+(,\d+)?")
_ONLY_NAMES = "list the classes that apply, and not a number for each"

Label = str | tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Verdicts(ObjectiveKeys):
    """A label is about all that follows the user's last message. A pair is two such rows."""

    number: str = "label"

    def described(self, number: float, classes: tuple[int, ...]) -> dict[str, Any]:
        return {"label": bool(number)}

    def split(self, record: Record, columns: Columns, parse: Parser) -> Answered:
        own, rest, columns = answers.taken_out(record, columns, ["label", "kto_tag", *_PAIR])
        own["label"] = own["kto_tag"] if own["label"] is None else own["label"]
        if any(own[name] not in (None, "") for name in _PAIR):
            answers.require(own, _PAIR)
            if own["label"] not in (None, ""):
                raise RowError("the row has a label beside chosen and rejected; list either in dataset.ignore_columns.")
            rows = answers.rows_of_answers({name: own[name] for name in _PAIR}, rest, columns, parse)
            return Answered(rows, numbers_apart=(1, 0))
        answers.require(own, ["label"])
        if (verdict := _VERDICTS.get(plain_key(own["label"]))) is None:
            raise RowError(f"label is {shown(own['label'])}; write true for a good answer, and false for a bad one.")
        if isinstance(row := parse(rest, columns), ChatRow):
            replies = [turn for turn, message in enumerate(row.messages) if message["role"] == "assistant"]
            asked = [turn for turn in range(max(replies, default=0)) if row.messages[turn]["role"] == "user"]
            answers.leave_untrained(row.messages, max(asked, default=0))
        return Answered([row], verdict)


@dataclasses.dataclass(frozen=True)
class Classes(ObjectiveKeys):
    number: str = "label"
    labels: tuple[str, ...] = ()
    problem_type: str = "auto"

    @property
    def is_settled(self) -> bool:
        return self.problem_type == REGRESSION or (self.problem_type != "auto" and bool(self.labels))

    def settled(self, found: Collection[Label]) -> Self:
        """By the training data's labels."""
        names = {name for label in found for name in ([label] if isinstance(label, str) else label)}
        are_numbers, problem = all(_number(name) is not None for name in names), self.problem_type
        if problem == "auto" and any(isinstance(label, tuple) for label in found):
            problem = MULTIPLE
        elif problem == "auto" and not self.labels and not are_numbers and all(map(_WITH_COMMA.fullmatch, names)):
            raise ConfigError(
                f"train_loader.dataset: labels such as {shown(min(name for name in names if _number(name) is None))} "
                "may be numbers or several classes; write 1.5 for a number, and [1, 5] for classes."
            )
        elif problem == "auto":
            has_fractions = any((_number(name) or 0) % 1 for name in names)
            problem = REGRESSION if has_fractions and not self.labels else SINGLE
            if problem == REGRESSION and not are_numbers:
                raise ConfigError(
                    "train_loader.dataset: some labels have a fraction, but "
                    f"{shown(min(name for name in names if _number(name) is None))} is no number; set "
                    f"objective.problem_type to {REGRESSION}, which names its row, or to {SINGLE}."
                )
        if len({frozenset(label) for label in found}) == 1 and problem == MULTIPLE:
            raise ConfigError(f"train_loader.dataset: every label has the same classes; {_ONLY_NAMES}.")
        if not self.labels and problem != REGRESSION:
            require_plain_classes(names, names.intersection(found) if problem == MULTIPLE else ())
        # By their text first, since 1.1 and 1.10 are one number, and a set's order is each process's own.
        labels = self.labels or tuple(sorted(sorted(names), key=float if are_numbers else str))
        if problem != REGRESSION and len(labels) < (2 if problem == SINGLE else 1):
            raise ConfigError(
                f"train_loader.dataset: its rows have {f'only the class {labels[0]}' if labels else 'no label'}, so "
                "there is nothing to tell apart; add rows of another class."
            )
        return dataclasses.replace(self, labels=labels * (problem != REGRESSION), problem_type=problem)

    def settings(self) -> list[Any]:
        return ["label", self.problem_type, *self.labels]

    def described(self, number: float, classes: tuple[int, ...]) -> dict[str, Any]:
        if self.problem_type == MULTIPLE:
            return {"label": [self.labels[each] for each in classes]}
        return {"label": number if self.problem_type == REGRESSION else self.labels[int(number)]}

    def split(self, record: Record, columns: Columns, parse: Parser) -> Answered:
        own, rest, others = answers.taken_out(record, columns, ["label", "text_pair"])
        label, row = self.label_of(record, columns), parse(rest, others)
        if own["text_pair"] not in (None, ""):
            if not isinstance(row, TextRow):
                raise RowError("text_pair goes with text; name the first text's key, as in columns: {text: KEY}.")
            row = dataclasses.replace(row, pair=as_text(own["text_pair"], "text_pair"))
        if self.problem_type == MULTIPLE:
            names = [label] if isinstance(label, str) else label
            return Answered([row], classes=tuple(sorted(map(self._number_of, names))))
        if isinstance(label, tuple):
            raise RowError(f"label is a list; give one, or set objective.problem_type={MULTIPLE}.")
        is_number = self.problem_type == REGRESSION
        return Answered([row], answers.as_number(label, "label") if is_number else self._number_of(label))

    def label_of(self, record: Record, columns: Columns) -> Label:
        own, _, _ = answers.taken_out(record, columns, ["label"])
        answers.require(own, ["label"])
        label = own["label"]
        if not isinstance(label, list) and not (isinstance(label, str) and label.lstrip().startswith("[")):
            return class_name(label)
        names = tuple(map(class_name, as_structure(label, "label")))
        if len(names) > len(set(names)) or any((_number(name) or 0) % 1 for name in names):
            raise RowError(f"label has a class twice, or a fraction; {_ONLY_NAMES}.")
        return names

    def _number_of(self, name: str) -> int:
        if name not in self.labels:
            raise RowError(
                f"the class {shown(name)} is not among those that are trained, {listed(self.labels, 'and')}; "
                "mend the label, or add training rows of it."
            )
        return self.labels.index(name)


def class_name(value: Any) -> str:
    """The same from any format: a table has `TRUE` and `1.0` where JSON has `true` and `1`."""
    name = str(value).lower() if isinstance(value, bool) else as_text(value, "label").strip()
    if not name or name.lower() == "nan":
        raise RowError("label is empty; fill it in, or remove the row.")
    return name.lower() if name.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def _number(name: str) -> float | None:
    with contextlib.suppress(RowError):
        return None if name.isalpha() else answers.as_number(name, "label")
    return None
