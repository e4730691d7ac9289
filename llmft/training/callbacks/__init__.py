"""Composer callbacks: what happens around a step."""

from llmft.training.callbacks.checkpoints import Checkpoints
from llmft.training.callbacks.export import Export
from llmft.training.callbacks.metrics import MetricsRecorder
from llmft.training.callbacks.progress import Progress

__all__ = ["Checkpoints", "Export", "MetricsRecorder", "Progress"]
