"""Composer algorithms: what changes a step."""

from llmft.algorithms.auto_microbatching import AutoMicrobatching
from llmft.algorithms.gradient_clipping import GradientClipping
from llmft.algorithms.learning_rate import LearningRate
from llmft.algorithms.loss_scaling import LossScaling
from llmft.algorithms.step_seed import StepSeed

__all__ = ["AutoMicrobatching", "GradientClipping", "LearningRate", "LossScaling", "StepSeed"]
