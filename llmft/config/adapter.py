"""The keys of `model.peft_config`, and what LoRA and quantization need of the other settings."""

from pathlib import Path
from typing import Annotated, Any, Literal

from llmft.config.convert import checked
from llmft.config.schema import Config
from llmft.config.types import Count, Natural, Rule, Text, Weight
from llmft.runtime import ConfigError, listed, nearest

KEY = "model.peft_config"

_Names = Annotated[list[Text], Rule("a list of module names", bool)]
# Those of peft's LoraConfig that leave the base as it is and add one low-rank product, which shards and merges.
TYPES = {
    "peft_type": Literal["LORA"],
    "task_type": Literal["CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS"],
    "r": Count,
    "lora_alpha": Weight,
    "lora_dropout": Annotated[float, Rule("a share from 0 to below 1", lambda share: 0 <= share < 1)],
    "target_modules": list[Text] | Text,
    **dict.fromkeys(["exclude_modules", "layers_pattern"], _Names | Text),
    **dict.fromkeys(["target_parameters", "modules_to_save"], list[Text]),
    "bias": Literal["none", "all", "lora_only"],
    **dict.fromkeys(["use_rslora", "use_dora", "fan_in_fan_out", "ensure_weight_tying"], bool),
    "init_lora_weights": bool | Literal["gaussian"],
    "layers_to_transform": int | Annotated[list[int], Rule("a list of layer numbers", bool)],
    "trainable_token_indices": list[Natural] | dict[str, list[Natural]],
    "rank_pattern": dict[str, Count],
    "alpha_pattern": dict[str, Weight],
}


def lora_settings(peft_config: dict[str, Any]) -> dict[str, Any]:
    """The arguments for peft's `LoraConfig`."""
    settings = {name: value for name, value in peft_config.items() if value is not None}
    for name in settings.keys() & {"peft_type", "task_type"}:
        settings[name] = str(settings[name]).upper()
    return settings


def is_adapter_folder(name: str) -> bool:
    return Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists()


def check_adapter(config: Config) -> None:
    """What depends on an earlier adapter's own settings waits until those have been read."""
    merges = config.export is None or config.export.merge_adapter
    if config.model.pretrained_lora_id_or_path is not None and config.first_adapter is None:
        _check_keys(lora_settings(config.model.peft_config or {}))
        return
    if config.model.peft_config is None:
        if is_adapter_folder(config.model.pretrained_model_name_or_path):
            return
        example = f"'{KEY}={{peft_type: LORA, r: 16, lora_alpha: 32, target_modules: all-linear}}'"
        if config.model.quantization is not None:
            raise ConfigError(f"model.quantization: quantized weights cannot train, only an adapter; add {example}.")
        if not merges:
            raise ConfigError(f"export.merge_adapter: there is no adapter; remove the key, or add {example}.")
        return
    if not (settings := lora_settings(config.model.peft_config)):
        raise ConfigError(f"{KEY}: it is empty; set peft_type: LORA in it, or set it to null to train all weights.")
    _check_keys(settings)
    if settings.get("target_modules") == [] and not settings.get("target_parameters"):
        raise ConfigError(f"{KEY}.target_modules: it is empty, so nothing would train; name modules, or all-linear.")
    if not merges and not config.model.pretrained:
        raise ConfigError(
            "export.merge_adapter: with model.pretrained=false no file holds the base that the adapter needs; "
            "set it to true."
        )


def _check_keys(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name not in TYPES:
            close = nearest(name, TYPES)
            advice = f"Did you mean {close}?" if close else f"The keys are {listed(TYPES, 'and', len(TYPES))}."
            raise ConfigError(f"{KEY}.{name}: llmft does not support this key; remove it. {advice}")
        checked(value, TYPES[name], f"{KEY}.{name}")
