"""Writes a tokenizer as the files that it was loaded from, with only what has changed since."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from llmft.export.settings_files import carry_changes, editing
from llmft.model.loading.source_files import files_like
from llmft.runtime.scratch import scratch_folder
from llmft.storage.folders import copy_files, files_in

_SETTINGS, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model*", "tokenization_*.py", "*.tiktoken", "tekken.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", _SETTINGS, _SPECIAL_TOKENS, *_TEMPLATES),
)
_BOOKKEEPING = ("is_local", "local_files_only", "name_or_path", "tokenizer_class", "backend", "added_tokens_decoder")
_PROBE = " Tea for 2,\n  s'il vous plaît."


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        saved, edited = Path(scratch, "saved"), Path(scratch, "edited")
        tokenizer.save_pretrained(saved)
        # A tokenizer that a subclass has built has no files to start from, and loading can fail in any way.
        with contextlib.suppress(Exception):
            if _from_own_files(tokenizer, saved, edited, Path(scratch, "first")):
                saved = edited
        copy_files(files_in(saved), folder)


def _from_own_files(tokenizer: Any, saved: Path, folder: Path, saved_at_first: Path) -> bool:
    """Whether `folder` now loads as `tokenizer`."""
    options = getattr(tokenizer, "loaded_with", {"trust_remote_code": False})
    first = AutoTokenizer.from_pretrained(tokenizer.name_or_path, **options)
    first.save_pretrained(saved_at_first)
    patterns = (*TOKENIZER_FILES, *(name.lower() for name in first.vocab_files_names.values()))
    copy_files(own := files_like(patterns, tokenizer.name_or_path, **options), folder)
    before, after = (
        {name: path.read_bytes() for name, path in files_in(each).items()} for each in (saved_at_first, saved)
    )
    if before == after:
        return bool(own)
    if not first.get_vocab().items() <= tokenizer.get_vocab().items():
        return False

    changed = {name: saved / name for name in after if after[name] != before.get(name)}
    if tokenizer.chat_template != first.chat_template:
        for path in [path for pattern in _TEMPLATES for path in folder.glob(pattern)]:
            path.unlink()
        changed |= {name: saved / name for name in after if name.endswith(".jinja")}
    copy_files({name: path for name, path in changed.items() if name != _SETTINGS}, folder)
    _edit_settings(folder, json.loads(before[_SETTINGS]), json.loads(after[_SETTINGS]), first, tokenizer)
    kept = {key: options[key] for key in options.keys() & {"trust_remote_code", "use_fast"}}
    return _behaviour(AutoTokenizer.from_pretrained(folder, **kept)) == _behaviour(tokenizer)


def _edit_settings(folder: Path, before: dict[str, Any], after: dict[str, Any], first: Any, tokenizer: Any) -> None:
    with editing(folder / _SETTINGS) as values, editing(folder / _SPECIAL_TOKENS) as special:
        for each in (before, after) if not isinstance(values.get("extra_special_tokens"), list) else ():
            # transformers 4 takes that key for a dict.
            if isinstance(each.get("extra_special_tokens"), list):
                each["additional_special_tokens"] = each.pop("extra_special_tokens")
        carry_changes(values, before, after, _BOOKKEEPING)
        special |= {key: after[key] for key in special if key in after and after[key] != before.get(key)}
        if tokenizer.chat_template != first.chat_template and values.pop("chat_template", None):
            values |= {"chat_template": tokenizer.chat_template} if isinstance(tokenizer.chat_template, str) else {}
        known, tokens = first.added_tokens_decoder, tokenizer.added_tokens_decoder
        if "added_tokens_decoder" in values:
            new = {str(number): token.__getstate__() for number, token in tokens.items() if token != known.get(number)}
            values["added_tokens_decoder"] |= new


def _behaviour(tokenizer: Any) -> list[Any]:
    named = [getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk", "mask")]
    ids = tokenizer.encode(_PROBE + "".join(sorted(tokenizer.get_added_vocab()))[-1000:], verbose=False)
    return [tokenizer.get_vocab(), tokenizer.chat_template, named, tokenizer.padding_side, ids]
