"""The keys of `model.peft_config`, and what LoRA and quantization need of the other settings."""

from typing import Any

from llmft.config.schema import Config
from llmft.config.types import Rule
from llmft.runtime.errors import ConfigError, listed, nearest

KEY = "model.peft_config"


def _is_positive(value: Any, kinds: tuple[type, ...] = (int, float)) -> bool:
    return type(value) in kinds and value > 0


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind and item != "" for item in value)


def _one_of(*choices: str) -> Rule:
    return Rule(listed(choices), lambda value: value in choices)


def _by_module(kinds: tuple[type, ...]) -> Rule:
    return Rule(
        "numbers above 0 by module name, such as {q_proj: 32}",
        lambda value: isinstance(value, dict) and all(_is_positive(number, kinds) for number in value.values()),
    )


_SWITCH = Rule("true or false", lambda value: type(value) is bool)
_MODULES = Rule("a list of module names, or one pattern", lambda value: type(value) is str or _is_list_of(str, value))
# Those of peft's LoraConfig that leave the base as it is and add one low-rank product, which shards and merges.
_RULES = {
    "peft_type": _one_of("LORA"),
    "task_type": _one_of("CAUSAL_LM", "SEQ_2_SEQ_LM"),
    "r": Rule("a whole number above 0", lambda value: _is_positive(value, (int,))),
    "lora_alpha": Rule("a number above 0", _is_positive),
    "lora_dropout": Rule("a share from 0 to below 1", lambda value: type(value) in (int, float) and 0 <= value < 1),
    "target_modules": _MODULES,
    "exclude_modules": _MODULES,
    "modules_to_save": Rule("a list of module names", lambda value: value == [] or _is_list_of(str, value)),
    "bias": _one_of("none", "all", "lora_only"),
    "use_rslora": _SWITCH,
    "fan_in_fan_out": _SWITCH,
    "ensure_weight_tying": _SWITCH,
    "init_lora_weights": Rule("true, false or gaussian", lambda value: type(value) is bool or value == "gaussian"),
    "layers_to_transform": Rule("a list of layer numbers", lambda value: type(value) is int or _is_list_of(int, value)),
    "layers_pattern": _MODULES,
    "rank_pattern": _by_module((int,)),
    "alpha_pattern": _by_module((int, float)),
}


def lora_settings(peft_config: dict[str, Any]) -> dict[str, Any]:
    """The arguments for peft's `LoraConfig`."""
    settings = {name: value for name, value in peft_config.items() if value is not None}
    for name in settings.keys() & {"peft_type", "task_type"}:
        settings[name] = str(settings[name]).upper()
    return settings


def check_adapter(config: Config) -> None:
    merges = config.export is None or config.export.merge_adapter
    if config.model.peft_config is None:
        example = f"'{KEY}={{peft_type: LORA, r: 16, lora_alpha: 32, target_modules: all-linear}}'"
        if config.model.quantization is not None:
            raise ConfigError(f"model.quantization: quantized weights cannot train, only an adapter; add {example}.")
        if not merges:
            raise ConfigError(f"export.merge_adapter: there is no adapter; remove the key, or add {example}.")
        return
    if not (settings := lora_settings(config.model.peft_config)):
        raise ConfigError(f"{KEY}: it is empty; set peft_type: LORA in it, or set it to null to train all weights.")
    for name, value in settings.items():
        if name not in _RULES:
            close = nearest(name, _RULES)
            advice = f"Did you mean {close}?" if close else f"The keys are {listed(_RULES, 'and', len(_RULES))}."
            raise ConfigError(f"{KEY}.{name}: llmft does not support this key; remove it. {advice}")
        if not _RULES[name].holds(value):
            raise ConfigError(f"{KEY}.{name}: {value!r} is not supported; use {_RULES[name].description}.")
    if not merges and not config.model.pretrained:
        raise ConfigError(
            "export.merge_adapter: with model.pretrained=false no file holds the base that the adapter needs; "
            "set it to true."
        )
