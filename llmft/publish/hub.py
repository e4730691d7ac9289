"""Uploads an export to the Hugging Face hub, in one commit."""

import fnmatch
import inspect
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from llmft.export.folder import CARD, ExportFolder, is_model_file
from llmft.export.model_files import CARRIED
from llmft.export.tokenizer_files import TOKENIZER_FILES
from llmft.runtime import ConfigError, RunError, compat, explained, listed, say

_OF_A_MODEL = (*CARRIED, *TOKENIZER_FILES, CARD.lower(), "*.model", "*.spm", "modeling_*.py", "configuration_*.py")


def uploadable(folder: ExportFolder) -> dict[str, Path]:
    """What llmft wrote, or without a record of that, what has the name of a model's file."""
    present = folder.storage.files()
    if (names := folder.written_files()) is None:
        names = {
            name
            for name in present
            if is_model_file(name) or any(fnmatch.fnmatch(name.lower(), each) for each in _OF_A_MODEL)
        }
        names = {name for name in names if ".kept" not in name}
    if others := sorted(name for name in present - names if not name.startswith(".")):
        say(f"Not uploaded: {listed(others, 'and')}")
    return {name: folder.storage.fetch(name) for name in names}


class HubRepository:
    """Making one creates it and checks the token, so that neither can fail after hours of work."""

    def __init__(self, name: str, is_public: bool, key: str, public_key: str):
        self._name, self._api = name, HfApi()
        if "write" not in inspect.signature(HfApi.auth_check).parameters:
            raise ConfigError(f"{key}: it needs a newer huggingface_hub; {compat.GET_CURRENT_STACK}.")
        fix = f"set HF_TOKEN to a token that may write to {name}, or run `hf auth login`"
        if get_token() is None:
            raise ConfigError(f"{key}: there is no token; {fix}.")
        with explained(f"{key}: cannot write to {name}", fix):
            self._api.whoami()
            self._url = self._api.create_repo(name, private=not is_public, exist_ok=True)
            self._api.auth_check(name, write=True)
            is_private = self._api.model_info(name).private
        if is_private == is_public:
            state, way = ("private", "remove") if is_private else ("public", "add")
            raise ConfigError(f"{key}: {name} is {state}; {way} {public_key}, change that on the hub, or name another.")

    def push(self, files: Mapping[str, Path], retry: str) -> None:
        """An earlier model's files go, or they would be loaded in place of these. `retry` is the command for that."""
        say(f"Uploading to {self._url}")
        with explained(f"nothing was pushed to {self._name}", f"to try again, run `{retry}`", kind=RunError):
            present = self._api.list_repo_files(self._name) if any(map(is_model_file, files)) else []
            stale = [CommitOperationDelete(name) for name in present if is_model_file(name) and name not in files]
            added = [CommitOperationAdd(name, path) for name, path in files.items()]
            self._api.create_commit(self._name, [*stale, *added], commit_message="Upload with llmft")
        say(f"Pushed to {self._url}")
