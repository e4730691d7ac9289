"""Show what a config trains on, without loading weights."""

import argparse
import contextlib
import io
import json
import sys

from llmft.cli.train import add_config_arguments
from llmft.config import checked, load_config
from llmft.config.types import Natural


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--limit", metavar="N", type=int, default=3, help="examples to show (default: 3)")


def run(arguments: argparse.Namespace) -> int:
    checked(arguments.limit, Natural, "--limit")
    config = load_config(arguments.config, arguments.overrides)
    # Imported only now, so that a wrong config fails at once.
    from llmft.data.sets import masking_of
    from llmft.dry_run import preview
    from llmft.dry_run.preflight import DryRun

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        job = DryRun(config)
        job.check_as_training_would()
        dataset, tokenizer, kind = preview.sampled(job.datasets["train_loader"]), job.tokenizer, job.kind
    examples = preview.first_examples(dataset, arguments.limit, masking_of(config, "train_loader", tokenizer, kind))
    if arguments.json:
        print(json.dumps(preview.as_json(dataset, examples, kind, job.keys)))
    else:
        preview.show(dataset, examples, kind, job.keys, tokenizer)
    return 0
