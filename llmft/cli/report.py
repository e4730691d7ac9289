"""Write one HTML page about a run, or several to compare."""

import argparse

from llmft.config.run_files import PAGE
from llmft.config.validate import check_location
from llmft.storage import open_storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a job's save_folder, running or finished")
    parser.add_argument("--out", metavar="FILE", help=f"default: {PAGE} in the first RUN")


def run(arguments: argparse.Namespace) -> int:
    for location in arguments.runs:
        check_location(location, "RUN")
    check_location(arguments.out or "", "--out")
    # Imported only now, so that `llmft --help` answers at once.
    from llmft.report.page import render_page
    from llmft.report.run import read_runs
    from llmft.report.saving import save_page

    folders = [open_storage(location) for location in arguments.runs]
    page = render_page(read_runs(folders))
    out = arguments.out or f"{folders[0]}/{PAGE}"
    save_page(page, out, "--out")
    print(f"Wrote {out}")
    return 0
