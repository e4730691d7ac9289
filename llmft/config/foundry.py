"""Reads llm-foundry's fine-tuning configs: says what has no effect or another default, and refuses what we lack."""

import os
import re
from typing import Any

from llmft.runtime import ConfigError, listed

Values = dict[str, Any]

# They tune speed, memory, the console or what is reported there.
_NO_EFFECT = {
    "": "console_log_interval cuda_load_lazy device_eval_batch_size expandable_segments log_config log_to_console "
    "max_split_size_mb progress_bar python_log_level save_filename save_latest_filename save_overwrite "
    "save_weights_only",
    "model": "attn_implementation init_device use_auth_token use_flash_attention_2 use_train_metrics",
    "fsdp_config": "activation_checkpointing_reentrant backward_prefetch backward_prefetch_limit forward_prefetch "
    "forward_prefetch_limit limit_all_gathers mixed_precision state_dict_type sync_module_states use_orig_params "
    "verbose",
    "callbacks": "memory_monitor memory_snapshot nan_monitor oom_observer optimizer_monitor scheduled_gc",
    "speed_monitor": "gpu_flops_available",
    "mlflow": "flush_interval model_registry_prefix model_registry_uri",
    "wandb": "log_artifacts",
    "loader": "persistent_workers pin_memory prefetch_factor timeout",
    "dataset": "allow_pad_trimming batching_method decoder_only_format download_retry download_timeout keep_zip "
    "num_canonical_nodes partition_algo predownload safe_load shuffle_algo shuffle_block_size shuffle_seed "
    "validate_hash",
}
# Key: the feature, and the values that do without it.
_LACKING: dict[str, dict[str, tuple[str, list[Any]]]] = {
    "": {
        "icl_tasks": ("in-context evaluation", []),
        "eval_gauntlet": ("in-context evaluation", []),
        "eval_subset_num_batches": ("evaluating on part of the data", [-1]),
        "train_subset_num_batches": ("training on part of each epoch", [-1]),
        "profiler": ("Composer's profiler", []),
        "tp_config": ("tensor parallelism", []),
    },
    "model": {
        "adapt_vocab_for_denoising": ("denoising", [False]),
        "load_in_8bit": ("8-bit weights", [False]),
        "z_loss": ("the z-loss", [0]),
    },
    "dataset": {"epoch_size": ("a set size of an epoch", []), "target_prompts": ("training on prompts", ["none"])},
}
_OTHER_MEANING = {
    "packing_ratio": "llmft packs by itself and drops no example, but global_train_batch_size counts examples, "
    "not packed rows",
    "eos_token_id": "documents that were joined in one row attend to each other",
    "bos_token_id": "documents that were joined in one row attend to each other",
}


def is_from_foundry(values: Values) -> bool:
    """Its loaders must have a name, and ours have none."""
    return isinstance(values.get("train_loader"), dict) and "name" in values["train_loader"]


def adopt(values: Values) -> list[str]:
    """Rewrites `values` in place with llmft's keys. Returns what to tell the user."""
    adoption = _Adoption(values)
    adoption.run()
    unused = [f"These keys of llm-foundry's have no effect here: {', '.join(adoption.unused)}."]
    return unused * bool(adoption.unused) + adoption.notices


class _Adoption:
    def __init__(self, values: Values):
        self._values = values
        self.unused: list[str] = []
        self.notices: list[str] = []

    def run(self) -> None:
        values = self._values
        self._sift(values, "", "")
        for name in ("model", "fsdp_config", "callbacks"):
            self._sift(_section(values, name), name, f"{name}.")
        for key, name in (("callbacks", "speed_monitor"), ("loggers", "mlflow"), ("loggers", "wandb")):
            self._sift(_section(_section(values, key), name), name, f"{key}.{name}.")
        self._model(_section(values, "model"))
        if _section(values, "train_loader").pop("label", None):
            self.unused.append("train_loader.label")
        if not values.get("eval_loader") and isinstance(values.get("eval_loaders"), list):
            values["eval_loader"] = values.pop("eval_loaders")
        sets = values["eval_loader"] if isinstance(values.get("eval_loader"), list) else []
        loaders = values | {f"eval_loader[{number}]": each for number, each in enumerate(sets)}
        for key in filter(lambda key: key.startswith(("train_loader", "eval_loader")), loaders):
            self._loader(_section(loaders, key), key)
        if _section(values, "fsdp_config").pop("cpu_offload", False):
            values["fsdp_config"].setdefault("offload", "cpu")
        self._times()
        self._saving()

    def _sift(self, section: Values, kind: str, prefix: str) -> None:
        for name in list(section):
            if name in _NO_EFFECT.get(kind, "").split():
                self.unused.append(prefix + name)
                del section[name]
            elif name in _LACKING.get(kind, {}):
                feature, harmless = _LACKING[kind][name]
                if section.pop(name) not in (None, *harmless):
                    raise _lacking(prefix + name, feature, "remove the key")

    def _model(self, model: Values) -> None:
        if model.get("name") == "mpt_causal_lm":
            raise _lacking("model.name", "llm-foundry's own MPT", "name a Hugging Face model with hf_causal_lm")
        if "trust_remote_code" not in model:
            self.notices.append("model.trust_remote_code is false here by default, and true in llm-foundry.")

    def _loader(self, loader: Values, key: str) -> None:
        if (name := loader.pop("name", None)) not in (None, "finetuning", "text"):
            raise _lacking(f"{key}.name", f"the loader {name}", "use finetuning or text")
        self._sift(loader, "loader", f"{key}.")
        self._sift(dataset := _section(loader, "dataset"), "dataset", f"{key}.dataset.")
        for own in [name for name in dataset if name in _OTHER_MEANING]:
            if dataset.pop(own) is not None:
                self.notices.append(f"{key}.dataset.{own} has no effect here: {_OTHER_MEANING[own]}.")
        if (limit := dataset.pop("max_seq_len", None)) and self._values.setdefault("max_seq_len", limit) != limit:
            raise _lacking(f"{key}.dataset.max_seq_len", "a length of its own", "set it to ${max_seq_len}")
        if name == "finetuning" and "target_responses" not in dataset:
            self.notices.append(f"{key}.dataset.target_responses is all here by default, and last in llm-foundry.")

    def _times(self) -> None:
        values = self._values
        for key in ("max_duration", "eval_interval", "save_interval"):
            if type(values.get(key)) is int:
                values[key] = f"{values[key]}ep"
        holdout = _section(values["train_loader"], "dataset").get("holdout")
        if not (values.get("eval_loader") or values.get("eval_tasks") or holdout):
            self.unused += [key for key in ("eval_interval", "eval_first") if values.pop(key, None)]

    def _saving(self) -> None:
        values = self._values
        name = values["run_name"] = values.get("run_name") or os.environ.get("RUN_NAME") or "llm"
        if not values.get("save_folder"):
            values["save_folder"] = f"runs/{name}"
            self.notices.append(f"There is no save_folder, so the results go to {values['save_folder']}.")
        values["save_folder"] = str(values["save_folder"]).replace("{run_name}", str(name))
        if field := re.search(r"\{\w+\}", values["save_folder"]):
            raise _lacking("save_folder", field[0], "write the name out")
        differing = {"autoresume": "true", "save_interval": "500ba", "save_num_checkpoints_to_keep": "2"}
        if unset := [f"{key} is {value}" for key, value in differing.items() if key not in values]:
            self.notices.append(f"By default, unlike in llm-foundry, {listed(unset, 'and')}.")
        if "hf_checkpointer" in _section(values, "callbacks"):
            self._export(values["callbacks"].pop("hf_checkpointer") or {})

    def _export(self, checkpointer: Values) -> None:
        if checkpointer.get("mlflow_registered_model_name"):
            key = "callbacks.hf_checkpointer.mlflow_registered_model_name"
            raise _lacking(key, "registering a model", "remove the key")
        self._values.setdefault("export", {})
        _section(self._values, "export").setdefault("dtype", checkpointer.get("precision", "float32"))
        self.notices.append(
            f"Of callbacks.hf_checkpointer only precision counts: the model goes to {self._values['save_folder']}/hf "
            "at the end, and `llmft export` converts any checkpoint."
        )


def _section(values: Values, name: str) -> Values:
    """Anything but a section is left for the schema to refuse."""
    return values[name] if isinstance(values.get(name), dict) else {}


def _lacking(key: str, feature: str, fix: str) -> ConfigError:
    return ConfigError(f"{key}: llmft does not support {feature}; {fix}.")
