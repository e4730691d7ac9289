"""Tells whether two runs start from the same model, wherever its files are kept."""

import hashlib
import json
from pathlib import Path

from transformers import PretrainedConfig

from llmft.config import ModelConfig
from llmft.model.loading.architecture import SOURCE_KEY
from llmft.model.loading.source_files import weight_files
from llmft.runtime.hub import loading_errors

_SAMPLES_A_FILE, _SAMPLE_BYTES = 256, 4096
_BOOKKEEPING = ("_commit_hash", "_name_or_path", "transformers_version")


def model_fingerprint(config: ModelConfig) -> str:
    """Of the config and of samples from the weights' files. It downloads those, but does not load them."""
    name = config.pretrained_model_name_or_path
    with loading_errors(SOURCE_KEY, name):
        stored, _ = PretrainedConfig.get_config_dict(name, revision=config.revision)
        settings = {key: value for key, value in stored.items() if key not in _BOOKKEEPING}
        digest = hashlib.sha256(json.dumps([settings, config.config_overrides], sort_keys=True, default=str).encode())
        for path in weight_files(config) if config.pretrained else []:
            digest.update(_samples(path))
    return digest.hexdigest()


def _samples(path: Path) -> bytes:
    size, samples = path.stat().st_size, []
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_A_FILE)):
            file.seek(start)
            samples.append(file.read(_SAMPLE_BYTES))
    return b"".join(samples)
