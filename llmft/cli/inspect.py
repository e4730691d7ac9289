"""Show what a config trains on, without loading weights."""

import argparse
import contextlib
import io
import json
import sys
from typing import Any

from llmft.cli.train import add_config_arguments
from llmft.config import Config, load_config
from llmft.runtime.errors import ConfigError
from llmft.training.main import quieten_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--limit", metavar="N", type=int, default=3, help="examples to show (default: 3)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.limit < 0:
        raise ConfigError(f"--limit {arguments.limit}: use a number from 0.")
    config = load_config(arguments.config, arguments.overrides)
    # Imported only now, so that a wrong config fails at once.
    from llmft.data.sets import masking_of
    from llmft.dry_run import preview

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        data, tokenizer, kind = read_data(config, checks_training=True)
        dataset = preview.sampled(data)
    examples = preview.first_examples(dataset, arguments.limit, masking_of(config, "train_loader", tokenizer, kind))
    if arguments.json:
        print(json.dumps(preview.as_json(dataset, examples, kind)))
    else:
        preview.show(dataset, examples, kind, tokenizer)
    return 0


def read_data(config: Config, checks_training: bool = False) -> tuple[Any, Any, Any]:
    """The training set, the tokenizer and the model's kind."""
    from llmft.data.sets import build_datasets, read_dataset
    from llmft.data.tokenize.loading import load_tokenizer
    from llmft.model.kinds import model_class
    from llmft.model.loading.architecture import load_architecture, resolve_max_seq_len

    quieten_libraries()
    for notice in config.notices:
        print(notice)
    architecture = load_architecture(config.model)
    kind = model_class(config.model, architecture).kind
    config.max_seq_len = resolve_max_seq_len(architecture, config.max_seq_len, kind)
    tokenizer = load_tokenizer(config)
    datasets = build_datasets(
        config, lambda loader, key: read_dataset(config, loader, key, tokenizer, architecture, kind)
    )
    if checks_training:
        from llmft.dry_run.preflight import check_as_training_would

        check_as_training_would(config, architecture, kind, tokenizer, datasets)
    return datasets["train_loader"], tokenizer, kind
