"""What the built-in loggers share: each keeps one run in its tool for as long as the run's folder lasts."""

import abc
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from composer.loggers import LoggerDestination

from llmft.config import Config
from llmft.runtime import ConfigError, explained


@dataclass(frozen=True)
class Place:
    """Where a job stands when its loggers are built."""

    config: Config
    folder: Path | None
    """None in an object store."""
    step: int
    run_ids: Mapping[str, str]
    """Of each logger that an earlier job in this folder has started. Only rank 0 has them."""


class Tracker(LoggerDestination):
    """A subclass takes a `Place` and then the arguments of Composer's class. Only rank 0's talks to the tool."""

    name: ClassVar[str]
    """In the config, of the package and of the extra."""
    refused: ClassVar[dict[str, str]] = {}
    """Why an argument of Composer's class cannot be honoured."""
    run_id: str

    @abc.abstractmethod
    def lacks_history(self) -> bool:
        """Whether to send it the records from before this job."""

    def note_early_end(self, is_failure: bool) -> None:
        """Before it is closed, if the job fails or stops for a signal."""

    def local_folder(self, place: Place, argument: str) -> Path:
        if place.folder is None:
            raise ConfigError(
                f"loggers.{self.name}.{argument}: its files cannot go into a save_folder in an object store; "
                "set this key to a local folder."
            )
        return place.folder.absolute() / self.name

    def starting(self, fix: str) -> contextlib.AbstractContextManager[None]:
        return explained(f"loggers.{self.name}: cannot start", fix)


def numbers_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
