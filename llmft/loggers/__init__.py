"""Sends a run's records to other tools, through Composer's loggers."""

from llmft.loggers.mlflow import MLflow
from llmft.loggers.relay import Relay, saved_run_ids
from llmft.loggers.tensorboard import TensorBoard
from llmft.loggers.tracker import Place
from llmft.loggers.wandb import WandB

__all__ = ["MLflow", "Place", "Relay", "TensorBoard", "WandB", "saved_run_ids"]
