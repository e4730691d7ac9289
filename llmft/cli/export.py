"""Turn a checkpoint into a Hugging Face folder, in one CPU process."""

import argparse
import typing
from pathlib import Path

from llmft.config.schema import ExportDtype
from llmft.config.validate import check_location
from llmft.runtime import ConfigError
from llmft.runtime.console import quieten_libraries

_SOURCE = "RUN_OR_CHECKPOINT"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar=_SOURCE, help="a checkpoint, or a run's folder for its newest or best one")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument("--dtype", choices=typing.get_args(ExportDtype), default="auto", help="default: the run's")
    parser.add_argument("--max-shard-size", metavar="GB", type=float, default=2, help="bounds memory too (default: 2)")
    parser.add_argument("--merge-adapter", action=argparse.BooleanOptionalAction, help="default: as the run says")
    parser.add_argument("--base", metavar="MODEL", help="where the model that the run started from is, if it has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brought")


def run(arguments: argparse.Namespace) -> int:
    check_location(arguments.source, _SOURCE)
    check_location(arguments.out, "--out")
    if not 0 < arguments.max_shard_size < 1e6:
        raise ConfigError(f"--max-shard-size: {arguments.max_shard_size} is not valid; use gigabytes, such as 2.")
    # Imported only now, so that `llmft --help` answers at once.
    from llmft.export.folder import ExportFolder
    from llmft.export.from_checkpoint import export_checkpoint
    from llmft.model.loading.source_files import named_dtype
    from llmft.run.result import result_checkpoint

    quieten_libraries()
    destination = ExportFolder(empty_destination(arguments.out))
    checkpoint = result_checkpoint(arguments.source, _SOURCE)
    dtype = None if arguments.dtype == "auto" else named_dtype(arguments.dtype)
    shard_bytes = int(arguments.max_shard_size * 1e9)
    export_checkpoint(
        checkpoint,
        destination,
        dtype,
        arguments.trust_remote_code,
        shard_bytes,
        arguments.merge_adapter,
        arguments.base,
    )
    print(f"Exported {checkpoint} to {destination}")
    return 0


def empty_destination(out: str) -> typing.Any:
    from llmft.storage import open_storage
    from llmft.storage.folders import SharedFolder, storage_errors

    destination = open_storage(out) if out.startswith("s3://") else SharedFolder(Path(out))
    with storage_errors(ConfigError, f"--out: cannot use {destination}", "name a new or empty folder"):
        is_taken = bool(destination.names())
    if is_taken:
        raise ConfigError(f"--out: the files in {destination} would be lost; name a new or empty folder.")
    return destination
