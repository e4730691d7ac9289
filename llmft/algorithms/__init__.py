"""Composer algorithms: what changes a step."""

from llmft.algorithms.gradient_clipping import GradientClipping
from llmft.algorithms.learning_rate import LearningRate
from llmft.algorithms.step_seed import StepSeed

__all__ = ["GradientClipping", "LearningRate", "StepSeed"]
