"""`export.push_to_hub`: checked before a run begins, and done when it has finished."""

import shlex
import sys

from llmft.config import Config
from llmft.parallel import ranks
from llmft.publish.hub import HubRepository, uploadable
from llmft.run.folder import RunFolder
from llmft.runtime import RunError
from llmft.storage.folders import storage_errors


class Push:
    """Every rank makes one."""

    def __init__(self, config: Config, folder: RunFolder):
        self._folder, self._repository, self._retry = folder, None, ""
        with ranks.together():
            if ranks.rank() == 0 and (export := config.export) and (name := export.push_to_hub):
                self._repository = HubRepository(name, export.public, "export.push_to_hub", "export.public=true")
                self._retry = shlex.join(
                    ["llmft", "export", str(folder), "--push", name, *["--public"] * export.public]
                )

    def run(self) -> None:
        """A failure is no failure of the run's, which a scheduler would start again."""
        with ranks.together():
            try:
                if self._repository is not None:
                    with storage_errors(RunError, f"cannot read {self._folder.export}", f"then run `{self._retry}`"):
                        self._repository.push(uploadable(self._folder.export), self._retry)
            except RunError as error:
                print(f"warning: the run is finished and kept, but {error}", file=sys.stderr)
