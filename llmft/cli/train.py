"""Train from a config, through Composer's launcher."""

import argparse
import contextlib
import io
import json
import logging
import signal
import sys
from types import FrameType

from llmft.config import load_config
from llmft.entry import WRONG_INPUT
from llmft.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--nproc", metavar="N", type=int, help="ranks on this node (default: one a GPU, or one)")
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="values that replace the file's")


def run(arguments: argparse.Namespace) -> int:
    if arguments.nproc is not None and arguments.nproc < 1:
        raise ConfigError(f"-n {arguments.nproc}: a job needs at least one rank; use -n 1 or more.")
    load_config(arguments.config, arguments.overrides)
    # Imported only now, so that a wrong config fails at once.
    from llmft.parallel.ranks import require_gpus

    require_gpus(arguments.nproc or 1)
    # The launcher expands $NAME and ~ in a rank's arguments; as JSON with no dollar signs they arrive intact.
    encoded = json.dumps([arguments.config, *arguments.overrides]).replace("$", "\\u0024")
    ranks = [] if arguments.nproc is None else ["-n", str(arguments.nproc)]
    return _launch([*ranks, "-m", "llmft.cli.rank", encoded])


def _launch(launcher_arguments: list[str]) -> int:
    from composer.cli import launcher

    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    sys.argv = ["composer", *launcher_arguments]
    # Rank 0 writes straight to the terminal. The launcher's report, with the other ranks' logs, is kept for a crash.
    report = io.StringIO()
    launcher.log.propagate = False
    launcher.log.addHandler(logging.StreamHandler(report))
    with contextlib.redirect_stdout(report):
        status = launcher.main()
    if status in (0, WRONG_INPUT):
        return status
    if received:
        return 128 + received[0]
    print(report.getvalue(), end="", file=sys.stderr)
    # Not the launcher's status: that is the lowest rank's, which may be 143 from being ended after another's crash.
    return 1
