"""Write one HTML page about a run, or several to compare."""

import argparse
from pathlib import Path

from llmft.checkpoint.locations import open_storage
from llmft.checkpoint.storage import storage_errors
from llmft.config.validate import check_location
from llmft.errors import ConfigError

_PAGE = "report.html"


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
    if out.startswith("s3://"):
        folder, _, name = out.removeprefix("s3://").rpartition("/")
        if not folder or not name:
            raise ConfigError(f"--out: {out} is a folder; name a file, such as {out.rstrip('/')}/{_PAGE}.")
        open_storage(f"s3://{folder}").put(name, page)
    else:
        path = Path(out).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
