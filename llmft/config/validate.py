"""Rules between keys."""

import os
import re

from llmft.config.adapter import check_adapter
from llmft.config.evaluation import check_evaluation
from llmft.config.optimizer import frozen_patterns, group_settings
from llmft.config.schema import Config, FSDPConfig
from llmft.config.sources import check_sources
from llmft.runtime import ConfigError
from llmft.runtime.redaction import is_secret


def validate(config: Config, trains: bool) -> None:
    _check_offload(config.fsdp_config)
    if config.parallelism.context > 1 and config.packing is False:
        raise ConfigError("parallelism.context: ranks can only share a packed row; set packing to auto.")
    check_adapter(config)
    frozen_patterns(config.optimizer)
    group_settings(config.optimizer)
    for key, loader in (({"train_loader": config.train_loader} if trains else {}) | config.loaders()).items():
        check_sources(loader.dataset, f"{key}.dataset")
    for name, value in config.tokenizer.kwargs.items():
        if name != "token" and is_secret(name, value):
            raise ConfigError(
                f"tokenizer.kwargs.{name}: transformers would copy this secret into the exported tokenizer; "
                "remove it, and set HF_TOKEN for a gated model."
            )
    if config.model.revision is not None and os.path.isdir(config.model.pretrained_model_name_or_path):
        raise ConfigError("model.revision: a local folder has no revisions; remove the key, or name a hub model.")
    check_location(config.save_folder, "save_folder")
    if config.load_path is not None:
        check_location(config.load_path, "load_path")
    elif config.load_weights_only:
        raise ConfigError("load_weights_only: there is nothing to load; set load_path, or remove load_weights_only.")
    if config.export is not None and config.export.public and config.export.push_to_hub is None:
        raise ConfigError("export.public: nothing is uploaded; set export.push_to_hub, or remove the key.")
    check_evaluation(config)


def check_location(location: str, key: str) -> None:
    # Not echoed: a URL may hold a password.
    if re.match(r"\w+://", location) and not re.fullmatch(r"s3://[\w.-]+(/.*)?", location):
        raise ConfigError(f"{key}: this kind of URL is not supported; name a local folder, or s3://BUCKET/PATH.")


def _check_offload(config: FSDPConfig) -> None:
    if config.offload == "nvme" and (config.offload_path is None or "://" in config.offload_path):
        raise ConfigError("fsdp_config.offload_path: offload=nvme needs one; name a folder on a fast local disk.")
    if config.offload != "nvme" and config.offload_path is not None:
        raise ConfigError("fsdp_config.offload_path: only offload=nvme keeps files; set that, or remove offload_path.")
    if config.activation_cpu_offload and config.activation_checkpointing is False:
        raise ConfigError(
            "fsdp_config.activation_cpu_offload: it offloads the inputs of recomputed blocks, and there are none; "
            "set fsdp_config.activation_checkpointing to auto."
        )
