"""Try a run's result on a prompt."""

import argparse
import contextlib
import sys

from llmft.config import checked
from llmft.config.types import Count, Margin
from llmft.config.validate import check_location
from llmft.runtime import ConfigError
from llmft.runtime.console import quieten_libraries

_SOURCE = "RUN_OR_FOLDER"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar=_SOURCE, help="a run, a checkpoint, or an exported model or adapter")
    parser.add_argument("prompt", metavar="PROMPT", help="the user's turn, or - to read it from standard input")
    parser.add_argument("--system", metavar="TEXT", default="", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=256, help="default: 256")
    parser.add_argument("--temperature", metavar="T", type=float, default=0, help="default: 0, the likeliest tokens")
    parser.add_argument("--base", metavar="MODEL", help="where an adapter's base model is, if it has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brought")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    prompt = sys.stdin.read().removesuffix("\n") if arguments.prompt == "-" else arguments.prompt
    if not prompt.strip():
        raise ConfigError("PROMPT: it is empty; write something for the model to answer.")
    # Imported only now, so that `llmft --help` answers at once.
    from llmft.inference.exported import ExportedModel
    from llmft.run.result import local_result

    quieten_libraries()
    # The answer alone goes to standard output, for a pipe.
    with contextlib.redirect_stdout(sys.stderr):
        folder, base = local_result(arguments.source, _SOURCE, arguments.base, arguments.trust_remote_code)
        model = ExportedModel(folder, base, arguments.trust_remote_code)
    if not model.kind.hides_tokens:
        options = arguments.system, arguments.raw, arguments.max_new_tokens, arguments.temperature
        text, is_cut = model.reply(prompt, *options)
        print(text)
        if is_cut:
            print("The answer was cut off, by --max-new-tokens or the model's length.", file=sys.stderr)
    elif arguments.system or arguments.temperature:
        option = "--system" if arguments.system else "--temperature"
        raise ConfigError(f"{option}: a masked model only fills in the likeliest tokens; leave the option out.")
    else:
        print(model.fill_masks(prompt))
    return 0


def _check(arguments: argparse.Namespace) -> None:
    check_location(arguments.source, _SOURCE)
    checked(arguments.max_new_tokens, Count, "--max-new-tokens")
    checked(arguments.temperature, Margin, "--temperature")
    if arguments.raw and arguments.system:
        raise ConfigError("--system: --raw adds nothing to the prompt; leave one of the two out.")
