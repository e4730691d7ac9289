"""Writes a report's page, over an earlier one but over no other file."""

from pathlib import Path

from llmft.config.run_files import PAGE
from llmft.runtime import ConfigError
from llmft.storage import open_storage
from llmft.storage.folders import storage_errors

_MARK, _MOST_BYTES_TO_THE_MARK = b" &middot; llmft report</title>", 2**16


def save_page(page: bytes, out: str, key: str) -> None:
    with storage_errors(ConfigError, f"cannot write {out}", f"name another file with {key}"):
        _write(page, out, key)


def _write(page: bytes, out: str, key: str) -> None:
    if out.endswith("/") or (out.startswith("s3://") and out.count("/") < 3) or Path(out).expanduser().is_dir():
        raise ConfigError(f"{key}: {out} is a folder; name a file, such as {out.rstrip('/')}/{PAGE}.")
    if out.startswith("s3://"):
        location, _, name = out.rpartition("/")
        folder = open_storage(location)
        if folder.size(name):
            _require_report(folder.fetch(name), out, key)
        folder.put(name, page)
    else:
        if (path := Path(out).expanduser()).is_file() and path.stat().st_size:
            _require_report(path, out, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)


def _require_report(path: Path, out: str, key: str) -> None:
    with path.open("rb") as file:
        start = file.read(_MOST_BYTES_TO_THE_MARK)
    if not start.lstrip().startswith(b"<!doctype html>") or _MARK not in start:
        raise ConfigError(f"{key}: {out} is no report of llmft's and would be overwritten; name another file.")
