"""Composer callbacks: what happens around a step."""

from llmft.callbacks.checkpoints import Checkpoints
from llmft.callbacks.export import Export
from llmft.callbacks.metrics import MetricsRecorder
from llmft.callbacks.progress import Progress

__all__ = ["Checkpoints", "Export", "MetricsRecorder", "Progress"]
