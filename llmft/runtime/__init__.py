"""What every process needs: errors, output without secrets, signals, and temporary folders."""

from llmft.runtime.console import muted, say
from llmft.runtime.errors import ConfigError, RunError, explained, first_line, listed, nearest
from llmft.runtime.redaction import redacted

__all__ = ["ConfigError", "RunError", "explained", "first_line", "listed", "muted", "nearest", "redacted", "say"]
