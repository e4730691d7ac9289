"""The errors that need no traceback, and helpers that word them."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from llmft.runtime.redaction import redacted


class _Explained(Exception):
    def __init__(self, message: str):
        super().__init__(redacted(message))


class ConfigError(_Explained, ValueError):
    """The config or the data is wrong. Commands print the message alone and exit with status 2."""


class RunError(_Explained, RuntimeError):
    """The run cannot go on, as with a full disk. Commands print the message alone and exit with status 1."""


class Retry(Exception):
    """Raised on every rank before the update. llmft's Trainer then starts the step, or the evaluation, anew."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` most likely misspells, if any is close."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    longer = [choice for choice in by_lowercase if word.lower() in choice.split("_")]
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.72)
    matches = matches or difflib.get_close_matches(word.lower(), longer, n=1)
    return by_lowercase[matches[0]] if matches else None


def listed(words: Iterable[object], last: str = "or", limit: int = 12) -> str:
    """`a, b or c`, cut short after `limit` words."""
    texts = [str(word) for word in words]
    if len(texts) > limit:
        return f"{', '.join(texts[:limit])} and {len(texts) - limit} more"
    return f" {last} ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def first_line(error: BaseException) -> str:
    """A library's error, short enough to stand inside one of our messages."""
    lines = redacted(str(error)).strip().splitlines()
    return lines[0].strip()[:300].rstrip(".") if lines else type(error).__name__


@contextlib.contextmanager
def explained(failure: str, fix: str, causes: Any = Exception, kind: type[Exception] = ConfigError) -> Iterator[None]:
    """Words a library's error as `failure (cause); fix.` Most libraries' errors share no narrower base class."""
    try:
        yield
    except (_Explained, MemoryError):
        raise
    except causes as error:
        cause = getattr(error, "strerror", None) or first_line(error.__cause__ or error)
        raise kind(f"{failure} ({cause}); {fix}.") from error


def disk_problem(error: BaseException | None) -> str | None:
    """The words of the failure to read or write that lies behind `error`, if one does."""
    # torch.save hides the OSError behind its own failure to close the file; safetensors and tokenizers only quote it.
    while error is not None:
        if isinstance(error, OSError):
            return error.strerror or first_line(error)
        if "(os error" in str(error):
            return first_line(error)
        error = error.__context__
    return None
