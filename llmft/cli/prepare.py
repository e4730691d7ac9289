"""Write a config's training set as tokenised MDS shards."""

import argparse

from llmft.cli.export import empty_destination
from llmft.cli.train import add_config_arguments
from llmft.config import load_config
from llmft.config.units import parse_size
from llmft.config.validate import check_location
from llmft.runtime import ConfigError, RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--out", metavar="DIR_OR_URL", required=True, help="a new or empty folder, or s3://BUCKET/PATH")
    parser.add_argument("--shard-size", metavar="SIZE", default="64MiB", help="default: 64MiB")


def run(arguments: argparse.Namespace) -> int:
    check_location(arguments.out, "--out")
    if not 0 < (shard_bytes := parse_size(arguments.shard_size) or 0) < 2**32:
        raise ConfigError(f'--shard-size: "{arguments.shard_size}" is not valid; use a size below 4GiB, such as 64MiB.')
    config = load_config(arguments.config, arguments.overrides)
    # Imported only now, so that a wrong config fails at once.
    from llmft.data.sets import one_epoch
    from llmft.data.shape.prompts import Prompts
    from llmft.data.shards.prepared import write_shards
    from llmft.dry_run.preflight import DryRun
    from llmft.storage.folders import storage_errors

    destination = empty_destination(arguments.out)
    job = DryRun(config)
    if isinstance(job.keys, Prompts):
        raise ConfigError("objective.name: its scorers read the rows' columns, which shards lack; train on the rows.")
    data, tokenizer, kind = job.datasets["train_loader"], job.tokenizer, job.kind
    settings = config.train_loader.dataset
    examples = one_epoch(data, config.seed if settings.shuffle else None)
    destination.discard_draft()
    try:
        with storage_errors(RunError, f"cannot write {destination}", "mend that, empty it and run the command again"):
            draft = destination.draft()
            count = write_shards(
                examples, lambda: data.summary, tokenizer, kind, job.keys, settings.target_responses, draft, shard_bytes
            )
            destination.commit("index.json")
    finally:
        destination.discard_draft()
    key = "remote" if arguments.out.startswith("s3://") else "local"
    print(f"Wrote {count:,} examples to {destination}. To train on them, name it in train_loader.dataset.{key}.")
    return 0
