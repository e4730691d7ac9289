"""A config's data, and what `train` would refuse in it on any hardware, found without weights."""

import torch

from llmft.config import Config
from llmft.config.optimizer import FROZEN, GROUPS
from llmft.config.units import Duration
from llmft.data.sets import build_datasets
from llmft.data.tokenize.loading import load_tokenizer
from llmft.optim.groups import describe_groups
from llmft.optim.optimizers import check_optimizer, require_a_rate
from llmft.optim.schedules import build_schedule, require_warmup_to_end
from llmft.optim.streamed import require_row_by_row
from llmft.run.first_adapter import find_first_adapter, take_adapter_as_model
from llmft.run.folder import RunFolder
from llmft.runtime.console import quieten_libraries
from llmft.sharding.blocks import blocks_of_classes
from llmft.training import extensions
from llmft.training.blueprint import Blueprint
from llmft.training.callbacks.samples import Samples


class DryRun(Blueprint):
    def __init__(self, config: Config):
        quieten_libraries()
        for notice in config.notices:
            print(notice)
        take_adapter_as_model(config)
        find_first_adapter(config)
        super().__init__(config)
        self.tokenizer = load_tokenizer(config, kind=self.kind)
        self.datasets = build_datasets(config, lambda loader, key: self.read_dataset(loader, key, self.tokenizer))
        self.steps = self.steps_of(self.datasets)

    def check_as_training_would(self) -> None:
        config = self.config
        extensions.check_extensions(config, own_too=True)
        extensions.build_algorithms(config)
        optimizer = check_optimizer(config.optimizer)
        require_a_rate(config.optimizer)
        if config.fsdp_config.offload == "nvme":
            require_row_by_row(optimizer)

        self.require_one_vocabulary(self.tokenizer)
        self.read_tasks(self.tokenizer)

        count, duration = self.steps["train_loader"].count, Duration.parse(config.max_duration)
        assert duration is not None
        build_schedule(config.scheduler, count(duration), count)
        require_warmup_to_end(config.scheduler, count(duration), count)
        if config.samples is not None:
            for dataset in self.datasets.values():
                dataset.open()
            Samples(config, self.kind, self.keys, self.tokenizer, self.steps, RunFolder(config.save_folder))

        picks_weights = config.optimizer.arguments.keys() & {FROZEN, GROUPS}
        if config.model.peft_config is not None or config.fsdp_config.wrap != "auto" or picks_weights:
            model = self.empty_model(config.model, torch.float32, self.tokenizer)
            describe_groups(model, config.optimizer)
            if config.fsdp_config.wrap != "auto":
                blocks_of_classes(model, config.fsdp_config.wrap)
