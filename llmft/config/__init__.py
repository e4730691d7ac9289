"""The typed schema and its loading. Imports no torch, so that a wrong config fails at once."""

from llmft.config.convert import checked
from llmft.config.load import load_config
from llmft.config.schema import Config, DatasetConfig, LoaderConfig, ModelConfig, SavingConfig

__all__ = ["Config", "DatasetConfig", "LoaderConfig", "ModelConfig", "SavingConfig", "checked", "load_config"]
