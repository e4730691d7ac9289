"""llmft is measured as a long job that is stopped early, since a short one would not pay for compiling."""

from typing import Any

import composer

LONG_JOB: dict[str, Any] = {
    "max_duration": "100000ba",
    "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
    "save_interval": "never",
    "export": None,
}


class StopEarly(composer.Callback):
    def __init__(self, steps: int):
        self.steps = steps

    def batch_end(self, state: composer.State, logger: composer.Logger) -> None:
        if state.timestamp.batch == self.steps:
            state.stop_training()
