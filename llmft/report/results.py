"""What `llmft.train` and `llmft.compare` return. A notebook shows either as the report."""

import html
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from llmft.config import Config
from llmft.config.run_files import EXPORT, METRICS
from llmft.report.page import render_page
from llmft.report.run import read_runs
from llmft.report.saving import save_page
from llmft.run.records import Record, read_records
from llmft.runtime import ConfigError
from llmft.storage import open_storage


@dataclass(frozen=True)
class Result:
    folder: Path | str
    """A URL in an object store."""
    export: Path | str | None
    metrics: list[Record] = field(repr=False)
    """The lines of `metrics.jsonl`."""

    @classmethod
    def of(cls, config: Config) -> Self:
        storage = open_storage(config.save_folder)
        folder, export = (str(part) if "://" in str(part) else Path(str(part)) for part in (storage, storage / EXPORT))
        return cls(folder, export if config.export else None, read_records(storage.fetch(METRICS).read_bytes())[0])

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str:
        return compare([self])._repr_html_()


@dataclass(frozen=True)
class Report:
    page: bytes = field(repr=False)

    def save(self, path: str | os.PathLike) -> None:
        save_page(self.page, os.fspath(path), "save")

    def _repr_html_(self) -> str:
        # In a frame, where its styles and its script meet none of the notebook's.
        page = html.escape(self.page.decode())
        return f'<iframe sandbox="allow-scripts" width="100%" height="720" srcdoc="{page}"></iframe>'


def compare(runs: "list[Result] | list[str] | list[Path]") -> Report:
    """One report on these results or `save_folder`s."""
    if isinstance(runs, str | os.PathLike) or not runs:
        raise ConfigError("compare: give a list of results or of save_folders, with at least one.")
    return Report(render_page(read_runs([open_storage(os.fspath(run)) for run in runs])))
