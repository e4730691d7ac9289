"""The order in which a Trainer's algorithms, callbacks and loggers hear an event."""

from composer import Algorithm, Callback

from llmft.training.algorithms.auto_microbatching import AutoMicrobatching
from llmft.training.algorithms.companion_pass import CompanionPass
from llmft.training.algorithms.learning_rate import LearningRate
from llmft.training.algorithms.loss_scaling import LossScaling
from llmft.training.algorithms.step_seed import StepSeed
from llmft.training.callbacks.best import Best
from llmft.training.callbacks.checkpoints import Checkpoints
from llmft.training.callbacks.export import Export, ExportBest
from llmft.training.callbacks.metrics import MetricsRecorder
from llmft.training.callbacks.progress import Progress
from llmft.training.callbacks.samples import Samples
from llmft.training.loggers.relay import Relay

_ORDER = [
    StepSeed,
    LearningRate,
    # The user's own. At an `after_` event, Composer runs algorithms from the last to the first.
    Algorithm,
    # So it unscales the gradients before any other reads them.
    LossScaling,
    # So it is the first to hear that a step's microbatches are over, and that a rank has run out of memory.
    AutoMicrobatching,
    CompanionPass,
    Progress,
    Callback,
    Best,
    # After all whose state it saves.
    Checkpoints,
    Export,
    # After all that store the last weights, since some models rescale theirs in eval mode.
    Samples,
    # It leaves other weights in the model.
    ExportBest,
    MetricsRecorder,
    # It sends on the record that was just made.
    Relay,
]


def in_order(parts: list) -> list:
    """Without those that are None. Parts of one place keep their order."""
    places = {kind: place for place, kind in enumerate(_ORDER)}
    return sorted(filter(None, parts), key=lambda part: next(places[own] for own in type(part).mro() if own in places))
