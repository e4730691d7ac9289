"""What every later start of a run takes over from its first, since the world has moved on in between."""

import contextlib
import dataclasses
import datetime
import json
from typing import Any

from llmft.checkpoint.manifest import STATE, saved_steps
from llmft.config import Config
from llmft.config.run_files import CHECKPOINTS
from llmft.data.tokenize.loading import set_template_date, template_date
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.run.identity import COMMITS, TEMPLATE_DATE, Identity
from llmft.runtime.hub import commit_of
from llmft.storage import open_storage
from llmft.storage.folders import Storage


def earlier_identity(folder: RunFolder, config: Config) -> Identity:
    """Every rank must call this. That of the run which this one goes on with, unchecked, or else an empty one."""
    identity: Identity = {}
    with ranks.together(), folder.reading():
        if ranks.rank() == 0:
            identity = status.identity if (status := folder.status()) else _saved_identity(folder.storage)
            if not identity and config.load_path is not None and not config.load_weights_only:
                # A wrong path is reported later, in its own words.
                with contextlib.suppress(OSError):
                    identity = _saved_identity(open_storage(config.load_path))
    return ranks.from_rank_zero(identity)


def pin_template_date(tokenizer: Any, earlier: Identity) -> datetime.date | None:
    """Every rank must call this. A template that writes today's date keeps the first, or a resume would be refused."""
    with ranks.together():
        day = template_date(tokenizer)
    if (day := ranks.from_rank_zero(day)) is not None:
        set_template_date(tokenizer, day := datetime.date.fromisoformat(earlier.get(TEMPLATE_DATE, day.isoformat())))
    return day


def pin_commits(config: Config, earlier: Identity) -> dict[str, str]:
    """Every rank must call this. Sets `config.commits` and `model.revision`. Returns what to record of them."""
    model, tokenizer = config.model, config.tokenizer
    wanted: dict[str, str | None] = {tokenizer.lender: None} if tokenizer.lender else {}
    wanted |= {tokenizer.name: tokenizer.kwargs.get("revision")} if tokenizer.name else {}
    wanted |= {model.pretrained_lora_id_or_path: None} if model.pretrained_lora_id_or_path else {}
    wanted |= {
        name: None for name in map(config.objective.arguments.get, ("reference", "teacher")) if type(name) is str
    }
    wanted |= {model.pretrained_model_name_or_path: model.revision}
    record, config.commits = dict(earlier.get(COMMITS, {})), {}
    for name, revision in wanted.items():
        key = f"{name}@{revision or 'main'}"
        commit = (record.get(key) or commit_of(name, revision)) if ranks.rank() == 0 else None
        if commit := ranks.from_rank_zero(commit):
            record[key] = config.commits[name] = commit
    config.model = dataclasses.replace(
        model, revision=config.commits.get(model.pretrained_model_name_or_path, model.revision)
    )
    return record


def _saved_identity(storage: Storage) -> Identity:
    checkpoints = storage / CHECKPOINTS if CHECKPOINTS in storage.names() else storage
    for checkpoint in [*(checkpoints / f"ba{step}" for step in reversed(saved_steps(checkpoints))), storage]:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            if STATE in checkpoint.names():
                return dict(json.loads(checkpoint.fetch(STATE).read_bytes())["identity"])
    return {}
