"""Turn a run into a Hugging Face folder or a GGUF file, or upload it, in one CPU process."""

import argparse
import shlex
import typing
from pathlib import Path

from llmft.config import checked
from llmft.config.schema import ExportDtype
from llmft.config.types import Repository
from llmft.config.validate import check_location
from llmft.runtime import ConfigError
from llmft.runtime.console import quieten_libraries

_SOURCE, _SHARD_GB = "RUN_OR_CHECKPOINT", 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar=_SOURCE, help="a checkpoint, or a run's folder for its newest or best one")
    parser.add_argument("--out", metavar="DIR_OR_FILE", help="a new or empty folder, or a new FILE.gguf")
    parser.add_argument("--quantize", metavar="TYPE", help="a GGUF file's type, such as q4_k_m or q8_0")
    parser.add_argument("--llama-cpp", metavar="DIR", type=Path, help="llama.cpp's source (default: look on PATH)")
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload to this repository of the Hugging Face hub")
    parser.add_argument("--public", action="store_true", help="make the repository public")
    parser.add_argument("--dtype", choices=typing.get_args(ExportDtype), default="auto", help="default: the run's")
    parser.add_argument(
        "--max-shard-size", metavar="GB", type=float, default=_SHARD_GB, help="bounds memory too (default: 2)"
    )
    parser.add_argument("--merge-adapter", action=argparse.BooleanOptionalAction, help="default: as the run says")
    parser.add_argument("--base", metavar="MODEL", help="where the model that the run started from is, if it has moved")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brought")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    # Imported only now, so that `llmft --help` answers at once.
    from llmft.export.folder import ExportFolder
    from llmft.publish.gguf import MODELFILE, GgufWriter
    from llmft.publish.hub import HubRepository, uploadable
    from llmft.run.result import on_this_machine

    quieten_libraries()
    out = arguments.out
    gguf = GgufWriter(Path(out).expanduser(), arguments.quantize, arguments.llama_cpp) if _is_gguf(out) else None
    destination = ExportFolder(empty_destination(out)) if out and not gguf else None
    folder = _exported(arguments, destination, merges=True if gguf else arguments.merge_adapter)
    hub = HubRepository(arguments.push, arguments.public, "--push", "--public") if arguments.push else None
    if gguf:
        gguf.write(on_this_machine(folder.storage), arguments.trust_remote_code)
        print(f"Wrote {out}, and for Ollama {gguf.files[MODELFILE]}")
    if hub:
        uploads = [["hf", "upload", arguments.push, str(file)] for file in gguf.files.values()] if gguf else []
        retry = " && ".join(map(shlex.join, uploads or [_pushing_again(arguments)]))
        hub.push(gguf.files if gguf else uploadable(folder), retry)
    return 0


def _pushing_again(arguments: argparse.Namespace) -> list[str]:
    """Without `--out`, the export is made anew, so it needs the same options."""
    options = {
        f"--dtype={arguments.dtype}": arguments.dtype != "auto",
        f"--max-shard-size={arguments.max_shard_size}": arguments.max_shard_size != _SHARD_GB,
        "--merge-adapter" if arguments.merge_adapter else "--no-merge-adapter": arguments.merge_adapter is not None,
        f"--base={arguments.base}": arguments.base is not None,
        "--trust-remote-code": arguments.trust_remote_code,
    }
    source = [arguments.out] if arguments.out else [arguments.source, *filter(options.get, options)]
    return ["llmft", "export", *source, "--push", arguments.push, *["--public"] * arguments.public]


def _check(arguments: argparse.Namespace) -> None:
    check_location(arguments.source, _SOURCE)
    check_location(arguments.out or "", "--out")
    checked(arguments.push, Repository | None, "--push")
    if not 0 < arguments.max_shard_size < 1e6:
        raise ConfigError(f"--max-shard-size: {arguments.max_shard_size} is not valid; use gigabytes, such as 2.")
    if not arguments.out and not arguments.push:
        raise ConfigError("--out: missing; add --out DIR, --out FILE.gguf or --push OWNER/NAME.")
    if arguments.public and not arguments.push:
        raise ConfigError("--public: nothing is uploaded; add --push OWNER/NAME, or leave the option out.")
    if not _is_gguf(arguments.out) and (arguments.quantize or arguments.llama_cpp):
        raise ConfigError(
            f"--{'quantize' if arguments.quantize else 'llama-cpp'}: it is for GGUF; add --out FILE.gguf."
        )
    if _is_gguf(arguments.out) and (arguments.merge_adapter is False or "://" in arguments.out):
        raise ConfigError(
            "--out: a GGUF file is local and holds a whole model; name a path, without --no-merge-adapter."
        )


def _is_gguf(out: str | None) -> bool:
    return (out or "").lower().endswith(".gguf")


def _exported(arguments: argparse.Namespace, destination: typing.Any, merges: bool | None) -> typing.Any:
    """Without a `destination`, an export that is there already will do, unless an option asks for another."""
    from llmft.export.from_checkpoint import export_checkpoint
    from llmft.model.loading.source_files import named_dtype
    from llmft.run.result import existing_export, result_checkpoint, scratch_export

    is_plain = arguments.dtype == "auto" and arguments.base is None and arguments.max_shard_size == _SHARD_GB
    if destination is None and is_plain and (found := existing_export(arguments.source, _SOURCE, merges)):
        return found
    checkpoint, folder = result_checkpoint(arguments.source, _SOURCE), destination or scratch_export()
    dtype = None if arguments.dtype == "auto" else named_dtype(arguments.dtype)
    shard_bytes = int(arguments.max_shard_size * 1e9)
    export_checkpoint(checkpoint, folder, dtype, arguments.trust_remote_code, shard_bytes, merges, arguments.base)
    print(f"Exported {checkpoint}" + f" to {destination}" * (destination is not None))
    return folder


def empty_destination(out: str) -> typing.Any:
    from llmft.storage import open_storage
    from llmft.storage.folders import SharedFolder, storage_errors

    destination = open_storage(out) if out.startswith("s3://") else SharedFolder(Path(out))
    with storage_errors(ConfigError, f"--out: cannot use {destination}", "name a new or empty folder"):
        is_taken = bool(destination.names())
    if is_taken:
        raise ConfigError(f"--out: the files in {destination} would be lost; name a new or empty folder.")
    return destination
