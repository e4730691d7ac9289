"""Loads the tokenizer and gives it the chat template that the config asks for."""

import contextlib
import datetime
import hashlib
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from llmft.config.schema import OWN_TEMPLATE, Config
from llmft.data.tokenize.chat.template import ARGUMENTS, unread_argument
from llmft.data.tokenize.padding import NEW_PAD, token_that_ends_nothing
from llmft.kinds import CAUSAL, CAUSAL_SCORER, Kind
from llmft.runtime import ConfigError, explained, muted
from llmft.runtime.hub import loading_errors

_OWN_TEMPLATES_TOKENS = ("<|im_start|>", "<|im_end|>")
_VOCABULARY_FILES = ("tokenizer*", "*vocab*", "*.model", "*.tiktoken", "tekken.json")
_FINDING_ARGUMENTS = (
    "cache_dir",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
    "use_fast",
)


def load_tokenizer(config: Config, earlier: str | None = None, kind: Kind = CAUSAL) -> PreTrainedTokenizerBase | None:
    """None where the model is a local folder without one. `earlier` is the fingerprint that a stored run has."""
    tokenizer = _loaded(config, AutoTokenizer, kind)
    if earlier not in (None, tokenizer_fingerprint(tokenizer)):
        # A newer transformers may pick another class, and the run goes on with the files as they are.
        with contextlib.suppress(ConfigError):
            if tokenizer_fingerprint(plain := _loaded(config, PreTrainedTokenizerFast, kind)) == earlier:
                return plain
    return tokenizer


def _loaded(config: Config, loader: Any, kind: Kind) -> PreTrainedTokenizerBase | None:
    settings = config.tokenizer
    key = "tokenizer.name" if settings.name else "model.pretrained_model_name_or_path"
    own = config.model.pretrained_model_name_or_path
    name = settings.name or str(config.first_adapter if _has_vocabulary(config.first_adapter) else own)
    if Path(name).is_file():
        name = str(Path(name).parent)
    # Given only a config.json, transformers 5 makes up a tokenizer with an empty vocabulary.
    if Path(name).is_dir() and not _has_vocabulary(Path(name)):
        if settings != type(settings)():
            raise ConfigError(
                f"{key}: {name} holds no tokenizer files; set tokenizer.name to a folder or model that does."
            )
        return None

    arguments = {"trust_remote_code": config.model.trust_remote_code, "revision": _revision(config, name)}
    arguments |= settings.kwargs
    if name != config.model.pretrained_model_name_or_path and name in config.commits:
        arguments["revision"] = config.commits[name]
    with loading_errors(key, name), muted("transformers"):
        tokenizer = loader.from_pretrained(name, **arguments)
    tokenizer.loaded_with = {key: value for key, value in arguments.items() if key in _FINDING_ARGUMENTS}
    tokenizer.new_tokens = {} if name == own else _beyond_the_models_own(tokenizer, config)
    if settings.chat_template == "none":
        tokenizer.chat_template = None
    elif settings.chat_template.endswith(".jinja"):
        tokenizer.chat_template = _read_template(settings.chat_template)
    elif settings.chat_template == OWN_TEMPLATE:
        tokenizer.chat_template = _read_template(str(Path(__file__).parent / "chat" / f"{OWN_TEMPLATE}.jinja"))
        _add_tokens(tokenizer, [AddedToken(text, special=True, normalized=False) for text in _OWN_TEMPLATES_TOKENS])
    elif settings.lender is not None:
        _borrow_template(tokenizer, settings.lender, config)
    _add_tokens(
        tokenizer,
        [AddedToken(text, normalized=False) for text in settings.add_tokens if text not in tokenizer.get_added_vocab()],
    )
    for text in settings.add_tokens:
        if (decoded := tokenizer.decode([tokenizer.convert_tokens_to_ids(text)])).strip() != text.strip():
            raise ConfigError(
                f"tokenizer.add_tokens: this tokenizer would decode {text} as {decoded}, since it takes such letters "
                "for bytes; leave the token out, or spell it in ASCII."
            )
    if problem := unread_argument(tokenizer, settings.chat_template_kwargs):
        raise ConfigError(f"tokenizer.{ARGUMENTS}: {problem}.")
    # An earlier run's export has that run's.
    tokenizer.init_kwargs.pop(ARGUMENTS, None)
    if settings.chat_template_kwargs:
        tokenizer.init_kwargs[ARGUMENTS] = settings.chat_template_kwargs
    if "strftime_now" in str(tokenizer.chat_template):
        set_template_date(tokenizer, datetime.date.today())
    if kind is CAUSAL_SCORER:
        if (pad := token_that_ends_nothing(tokenizer)) is None:
            _add_tokens(tokenizer, [NEW_PAD])
        tokenizer.pad_token = pad or NEW_PAD.content
    return tokenizer


def new_tokens(tokenizer: PreTrainedTokenizerBase | None) -> dict[int, list[int]]:
    """The ids that the model has never seen, each with those of the pieces that spelled its token before."""
    return getattr(tokenizer, "new_tokens", {})


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    if tokenizer is None:
        return None
    content = [tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token_id]
    content += [arguments] if (arguments := template_arguments(tokenizer)) else []
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def vocabulary_fingerprint(tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    if tokenizer is None:
        return None
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def whole_tokenizer(tokenizer: PreTrainedTokenizerBase | None) -> list[Any]:
    """All that decides which ids a text or a chat gets."""
    if tokenizer is None:
        return []
    with tempfile.TemporaryDirectory() as folder, muted("transformers"):
        tokenizer.save_pretrained(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    return [type(tokenizer).__qualname__, contents, template_date(tokenizer)]


def template_arguments(tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Any]:
    return {} if tokenizer is None else tokenizer.init_kwargs.get(ARGUMENTS, {})


def template_date(tokenizer: PreTrainedTokenizerBase | None) -> datetime.date | None:
    """The day that the chat template takes for today, if it asks."""
    return getattr(tokenizer, "template_date", None)


def set_template_date(tokenizer: Any, day: datetime.date) -> None:
    tokenizer.template_date = day


def _revision(config: Config, name: str) -> Any:
    return config.model.revision if name == config.model.pretrained_model_name_or_path else config.commits.get(name)


def _borrow_template(tokenizer: PreTrainedTokenizerBase, name: str, config: Config) -> None:
    if "{" in name:
        raise ConfigError(
            "tokenizer.chat_template: this is a template itself; save it as a .jinja file, and name that."
        )
    with loading_errors("tokenizer.chat_template", name), muted("transformers"):
        lender = AutoTokenizer.from_pretrained(
            os.path.expanduser(name), revision=_revision(config, name), trust_remote_code=config.model.trust_remote_code
        )
    if not lender.chat_template:
        raise ConfigError(f"tokenizer.chat_template: {name} has no chat template; name a chat model or a .jinja file.")
    tokenizer.chat_template = lender.chat_template
    templates = lender.chat_template.values() if isinstance(lender.chat_template, dict) else [lender.chat_template]
    used = [
        token
        for token in lender.added_tokens_decoder.values()
        if token.content.strip() and any(token.content in template for template in templates)
    ]
    _add_tokens(tokenizer, used)


def _add_tokens(tokenizer: Any, tokens: list[AddedToken]) -> None:
    known = tokenizer.get_vocab() if tokens else {}
    pieces = {token.content: _pieces(tokenizer, token.content) for token in tokens if token.content not in known}
    for is_special, alike in itertools.groupby(tokens, lambda token: token.special):
        tokenizer.add_tokens(list(alike), special_tokens=is_special)
    tokenizer.new_tokens |= {tokenizer.convert_tokens_to_ids(text): ids for text, ids in pieces.items()}


def _beyond_the_models_own(tokenizer: Any, config: Config) -> dict[int, list[int]]:
    """Empty unless `tokenizer` extends the model's own."""
    model = config.model
    if not model.pretrained or (
        Path(name := model.pretrained_model_name_or_path).is_dir() and not _has_vocabulary(Path(name))
    ):
        return {}
    # Naming another tokenizer is the way out for a model whose own does not load.
    with contextlib.suppress(OSError, ValueError, TypeError, ImportError), muted("transformers"):
        own = AutoTokenizer.from_pretrained(name, revision=model.revision, trust_remote_code=model.trust_remote_code)
        known, vocabulary = own.get_vocab(), tokenizer.get_vocab()
        if len(known) > len(own.get_added_vocab()) and known.items() <= vocabulary.items():
            ids = sorted(vocabulary[token] for token in vocabulary.keys() - known.keys())
            return {id_: _pieces(own, tokenizer.decode([id_])) for id_ in ids}
    return {}


def _pieces(tokenizer: Any, text: str) -> list[int]:
    return [id_ for id_ in tokenizer.encode(text, add_special_tokens=False) if id_ != tokenizer.unk_token_id]


def _has_vocabulary(folder: Path | None) -> bool:
    return folder is not None and any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def _read_template(setting: str) -> str:
    with explained(f"tokenizer.chat_template: cannot read {setting}", "name a UTF-8 .jinja file"):
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
