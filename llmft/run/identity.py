"""What decides a run's result, in a form that tells what has changed since a checkpoint."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmft.config import Config
from llmft.config.dump import by_label, dump_config, flattened
from llmft.config.schema import SUPERVISED
from llmft.kinds import KINDS
from llmft.runtime import redacted
from llmft.runtime.redaction import REDACTED

# What a later start of the run takes over, and so never differs in.
TEMPLATE_DATE, COMMITS = "tokenizer.template_date", "commits"
FIRST_ADAPTER = "model.pretrained_lora_id_or_path"
# Compared by their content, so that files may move.
_DATASETS = ("train_loader.dataset", "eval_loader.dataset", "eval_tasks.dataset")
_FINGERPRINTED = ("model", FIRST_ADAPTER, "tokenizer", *_DATASETS)
_OTHER_MODELS = ("objective.reference", "objective.teacher")
# With any of these changed, the saved state or the data's position would mean something else.
_FIXED = (
    "model",
    "model.name",
    "tokenizer",
    "train_loader.dataset",
    "train_loader.dataset.shuffle",
    "train_loader.dataset.mlm_probability",
    "train_loader.drop_last",
    "global_train_batch_size",
    "seed",
    "objective.name",
    "optimizer.name",
    "optimizer.disable_grad",
    FIRST_ADAPTER,
)
_FIXED_SECTIONS = ("model.peft_config", "model.quantization")
# These change the speed, a name or how often the run saves, and never the result.
_NEUTRAL = (
    "autoresume",
    "callbacks.lr_monitor",
    "callbacks.runtime_estimator",
    "callbacks.speed_monitor",
    "callbacks.system_metrics_monitor",
    "compile",
    "device_train_microbatch_size",
    "device_train_microbatch_tokens",
    "dist_timeout",
    "eval_loader.label",
    "eval_loader.num_workers",
    "export.public",
    "export.push_to_hub",
    "fsdp_config",
    "fused_loss",
    "loggers",
    "max_device_memory",
    "packing",
    "parallelism",
    "resume_on_changed_data",
    "run_name",
    "samples",
    "save_folder",
    "save_interval",
    "save_num_checkpoints_to_keep",
    "share_prefix",
    "train_loader.num_workers",
    "variables",
)
_LEAVE_THE_WEIGHTS = (
    "early_stopping",
    "eval_first",
    "eval_interval",
    "eval_loader",
    "eval_tasks",
    "export",
    "keep_best",
    "max_duration",
    "monitor",
)
_LEFT_OUT = re.compile(rf"{REDACTED}|(?<!\\)\$\{{.*\}}")

Identity = dict[str, Any]


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        if _without_label(self.key) in _FINGERPRINTED + _OTHER_MODELS:
            return f"{self.key} (other content)"
        shown = redacted([self.before, self.now])
        before, now = ("unset" if value is None else json.dumps(value).strip('"') for value in shown)
        return f"{self.key} (was {before}, is {now})"

    @property
    def forbids_resuming(self) -> bool:
        return _is_fixed(self.key)

    def is_under(self, *sections: str) -> bool:
        return _is_under(self.key, sections)

    @property
    def affects_the_weights(self) -> bool:
        return not _is_under(self.key, _LEAVE_THE_WEIGHTS)


def run_identity(config: Config, fingerprints: Mapping[str, Any]) -> Identity:
    """JSON values by dotted keys. `fingerprints` are those of the model, the tokenizer and each dataset."""
    settings = {
        key: value
        for key, value in flattened(by_label(dump_config(config, keeps_settings=True)))
        if _is_fixed(key) or not _is_under(key, (*_FINGERPRINTED, "max_seq_len", *_NEUTRAL))
    }
    # Another kind has other examples.
    if config.model.name in KINDS:
        settings["model.name"] = "auto"
    # Stored runs name none.
    if config.objective.name == SUPERVISED:
        del settings["objective.name"]
    return json.loads(json.dumps(settings | dict(fingerprints), default=str))


def changes(before: Identity, now: Identity) -> list[Change]:
    """A `load_path` that has been taken out is none: it has done its work."""
    keys = [key for key in now | before if key != COMMITS and (now.get("load_path") or not key.startswith("load_"))]
    return [Change(key, before.get(key), now.get(key)) for key in keys if not _is_same(before.get(key), now.get(key))]


def _is_same(before: Any, now: Any) -> bool:
    """What is left out of one as a secret may be anything in the other."""
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(_is_same(before[key], now[key]) for key in now)
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_is_same, before, now))
    if before == now or before is None or now is None:
        return before == now
    pairs = (str(before), str(now)), (str(now), str(before))
    return any(
        len(parts := _LEFT_OUT.split(one)) > 1 and re.fullmatch(".*".join(map(re.escape, parts)), other, re.DOTALL)
        for one, other in pairs
    )


def _is_fixed(key: str) -> bool:
    return key in _FIXED or _is_under(key, _FIXED_SECTIONS)


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    spellings = f"{key}.", f"{_without_label(key)}."
    return any(spelling.startswith(f"{section}.") for section in sections for spelling in spellings)


def _without_label(key: str) -> str:
    return re.sub(r"\[.*\]", "", key)
