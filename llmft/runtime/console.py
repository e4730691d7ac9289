"""What a job prints: one voice, rank 0's."""

import contextlib
import logging
import os
from collections.abc import Iterator

from llmft.runtime.redaction import redacted


def say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(redacted(message), flush=True)


@contextlib.contextmanager
def muted(logger_name: str) -> Iterator[None]:
    """Hide a library's warnings about something that we check and report ourselves."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
