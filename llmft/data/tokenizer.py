"""Loads the tokenizer and gives it the chat template that the config asks for."""

import hashlib
import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from llmft.config.schema import Config
from llmft.console import muted
from llmft.errors import ConfigError
from llmft.hub import loading_errors

_VOCABULARY_FILES = ("tokenizer*", "*vocab*", "*.model", "*.tiktoken", "tekken.json")


def load_tokenizer(config: Config) -> PreTrainedTokenizerBase | None:
    """None where the model is a local folder without one, which is enough for rows of `input_ids`."""
    settings = config.tokenizer
    key = "tokenizer.name" if settings.name else "model.pretrained_model_name_or_path"
    name = settings.name or config.model.pretrained_model_name_or_path
    if Path(name).is_file():
        name = str(Path(name).parent)
    # Given only a config.json, transformers 5 makes up a tokenizer with an empty vocabulary.
    if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in _VOCABULARY_FILES):
        if settings != type(settings)():
            raise ConfigError(
                f"{key}: {name} holds no tokenizer files; set tokenizer.name to a folder or model that does."
            )
        return None

    arguments: dict[str, Any] = {"trust_remote_code": config.model.trust_remote_code, **settings.kwargs}
    with loading_errors(key, name), muted("transformers"):
        tokenizer = AutoTokenizer.from_pretrained(name, **arguments)
    if settings.chat_template != "auto":
        tokenizer.chat_template = _chat_template(settings.chat_template)
    return tokenizer


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    if tokenizer is None:
        return None
    content = [tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token_id]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _chat_template(setting: str) -> str | None:
    if setting == "none":
        return None
    if not setting.endswith(".jinja"):
        raise ConfigError(
            "tokenizer.chat_template: borrowing another tokenizer's template is not supported yet; "
            "use auto, none or the path of a .jinja file."
        )
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"tokenizer.chat_template: cannot read {setting} ({error}); name a UTF-8 .jinja file."
        ) from None
