"""Names the way out for a model whose own code fails under autocast."""

import contextlib
import re
from collections.abc import Iterator

import torch

from llmft.model.checks.probe import Probe
from llmft.runtime.errors import ConfigError, first_line

# How torch's errors spell the 16-bit types.
_NAMES_16_BITS = re.compile(r"\b(BFloat16|Half|b?float16)\b")


@contextlib.contextmanager
def explaining_dtype_errors(probe: Probe) -> Iterator[None]:
    """Any other error keeps its traceback, as it may come from a subclass."""
    try:
        yield
    except RuntimeError as error:
        if (dtype := probe.paths.compute_dtype) == torch.float32 or not _NAMES_16_BITS.search(first_line(error)):
            raise
        raise ConfigError(
            f"precision: {type(probe.model.model).__name__} fails in {dtype} ({first_line(error)}); use precision=fp32."
        ) from error
