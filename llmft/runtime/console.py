"""What a job prints: one voice, rank 0's."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from llmft.runtime.redaction import redacted

_HARMLESS_WARNINGS = (
    r"barrier\(\): using the device under current context|Attempting to run cuBLAS, but there was no current"
    r"|TypedStorage is deprecated|\s*Online softmax is disabled|Triton is not supported on current platform"
    r"|IProgress not found"
)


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


def quieten_libraries() -> None:
    warnings.showwarning = _show_warning
    warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
    import transformers

    transformers.logging.disable_progress_bar()


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(redacted(f"warning: {message}"), file=sys.stderr)
