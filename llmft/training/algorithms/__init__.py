"""Composer algorithms: what changes a step."""

from llmft.training.algorithms.auto_microbatching import AutoMicrobatching
from llmft.training.algorithms.gradient_clipping import GradientClipping
from llmft.training.algorithms.learning_rate import LearningRate
from llmft.training.algorithms.loss_scaling import LossScaling
from llmft.training.algorithms.step_seed import StepSeed

__all__ = ["AutoMicrobatching", "GradientClipping", "LearningRate", "LossScaling", "StepSeed"]
