"""A model's transformers config: loading it, overriding it, and reading its limits."""

import json
import shlex
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PretrainedConfig

from llmft.config import ModelConfig
from llmft.config.run_files import EXPORT
from llmft.kinds import CAUSAL, Kind
from llmft.model.loading.quantized import require_decodable
from llmft.runtime import ConfigError, compat, explained, muted, nearest
from llmft.runtime.hub import loading_errors

SOURCE_KEY = "model.pretrained_model_name_or_path"
_DEFAULT_MAX_SEQ_LEN = 2048
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_LENGTH_LIMIT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def load_architecture(config: ModelConfig) -> PretrainedConfig:
    name = config.pretrained_model_name_or_path
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        export = Path(name, EXPORT)
        fix = f"its export, {export}" if export.is_dir() else "the folder that `save_pretrained` wrote"
        raise ConfigError(f"{SOURCE_KEY}: {name} holds no config.json; name {fix}.")
    with loading_errors(SOURCE_KEY, name), muted("transformers"):
        architecture = AutoConfig.from_pretrained(
            name, revision=config.revision, trust_remote_code=config.trust_remote_code
        )
        if config.config_overrides:
            architecture = overridden(architecture, config)
    require_decodable(architecture, f"{SOURCE_KEY}: {name}")
    compat.note_commit(architecture, config.revision)
    return architecture


def length_limit(architecture: PretrainedConfig, kind: Kind) -> tuple[int | None, str]:
    """The most tokens that the model takes, if it says, and the config's key for that."""
    text = architecture.get_text_config()
    limits = [(getattr(text, key, None), key) for key in _LENGTH_LIMIT_KEYS]
    limit, key = next(((limit, key) for limit, key in limits if isinstance(limit, int) and limit > 0), (None, ""))
    return limit and limit - kind.skipped_positions(architecture, limit), key


def caps_attention_scores(architecture: PretrainedConfig) -> bool:
    return getattr(architecture.get_text_config(), "attn_logit_softcapping", None) is not None


def balances_experts(architecture: PretrainedConfig) -> bool:
    return bool(getattr(architecture.get_text_config(), "output_router_logits", False))


def resolve_max_seq_len(architecture: PretrainedConfig, setting: int | None, kind: Kind = CAUSAL) -> int:
    limit, key = length_limit(architecture, kind)
    if setting is None:
        return min(_DEFAULT_MAX_SEQ_LEN, limit or _DEFAULT_MAX_SEQ_LEN)
    if limit is not None and setting > limit:
        raise ConfigError(
            f"max_seq_len: {setting} is beyond the model's limit of {limit}; lower it, "
            f"or {_way_to_extend(architecture, key, limit, setting)}."
        )
    return setting


def _way_to_extend(architecture: PretrainedConfig, key: str, limit: int, length: int) -> str:
    text = architecture.get_text_config()
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    if not rope and not hasattr(text, "rope_theta"):
        return f"raise model.config_overrides.{key} if the model's positions are not learned"

    def stretched(own: dict[str, Any]) -> dict[str, Any]:
        if "factor" in own:
            return {"factor": round(own["factor"] * length / limit, 3)}
        return {"rope_type": "yarn", "factor": round(length / limit, 3), "original_max_position_embeddings": limit}

    # Layers with a window see no further than before.
    full = rope.get("full_attention")
    scaling = (
        {"rope_parameters": {"full_attention": full | stretched(full)}} if full else {"rope_scaling": stretched(rope)}
    )
    prefix = "".join(f"{name}." for name, part in vars(architecture).items() if part is text)
    settings = (
        f"model.config_overrides.{prefix}{name}={json.dumps(own)}" for name, own in ({key: length} | scaling).items()
    )
    return f"stretch its rotary positions with {' '.join(map(shlex.quote, settings))}"


def overridden(architecture: PretrainedConfig, config: ModelConfig) -> PretrainedConfig:
    # Built anew from the file's values: setting attributes would leave derived ones, such as head_dim, stale.
    stored, _ = type(architecture).get_config_dict(config.pretrained_model_name_or_path, revision=config.revision)
    merged = with_overrides(stored, config.config_overrides, architecture)
    with explained("model.config_overrides: transformers refuses them", "mend or remove the override"):
        rebuilt = type(architecture).from_dict(merged)
    rebuilt.name_or_path = architecture.name_or_path
    return rebuilt


def with_overrides(
    stored: dict[str, Any],
    overrides: dict[str, Any],
    architecture: PretrainedConfig,
    prefix: str = "model.config_overrides.",
) -> dict[str, Any]:
    """`stored` are the values of the file that `architecture` was read from. They keep their spelling."""
    merged, rope = dict(stored), getattr(architecture, "rope_parameters", None) or {}
    changes_rope = "rope_theta" in rope and not overrides.keys().isdisjoint(_ROPE_KEYS)
    if changes_rope:
        # Three spellings of one setting, of which transformers would let the file's win over the override's.
        merged = {name: value for name, value in stored.items() if name not in _ROPE_KEYS} | {"rope_parameters": rope}
        overrides = _with_one_rope_key(overrides)
    for name, value in overrides.items():
        if not hasattr(architecture, name) and name not in stored and name != "is_decoder":
            close = nearest(name, [*architecture.to_dict(), *architecture.attribute_map])
            advice = f"did you mean {prefix}{close}?" if close else "remove it."
            raise ConfigError(f"{prefix}{name}: {type(architecture).__name__} has no such key; {advice}")
        name = architecture.attribute_map.get(name, name)
        current = getattr(architecture, name, None)
        if isinstance(value, dict) and isinstance(current, PretrainedConfig):
            value = with_overrides(stored.get(name) or {}, value, current, f"{prefix}{name}.")
        elif isinstance(value, dict) and isinstance(current, dict) and name not in ("id2label", "label2id"):
            value = current | value
        elif type(value) is int and type(current) is float:
            value = float(value)
        merged[name] = value
    if changes_rope and "rope_parameters" not in stored:
        scaling = dict(merged.pop("rope_parameters"))
        merged["rope_theta"] = scaling.pop("rope_theta")
        merged["rope_scaling"] = None if scaling.get("rope_type", "default") == "default" else scaling
    return merged


def _with_one_rope_key(overrides: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": overrides["rope_theta"]} if "rope_theta" in overrides else {}
    for name in sorted(overrides.keys() & {"rope_scaling", "rope_parameters"}):
        rope |= overrides[name] or {"rope_type": "default"}
    if "type" in rope:
        rope["rope_type"] = rope["type"]
    others = {name: value for name, value in overrides.items() if name not in _ROPE_KEYS}
    return others | {"rope_parameters": rope}
