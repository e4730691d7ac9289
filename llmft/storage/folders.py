"""A folder whose files appear all together or not at all, and its form on a file system."""

import abc
import contextlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from llmft.runtime import ConfigError, RunError
from llmft.runtime.errors import disk_problem

# A stored run may hold some without llmft's name.
_LEFTOVER = re.compile(r"\.(.+\.llmft|hf|ba\d+)\.(partial|removed)")


class Storage(abc.ABC):
    """A folder, which need not exist. Every failure is an `OSError`, and `str` gives the folder's name."""

    is_local = False

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Storage": ...

    @abc.abstractmethod
    def names(self) -> set[str]:
        """Of the files and folders directly in it."""

    @abc.abstractmethod
    def files(self) -> set[str]:
        """At any depth."""

    @abc.abstractmethod
    def size(self, name: str) -> int | None:
        """Of a file, or None if there is none."""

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

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """One file."""

    def set_aside(self, name: str) -> str:
        """Give a file or a folder a name that nothing else has, and return that."""
        names = (f"{name}.kept{number if number > 1 else ''}" for number in itertools.count(1))
        new_name = next(new for new in names if self.size(new) is None and not (self / new).names())
        self._rename(name, new_name)
        return new_name

    @abc.abstractmethod
    def _rename(self, name: str, new_name: str) -> None: ...


class LocalStorage(Storage):
    """Drafts are hidden folders beside their final place, and a commit is a rename."""

    is_local = True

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

    def files(self) -> set[str]:
        return set(files_in(self._absolute))

    def size(self, name: str) -> int | None:
        return path.stat().st_size if (path := self._absolute / name).is_file() else None

    def is_committed(self, mark: str) -> bool:
        return self._absolute.is_dir()

    def fetch(self, name: str) -> Path:
        (self._absolute / name).stat()
        return self._absolute / name

    def put(self, name: str, content: bytes) -> None:
        self._absolute.mkdir(exist_ok=True)
        partial = self._absolute / f".{name}.llmft.partial"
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
        if self._absolute.is_symlink():
            self._absolute.unlink()
        elif self._absolute.exists():
            shutil.rmtree(self._beside("removed"), ignore_errors=True)
            # What a network file system still holds open is cleared at the next start.
            shutil.rmtree(self._absolute.rename(self._beside("removed")), ignore_errors=True)

    def delete(self, name: str) -> None:
        (self._absolute / name).unlink()

    def clear_leftovers(self) -> None:
        """Delete what a killed job was writing or removing in this folder."""
        for name in filter(_LEFTOVER.fullmatch, self.names()):
            shutil.rmtree(self._absolute / name, ignore_errors=True)

    def _rename(self, name: str, new_name: str) -> None:
        (self._absolute / name).rename(self._absolute / new_name)

    def _beside(self, stage: str) -> Path:
        return self._absolute.with_name(f".{self._absolute.name}.llmft.{stage}")


class SharedFolder(LocalStorage):
    """A commit adds to what is in it. It stays itself: it may be a mount, a link or the user's working directory."""

    def names(self) -> set[str]:
        return super().names() - {self._beside("partial").name}

    def commit(self, mark: str) -> None:
        draft, folder = self.draft(), self._absolute.resolve()
        for path in draft.rglob("*"):
            _flush(path)
        if not folder.exists():
            _flush(draft.rename(folder).parent)
            return
        for name, path in sorted(files_in(draft).items(), key=lambda file: file[0] == mark):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(folder / name)
        _flush(folder)
        self.discard_draft()

    def _beside(self, stage: str) -> Path:
        folder = self._absolute.resolve()
        return folder / f".llmft.{stage}" if folder.exists() else folder.with_name(f".{folder.name}.llmft.{stage}")


def files_in(folder: Path) -> dict[str, Path]:
    """At any depth, by their names within it."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    """Their content alone: the hub's cache has links, and files that cannot be written."""
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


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
        if (cause := disk_problem(error)) is None:
            raise
        raise kind(f"{failure} ({cause}); {fix}.") from error


def writing_scratch() -> contextlib.AbstractContextManager[None]:
    return storage_errors(RunError, f"cannot write to {tempfile.gettempdir()}", "make room there, or set TMPDIR")
