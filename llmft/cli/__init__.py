"""The `llmft` command. Each subcommand's file has `add_arguments` and `run`, and a docstring for its help."""

import argparse
import sys
from collections.abc import Sequence

from llmft import __version__
from llmft.cli import export, generate, init, inspect, launch, plan, prepare, report, schema, train
from llmft.entry import exit_for
from llmft.errors import ConfigError, RunError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="llmft", description="Fine-tune a Hugging Face language model from one YAML.")
    parser.add_argument("--version", action="version", version=f"llmft {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (init, inspect, plan, prepare, train, launch, report, generate, export, schema):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments, rest = parser.parse_known_args(argv)
    # argparse takes no overrides after an option.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(word.partition('=')[0] for word in rest)}")
    if rest:
        arguments.overrides += rest
    try:
        sys.exit(arguments.run(arguments))
    except (ConfigError, RunError) as error:
        exit_for(error)
