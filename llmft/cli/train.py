"""Train from a config, on each of this node's GPUs."""

import argparse
import json
from typing import Any

from llmft.config import load_config
from llmft.launch.local import is_alone, launch, launch_alone
from llmft.runtime import ConfigError, signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--nproc", metavar="N", type=int, help="ranks on this node (default: one a GPU, or one)")
    add_config_arguments(parser)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="values that replace the file's")


def run(arguments: argparse.Namespace) -> int:
    return start_ranks(arguments, "llmft.launch.rank")


def start_ranks(arguments: argparse.Namespace, module: str, *others: Any, trains: bool = True) -> int:
    """Each gets a JSON list of the `others`, the config and its overrides."""
    if arguments.nproc is not None and arguments.nproc < 1:
        raise ConfigError(f"-n {arguments.nproc}: a job needs at least one rank; use -n 1 or more.")
    signals.stop_at_once()
    load_config(arguments.config, arguments.overrides, trains=trains)
    # The launcher expands $NAME and ~ in a rank's arguments; as JSON with no dollar signs they arrive intact.
    command = ["-m", module, json.dumps([*others, arguments.config, *arguments.overrides]).replace("$", "\\u0024")]
    if is_alone(arguments.nproc):
        return launch_alone(command)
    from llmft.parallel.ranks import require_gpus

    # Importing Composer has replaced the handlers.
    signals.stop_at_once()
    require_gpus(arguments.nproc or 1)
    ranks = [] if arguments.nproc is None else ["-n", str(arguments.nproc)]
    return launch([*ranks, *command])
