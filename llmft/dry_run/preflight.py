"""What `train` would refuse in a config on any hardware, found without weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from llmft.config import Config
from llmft.config.duration import Duration
from llmft.data.kinds import Kind
from llmft.data.sets import Data, steps_of
from llmft.data.steps.mixture import Mixture
from llmft.data.tokenize.loading import borrowed_token_ids
from llmft.model.loading.weights import empty_model
from llmft.model.lora.adapter import add_adapter
from llmft.optim.optimizers import check_optimizer
from llmft.optim.schedules import build_schedule, require_warmup_to_end
from llmft.optim.streamed import require_row_by_row
from llmft.run.folder import RunFolder
from llmft.runtime.console import muted
from llmft.sharding.blocks import blocks_of_classes
from llmft.training import extensions
from llmft.training.callbacks.samples import build_samples


def check_as_training_would(
    config: Config, architecture: Any, kind: Kind, tokenizer: Any, datasets: Mapping[str, Data]
) -> None:
    extensions.check_extensions(config, own_too=True)
    extensions.build_algorithms(config)
    optimizer = check_optimizer(config.optimizer)
    if config.fsdp_config.offload == "nvme":
        require_row_by_row(optimizer)

    steps = {key: steps_of(config, dataset, key, architecture) for key, dataset in datasets.items()}
    count, duration = steps["train_loader"].count, Duration.parse(config.max_duration)
    assert duration is not None
    build_schedule(config.scheduler, count(duration), count)
    require_warmup_to_end(config.scheduler, count(duration), count)
    # Prompts from the data cannot be wrong, and would need the shards open.
    takes_prompts = config.samples is not None and isinstance(config.samples.prompts, int)
    if not (
        takes_prompts
        and tokenizer
        and kind is not Kind.MASKED
        and any(isinstance(data, Mixture) for data in datasets.values())
    ):
        build_samples(config, kind, tokenizer, steps, RunFolder(config.save_folder))

    if config.model.peft_config is not None or config.fsdp_config.wrap != "auto":
        with muted("transformers"):
            model = empty_model(copy.deepcopy(architecture), kind, config.model.trust_remote_code)
        if config.model.peft_config is not None:
            add_adapter(model, config.model, kind, torch.float32, torch.device("meta"), borrowed_token_ids(tokenizer))
        if config.fsdp_config.wrap != "auto":
            blocks_of_classes(model, config.fsdp_config.wrap)
