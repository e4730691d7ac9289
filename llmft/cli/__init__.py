"""The `llmft` command. Each subcommand's file has `add_arguments` and `run`, and a docstring for its help."""

import argparse
import re
import sys
from collections.abc import Sequence

from llmft import __version__
from llmft.cli import eval, export, generate, init, inspect, launch, plan, prepare, report, schema, train
from llmft.runtime import ConfigError
from llmft.runtime.lifetime import exit_for


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="llmft", description="Fine-tune a Hugging Face language model from one YAML.")
    parser.add_argument("--version", action="version", version=f"llmft {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (init, inspect, plan, prepare, train, launch, report, eval, generate, export, schema):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, command=subparser.prog)
    words = list(sys.argv[1:] if argv is None else argv)
    arguments, rest = parser.parse_known_args(words or ["--help"])
    try:
        if rest:
            _take_as_overrides(arguments, rest)
        sys.exit(arguments.run(arguments))
    except Exception as error:
        exit_for(error)


def _take_as_overrides(arguments: argparse.Namespace, words: list[str]) -> None:
    """argparse takes none after an option, nor a prompt. No value is quoted, since it may be a secret."""
    own = words[1:] if words[0] == "--" else words
    if (
        getattr(arguments, "prompt", "") is None
        and len(own) == 1
        and (own is not words or not re.match(r"-\S+$", own[0]))
    ):
        arguments.prompt = own[0]
        return
    takes_overrides = hasattr(arguments, "overrides")
    if option := next((word.partition("=")[0] for word in words if word.startswith("-")), None):
        fix = "write a setting as key=value, with no dashes, or see" if takes_overrides else "see"
        raise ConfigError(f"{option}: unknown option; {fix} `{arguments.command} --help`.")
    if not takes_overrides:
        raise ConfigError(
            f"{arguments.command}: {len(words)} argument(s) too many; "
            f"put quotes around a text with spaces, or see `{arguments.command} --help`."
        )
    arguments.overrides += words
