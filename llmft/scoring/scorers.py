"""Calls scorers as TRL calls reward functions, and holds them to what they must return."""

import asyncio
import copy
import functools
import inspect
import math
import numbers
import traceback
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from llmft.config.components import resolve
from llmft.config.monitor import scorer_names
from llmft.data.questions import Question
from llmft.runtime import ConfigError, RunError, explained, first_line, listed
from llmft.scoring.built_in import BUILT_IN, COMPARING_TEXT, Scores, calls_in, problem_with, tool_call

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


class ScorerError(RunError):
    """The weights are as good as before it, and worth saving."""


class Scorers:
    def __init__(self, paths: Sequence[str], key: str):
        self._key, self.names = key, scorer_names(paths, key)
        self._functions = {name: resolve(path, key, BUILT_IN) for name, path in zip(self.names, paths, strict=True)}

    def check_rows(self, questions: Sequence[Question], place: str) -> None:
        self._require_columns(questions[0].columns, place)
        responses = [question.columns.get("response") for question in questions]
        for name, function in self._functions.items():
            for question, response in zip(questions, responses, strict=True):
                if problem := problem_with(response, function):
                    raise ConfigError(f"{question.place}: {problem}, or name a scorer of your own in {self._key}.")
            if function in COMPARING_TEXT and not any(function(responses, responses)):
                raise ConfigError(
                    f"{self._key}: no response in {place} has anything for {name} to compare with; check the column, "
                    "or name another scorer."
                )
            if function is tool_call and not any(map(calls_in, responses)):
                problem = f"{self._key}: no response in {place} has a call, so tool_call only checks that none is made"
                warnings.warn(f"{problem}; end chats with the call to make.", stacklevel=1)

    def _require_columns(self, columns: Collection[str], place: str) -> None:
        for name, function in self._functions.items():
            with explained(f"{self._key}: {name} takes no named arguments", "name a Python function", ValueError):
                parameters = inspect.signature(function).parameters
            for wanted in parameters.values():
                is_named = wanted.kind not in (wanted.VAR_KEYWORD, wanted.VAR_POSITIONAL)
                if is_named and wanted.default is wanted.empty and wanted.name not in (*_ALWAYS_GIVEN, *columns):
                    fix = "name it with columns: {response: KEY}" if wanted.name == "response" else "add that column"
                    raise ConfigError(
                        f"{self._key}: {name} needs {wanted.name}, and the rows of {place} have "
                        f"{listed(columns, 'and') or 'nothing but prompts'}; {fix}."
                    )

    def score(self, questions: Sequence[Question], answers: Sequence[list[int]]) -> dict[str, Scores]:
        given: dict[str, list[Any]] = {
            name: [each.columns[name] for each in questions] for name in questions[0].columns
        }
        given |= {"prompts": [each.prompt for each in questions], "completion_ids": list(answers)}
        given["completions"] = [each.completion(answer) for each, answer in zip(questions, answers, strict=True)]
        return {name: self._checked(name, given, questions) for name in self.names}

    def _checked(self, name: str, given: dict[str, list[Any]], questions: Sequence[Question]) -> Scores:
        def failure(rows: Sequence[Question], problem: str, fix: str = "mend it") -> ScorerError:
            place = rows[0].place + (f" to {rows[-1].place}" if rows[-1] is not rows[0] else "")
            return ScorerError(f"{self._key}: {name} {problem} for {place}; {fix}, and run the same command again.")

        function = self._functions[name]
        try:
            scores = _call(function, given)
        except (Exception, SystemExit) as error:
            alone = (at for at in range(len(questions)) if _raises_alone(function, given, at))
            rows = questions if (at := next(alone, None)) is None else [questions[at]]
            raise failure(
                rows, f"raised {type(error).__name__} ({first_line(error)}){_line_of(error, function)}"
            ) from error
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(questions):
            what = f"{len(scores)} value(s)" if isinstance(scores, list | tuple) else type(scores).__name__
            raise failure(
                questions, f"returned {what}", f"return a list of one number for each of the {len(questions)} answers"
            )
        scores = [score.tolist() if hasattr(score, "tolist") else score for score in scores]
        for question, score in zip(questions, scores, strict=True):
            if score is not None and not (isinstance(score, numbers.Real) and math.isfinite(score)):
                fix = "return a finite number, or None where it does not apply"
                raise failure([question], f"returned {repr(score)[:40]}", fix)
        return [None if score is None else float(score) for score in scores]


def _call(function: Any, given: dict[str, list[Any]]) -> Any:
    takes = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    # Copies, so that no scorer changes what the next one or a later step gets.
    scores = function(**copy.deepcopy({name: given[name] for name in given if takes_all or name in takes}))
    return _awaited(scores) if inspect.iscoroutine(scores) else scores


def _awaited(coroutine: Any) -> Any:
    thread, runner = _event_loop()
    return thread.submit(runner.run, coroutine).result()


@functools.cache
def _event_loop() -> tuple[ThreadPoolExecutor, asyncio.Runner]:
    """One for all calls, since a scorer's client is bound to its first. In a thread, since a notebook has its own."""
    return ThreadPoolExecutor(1), asyncio.Runner()


def _line_of(error: BaseException, function: Any) -> str:
    """The innermost one in the scorer's own module."""
    module = getattr(function, "__module__", None)
    frames = traceback.walk_tb(error.__traceback__)
    own = [
        f" at {Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in frames
        if frame.f_globals.get("__name__") == module
    ]
    return own[-1] if own else ""


def _raises_alone(function: Any, given: dict[str, list[Any]], at: int) -> bool:
    try:
        _call(function, {name: values[at : at + 1] for name, values in given.items()})
    except (Exception, SystemExit):
        return True
    return False
