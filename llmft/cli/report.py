"""Write one HTML page about a run, or several to compare."""

import argparse
from pathlib import Path

from llmft.config.validate import check_location
from llmft.runtime import ConfigError
from llmft.storage import open_storage
from llmft.storage.folders import storage_errors

_PAGE = "report.html"
_MARK, _MOST_BYTES_TO_THE_MARK = b" &middot; llmft report</title>", 2**16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a job's save_folder, running or finished")
    parser.add_argument("--out", metavar="FILE", help=f"default: {_PAGE} in the first RUN")


def run(arguments: argparse.Namespace) -> int:
    for location in arguments.runs:
        check_location(location, "RUN")
    check_location(arguments.out or "", "--out")
    # Imported only now, so that `llmft --help` answers at once.
    from llmft.report.page import render_page
    from llmft.report.run import read_runs

    folders = [open_storage(location) for location in arguments.runs]
    page = render_page(read_runs(folders))
    out = arguments.out or f"{folders[0]}/{_PAGE}"
    with storage_errors(ConfigError, f"cannot write {out}", "name another file with --out"):
        _write(page, out)
    print(f"Wrote {out}")
    return 0


def _write(page: bytes, out: str) -> None:
    if out.endswith("/") or (out.startswith("s3://") and out.count("/") < 3) or Path(out).expanduser().is_dir():
        raise ConfigError(f"--out: {out} is a folder; name a file, such as {out.rstrip('/')}/{_PAGE}.")
    if out.startswith("s3://"):
        location, _, name = out.rpartition("/")
        folder = open_storage(location)
        if folder.size(name):
            _require_report(folder.fetch(name), out)
        folder.put(name, page)
    else:
        if (path := Path(out).expanduser()).is_file() and path.stat().st_size:
            _require_report(path, out)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)


def _require_report(path: Path, out: str) -> None:
    with path.open("rb") as file:
        start = file.read(_MOST_BYTES_TO_THE_MARK)
    if not start.lstrip().startswith(b"<!doctype html>") or _MARK not in start:
        raise ConfigError(f"--out: {out} is no report of llmft's and would be overwritten; name another file.")
