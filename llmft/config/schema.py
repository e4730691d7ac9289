"""Every key of a config, with its type and default."""

import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from llmft.config.interpolation import Place, Reference
from llmft.config.types import (
    Component,
    Count,
    FileLabel,
    Holdout,
    Interval,
    KeepCount,
    Label,
    Margin,
    Natural,
    Repository,
    RunLength,
    SaveInterval,
    Seed,
    SequenceLength,
    Share,
    Size,
    Text,
    Token,
    Weight,
)

OWN_TEMPLATE, SUPERVISED = "chatml", "sft"
JSON_SCHEMA = Path(__file__).with_suffix(".json")
"""For editors. scripts/write_schema.py makes it from this file."""

Auto = Literal["auto"]
ShardingStrategy = Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"]
ExportDtype = Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"]
Column = Literal[
    "text",
    "prompt",
    "response",
    "completion",
    "instruction",
    "input",
    "context",
    "history",
    "output",
    "system",
    "messages",
    "conversations",
    "tools",
    "input_ids",
    "labels",
    "chosen",
    "rejected",
    "margin",
    "label",
    "text_pair",
]
USUAL_RATES = dict.fromkeys(["dpo", "kto", "orpo", "simpo", "distill", "grpo"], 1e-6) | {
    "reward": 1e-4,
    "classify": 2e-5,
}
"""By objective, for a built-in optimizer whose `lr` is not set."""


@dataclass(kw_only=True)
class ModelConfig:
    name: Text = "auto"
    pretrained_model_name_or_path: Text
    revision: Text | None = None
    pretrained: bool = True
    config_overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    allow_unused_weights: bool = False
    pretrained_lora_id_or_path: Text | None = None
    peft_config: dict[str, Any] | None = None
    quantization: Literal["nf4"] | None = None

    def __post_init__(self) -> None:
        self.pretrained_model_name_or_path = os.path.expanduser(self.pretrained_model_name_or_path)
        if self.pretrained_lora_id_or_path is not None:
            self.pretrained_lora_id_or_path = os.path.expanduser(self.pretrained_lora_id_or_path)


@dataclass(kw_only=True)
class TokenizerConfig:
    name: Text | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    add_tokens: list[Token] = field(default_factory=list)
    chat_template: Text = "auto"
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name = self.name and os.path.expanduser(self.name)

    @property
    def lender(self) -> str | None:
        """The tokenizer whose chat template is borrowed."""
        is_name = self.chat_template not in ("auto", "none", OWN_TEMPLATE) and not self.chat_template.endswith(".jinja")
        return self.chat_template if is_name else None


@dataclass(kw_only=True)
class SourceConfig:
    path: Text | None = None
    hf_name: Text | None = None
    hf_kwargs: dict[str, Any] = field(default_factory=dict)
    split: Text | None = None
    local: Text | None = None
    remote: Text | None = None
    cache_limit: Size | None = None
    encoding: Text | None = None
    columns: dict[Column, Text] = field(default_factory=dict)
    ignore_columns: list[Text] = field(default_factory=list)
    preprocessing_fn: Text | None = None


@dataclass(kw_only=True)
class StreamConfig(SourceConfig):
    proportion: Weight | None = None
    repeat: Weight | None = None
    choose: Count | None = None


@dataclass(kw_only=True)
class DatasetConfig(SourceConfig):
    streams: dict[str, StreamConfig] | None = None
    shuffle: bool = True
    holdout: Holdout = 0
    target_responses: Literal["all", "last"] = "all"
    whole_chats: bool = False
    special_tokens: Literal["text", "tokens"] | None = None
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    bad_rows: Literal["error", "skip"] = "error"
    mlm_probability: Share | None = None

    def of_stream(self, name: str) -> "DatasetConfig":
        """What the stream does not set is as here."""
        assert self.streams is not None
        own = {entry.name: getattr(self.streams[name], entry.name) for entry in fields(SourceConfig)}
        return replace(self, streams=None, **{key: value for key, value in own.items() if value})


@dataclass(kw_only=True)
class LoaderConfig:
    dataset: DatasetConfig
    drop_last: bool = False
    num_workers: Auto | Natural = "auto"
    label: Label | None = None


@dataclass(kw_only=True)
class TaskConfig:
    label: FileLabel
    dataset: DatasetConfig
    scorers: list[Text]
    max_new_tokens: Count = 256
    limit: Count | None = None


@dataclass(kw_only=True)
class FSDPConfig:
    sharding_strategy: Auto | ShardingStrategy = "auto"
    activation_checkpointing: Auto | bool = "auto"
    activation_cpu_offload: bool = False
    offload: Literal["none", "cpu", "nvme"] = "none"
    offload_path: Text | None = None
    wrap: Auto | list[Text] = "auto"

    def __post_init__(self) -> None:
        self.offload_path = self.offload_path and os.path.expanduser(self.offload_path)


@dataclass(kw_only=True)
class ParallelismConfig:
    context: Count = 1


@dataclass(kw_only=True)
class ExportConfig:
    dtype: ExportDtype = "auto"
    merge_adapter: bool = True
    push_to_hub: Repository | None = None
    public: bool = False


@dataclass(kw_only=True)
class SamplesConfig:
    prompts: Count | list[Text] = 3
    max_new_tokens: Count = 64


@dataclass(kw_only=True)
class EarlyStoppingConfig:
    patience: Count = 3
    min_delta: Margin = 0


@dataclass(kw_only=True)
class TrainingConfig:
    variables: dict[str, Any] = field(default_factory=dict)
    run_name: Text | None = None
    seed: Seed = 17
    max_seq_len: SequenceLength | None = None
    max_duration: RunLength = "1ep"
    global_train_batch_size: Count = 64
    device_train_microbatch_size: Auto | Count = "auto"
    device_train_microbatch_tokens: Auto | Count = "auto"
    max_device_memory: Size | None = None
    precision: Literal["auto", "fp32", "amp_bf16", "amp_fp16", "amp_fp8"] = "auto"
    compile: Auto | bool = "auto"
    packing: Auto | bool = "auto"
    share_prefix: Auto | bool = "auto"
    fused_loss: Auto | bool = "auto"
    dist_timeout: Count = 600

    model: ModelConfig
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    objective: Component = field(default_factory=lambda: Component(SUPERVISED))

    train_loader: LoaderConfig
    eval_loader: LoaderConfig | list[LoaderConfig] | None = None
    eval_tasks: list[TaskConfig] = field(default_factory=list)
    eval_interval: Interval = "1ep"
    eval_first: bool = False
    samples: SamplesConfig | None = None

    optimizer: Component = field(default_factory=lambda: Component("adamw", {"lr": 2e-5, "weight_decay": 0}))
    scheduler: Component = field(default_factory=lambda: Component("cosine_with_warmup", {"t_warmup": "0.03dur"}))
    algorithms: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    callbacks: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    loggers: dict[str, dict[str, Any] | None] = field(default_factory=dict)

    fsdp_config: FSDPConfig = field(default_factory=FSDPConfig)
    parallelism: ParallelismConfig = field(default_factory=ParallelismConfig)
    export: ExportConfig | None = field(default_factory=ExportConfig)


@dataclass(kw_only=True)
class SavingConfig:
    save_folder: Text
    save_interval: SaveInterval = "500ba"
    save_num_checkpoints_to_keep: KeepCount = 2
    autoresume: bool = True
    resume_on_changed_data: bool = False
    load_path: Text | None = None
    load_weights_only: bool = False
    keep_best: bool | None = None
    early_stopping: EarlyStoppingConfig | None = None
    monitor: Text | None = None

    @property
    def keeps_best(self) -> bool:
        return bool(self.keep_best or self.early_stopping)


@dataclass(kw_only=True)
class Config(SavingConfig, TrainingConfig):
    def __post_init__(self) -> None:
        self.run_name = self.run_name or Path(self.save_folder).resolve().name
        # These are no keys.
        self.notices: list[str] = []
        """What loading has to tell about the file."""
        self.references: dict[Place, Reference] = {}
        self.commits: dict[str, str] = {}
        """Of each hub repository that the run reads, by its name."""
        self.first_adapter: Path | None = None
        """The files of `model.pretrained_lora_id_or_path`, on this machine."""

    @property
    def has_training_data(self) -> bool:
        """Only `llmft eval` does without."""
        return self.train_loader != LoaderConfig(dataset=DatasetConfig())

    def loaders(self) -> dict[str, LoaderConfig]:
        """The loaders that are set, by their keys. One of several has its label in its key."""
        sets = self.eval_loader if isinstance(self.eval_loader, list) else list(filter(None, [self.eval_loader]))
        return ({"train_loader": self.train_loader} if self.has_training_data else {}) | {
            f"eval_loader[{each.label}]" if sets[1:] else "eval_loader": each for each in sets
        }

    def tasks(self) -> dict[str, TaskConfig]:
        return {f"eval_tasks[{task.label}]": task for task in self.eval_tasks}

    def evaluations(self) -> dict[str, str | None]:
        """The label of each set and each task, by its key."""
        held_out = {"eval_loader": None} if self.train_loader.dataset.holdout else {}
        sets = {key: loader.label for key, loader in self.loaders().items() if key != "train_loader"}
        return held_out | sets | {key: task.label for key, task in self.tasks().items()}
