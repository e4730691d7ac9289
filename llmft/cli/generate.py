"""Try a run's result on a prompt, or have it answer a whole file."""

import argparse
import contextlib
import os
import secrets
import sys
from pathlib import Path

from llmft.config import checked
from llmft.config.types import Count, Margin, Seed
from llmft.config.validate import check_location
from llmft.runtime import ConfigError
from llmft.runtime.console import quieten_libraries

_SOURCE = "RUN_OR_FOLDER"
_JSONL = ("", ".jsonl", ".jsonlines", ".ndjson")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar=_SOURCE, help="a run, a checkpoint, or an exported model or adapter")
    parser.add_argument(
        "prompt", metavar="PROMPT", nargs="?", help="the user's turn, or - to read it from standard input"
    )
    parser.add_argument("--input", metavar="ROWS", help="in place of PROMPT, a file of rows with prompt or messages")
    parser.add_argument("--out", metavar="FILE", type=Path, help="a new JSONL file for those rows, each with an answer")
    parser.add_argument("--prompt-key", metavar="KEY", help="the rows' key for the prompt, if it is another")
    parser.add_argument("--system", metavar="TEXT", default="", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=256, help="default: 256")
    parser.add_argument("--temperature", metavar="T", type=float, default=0, help="default: 0, the likeliest tokens")
    parser.add_argument("--seed", metavar="N", type=int, help="for the same sampled answers each time")
    parser.add_argument("--base", metavar="MODEL", help="where an adapter's base model is, if it has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brought")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    prompt = sys.stdin.read().removesuffix("\n") if arguments.prompt == "-" else arguments.prompt
    if prompt is not None and not prompt.strip():
        raise ConfigError("PROMPT: it is empty; write something for the model to answer.")
    # Imported only now, so that `llmft --help` answers at once.
    from llmft.inference.exported import ExportedModel
    from llmft.inference.files import answer_file
    from llmft.run.result import local_result

    quieten_libraries()
    # The answer alone goes to standard output, for a pipe.
    with contextlib.redirect_stdout(sys.stderr):
        folder, base = local_result(arguments.source, _SOURCE, arguments.base, arguments.trust_remote_code)
        model = ExportedModel(folder, base, arguments.trust_remote_code)
    sampling = (
        arguments.max_new_tokens,
        arguments.temperature,
        secrets.randbits(31) if arguments.seed is None else arguments.seed,
    )
    if prompt is None:
        print(answer_file(model, arguments.input, arguments.out, arguments.prompt_key, arguments.system, *sampling))
    elif not model.kind.hides_tokens:
        text, is_cut = model.reply(prompt, arguments.system, arguments.raw, *sampling)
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
    if "://" not in arguments.source and not os.path.exists(os.path.expanduser(arguments.source)):
        raise ConfigError(
            f"{_SOURCE}: {arguments.source} does not exist; name a run, a checkpoint or an export. "
            "For a model on the hub, name the folder that `hf download OWNER/NAME` prints."
        )
    checked(arguments.max_new_tokens, Count, "--max-new-tokens")
    checked(arguments.temperature, Margin, "--temperature")
    checked(arguments.seed, Seed | None, "--seed")
    if (arguments.prompt is None) == (arguments.input is None):
        raise ConfigError("PROMPT: give either a prompt, or --input ROWS with --out FILE.")
    if (arguments.input is None) != (arguments.out is None) or (arguments.prompt_key and not arguments.input):
        raise ConfigError("--input: it goes with --out and --prompt-key; give it and --out, or a PROMPT alone.")
    if arguments.input and arguments.raw:
        raise ConfigError("--raw: rows are answered in the chat template; leave the option out.")
    if arguments.seed is not None and not arguments.temperature:
        raise ConfigError("--seed: the likeliest tokens need none; add --temperature, or leave the option out.")
    if arguments.out is not None and (arguments.out.exists() or not arguments.out.parent.is_dir()):
        problem = "exists already and would be overwritten" if arguments.out.exists() else "is in no existing folder"
        raise ConfigError(f"--out: {arguments.out} {problem}; name another file.")
    if arguments.out is not None and arguments.out.suffix.lower() not in _JSONL:
        raise ConfigError(f"--out: the answers are written as JSONL, so {arguments.out} would mislead; use .jsonl.")
    if arguments.raw and arguments.system:
        raise ConfigError("--system: --raw adds nothing to the prompt; leave one of the two out.")
