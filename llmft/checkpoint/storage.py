"""A folder whose files appear all together or not at all, and its form on a file system."""

import abc
import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from llmft.errors import ConfigError, RunError, first_line


class Storage(abc.ABC):
    """A folder, which need not exist. Every failure is an `OSError`, and `str` gives the folder's name."""

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Storage": ...

    @abc.abstractmethod
    def names(self) -> set[str]:
        """Of the files and folders directly in it."""

    @abc.abstractmethod
    def is_committed(self, mark: str) -> bool:
        """Whether a `commit` with this mark went through."""

    @abc.abstractmethod
    def fetch(self, name: str) -> Path:
        """A local file with the content, until `forget_copies`."""

    def forget_copies(self) -> None:  # noqa: B027
        """Delete the local copies that `fetch` has made, if any."""

    @abc.abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Replace one small file atomically."""

    @abc.abstractmethod
    def draft(self) -> Path:
        """A local folder in which each rank writes its files before `commit`."""

    @abc.abstractmethod
    def discard_draft(self) -> None: ...

    @abc.abstractmethod
    def send(self, name: str) -> None:
        """Hand over a finished file of the draft. Every rank but the committing one must."""

    @abc.abstractmethod
    def commit(self, mark: str) -> None:
        """Publish the draft. The file `mark` is never there without the others."""

    @abc.abstractmethod
    def remove(self, mark: str) -> None:
        """Delete the folder, so that an interruption leaves nothing that counts as committed."""


class LocalStorage(Storage):
    """Drafts are hidden folders beside their final place, and a commit is a rename."""

    def __init__(self, path: Path, absolute: Path | None = None):
        self.path = path.expanduser()
        # Links stay as they are: removing one must not remove what it points to.
        self._absolute = absolute or Path(os.path.abspath(self.path))

    def __str__(self) -> str:
        return str(self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocalStorage) and self._absolute.resolve() == other._absolute.resolve()

    def __truediv__(self, name: str) -> "LocalStorage":
        return LocalStorage(self.path / name, self._absolute / name)

    def names(self) -> set[str]:
        return set(os.listdir(self._absolute)) if self._absolute.exists() else set()

    def is_committed(self, mark: str) -> bool:
        return self._absolute.is_dir()

    def fetch(self, name: str) -> Path:
        (self._absolute / name).stat()
        return self._absolute / name

    def put(self, name: str, content: bytes) -> None:
        partial = self._absolute / f".{name}.partial"
        partial.write_bytes(content)
        _flush(partial)
        partial.replace(self._absolute / name)

    def draft(self) -> Path:
        self._beside("partial").mkdir(parents=True, exist_ok=True)
        return self._beside("partial")

    def discard_draft(self) -> None:
        shutil.rmtree(self._beside("partial"), ignore_errors=True)

    def send(self, name: str) -> None:
        _flush(self._beside("partial") / name)

    def commit(self, mark: str) -> None:
        draft = self._beside("partial")
        for path in [*draft.rglob("*"), draft]:
            _flush(path)
        self.remove(mark)
        draft.rename(self._absolute)
        _flush(self._absolute.parent)

    def remove(self, mark: str) -> None:
        if self._absolute.exists():
            shutil.rmtree(self._beside("removed"), ignore_errors=True)
            # What a network file system still holds open is cleared at the next start.
            shutil.rmtree(self._absolute.rename(self._beside("removed")), ignore_errors=True)

    def clear_leftovers(self) -> None:
        """Delete what a killed job was writing or removing in this folder."""
        for leftover in [*self._absolute.glob(".*.partial"), *self._absolute.glob(".*.removed")]:
            shutil.rmtree(leftover, ignore_errors=True)

    def _beside(self, stage: str) -> Path:
        return self._absolute.with_name(f".{self._absolute.name}.{stage}")


class EmptyFolder(LocalStorage):
    """One that the user has made, and that must stay: it may be a mount, a link or their working directory."""

    def names(self) -> set[str]:
        return super().names() - {self._beside("partial").name}

    def commit(self, mark: str) -> None:
        for path in sorted(self.draft().iterdir(), key=lambda path: path.name == mark):
            _flush(path.rename(self._absolute / path.name))
        self.discard_draft()

    def remove(self, mark: str) -> None:
        pass

    def _beside(self, stage: str) -> Path:
        return self._absolute / f".{stage}"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems cannot flush a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def storage_errors(kind: type[Exception], failure: str, fix: str) -> Iterator[None]:
    """Raise a failure to read or write as `kind`, with the message `failure (cause); fix.`"""
    try:
        yield
    except (ConfigError, RunError):
        raise
    except Exception as error:
        if (cause := _storage_cause(error)) is None:
            raise
        raise kind(f"{failure} ({cause}); {fix}.") from error


def _storage_cause(error: BaseException | None) -> str | None:
    # torch.save hides the OSError behind its own failure to close the file; safetensors and tokenizers only quote it.
    while error is not None:
        if isinstance(error, OSError):
            return error.strerror or first_line(error)
        if "(os error" in str(error):
            return first_line(error)
        error = error.__context__
    return None
