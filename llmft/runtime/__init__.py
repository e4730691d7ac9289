"""What every process needs: errors, output without secrets, signals, and temporary folders."""

from llmft.runtime.console import muted, say
from llmft.runtime.errors import ConfigError, RunError, first_line, listed, nearest
from llmft.runtime.redaction import redacted
from llmft.runtime.scratch import scratch_folder

__all__ = ["ConfigError", "RunError", "first_line", "listed", "muted", "nearest", "redacted", "say", "scratch_folder"]
