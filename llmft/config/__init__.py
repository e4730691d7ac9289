"""The typed schema and its loading. Imports no torch, so that a wrong config fails at once."""

from llmft.config.load import load_config
from llmft.config.schema import Config

__all__ = ["Config", "load_config"]
