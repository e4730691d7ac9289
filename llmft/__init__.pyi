from .config import Config as Config
from .config import load_config as load_config
from .from_python import train as train
from .model.forward.predictions import Predictions as Predictions
from .objectives.base import Objective as Objective
from .objectives.language_model import CausalLM as CausalLM
from .objectives.language_model import LanguageModel as LanguageModel
from .objectives.language_model import MaskedLM as MaskedLM
from .objectives.language_model import Seq2SeqLM as Seq2SeqLM
from .objectives.pairs import PairObjective as PairObjective
from .objectives.supervised import Supervised as Supervised
from .report.results import Result as Result
from .report.results import compare as compare
from .runtime.errors import ConfigError as ConfigError
from .sharding.apply import apply_fsdp_plan as apply_fsdp_plan
from .sharding.plan import FSDPPlan as FSDPPlan
from .sharding.plan import build_fsdp_plan as build_fsdp_plan
from .training.algorithms.gradient_clipping import GradientClipping as GradientClipping
from .training.algorithms.learning_rate import LearningRate as LearningRate
from .training.callbacks.hand_built import Checkpointer as Checkpointer
from .training.main import main as main
from .training.recipe import Recipe as Recipe

__version__: str
