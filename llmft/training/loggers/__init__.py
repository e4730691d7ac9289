"""Sends a run's records to other tools, through Composer's loggers."""

from llmft.training.loggers.mlflow import MLflow
from llmft.training.loggers.relay import Relay, saved_run_ids
from llmft.training.loggers.tensorboard import TensorBoard
from llmft.training.loggers.tracker import Place
from llmft.training.loggers.wandb import WandB

__all__ = ["MLflow", "Place", "Relay", "TensorBoard", "WandB", "saved_run_ids"]
