"""Decides where a run starts: anew, from its own newest checkpoint, from `load_path`, or not at all."""

import json
import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field

from composer import Timestamp

from llmft.checkpoint import tree
from llmft.checkpoint.load import Checkpoint, find_checkpoint, newest_whole
from llmft.checkpoint.manifest import MANIFEST, saved_steps
from llmft.config import Config, SavingConfig
from llmft.config.monitor import is_evaluation, monitor_of
from llmft.config.run_files import METRICS
from llmft.data.steps.dealing import BaseSteps
from llmft.parallel import ranks
from llmft.run.evaluations import comparable_after, predecessors, relabelled, sections_of
from llmft.run.folder import RunFolder, Status
from llmft.run.identity import Change, Identity, changes
from llmft.run.records import read_records
from llmft.runtime import ConfigError, listed, say
from llmft.storage import open_storage
from llmft.storage.lock import require_shared

_TRAINING_DATA = "train_loader.dataset"


@dataclass
class Start:
    identity: Identity
    is_finished: bool = False
    weights: Checkpoint | None = None
    state: Checkpoint | None = None
    """Where the clock, the optimizer and all else but the weights come from."""
    damaged: list[int] = field(default_factory=list)
    """The steps of the run's own checkpoints that were passed over."""
    metrics: bytes = b""
    saved: list[int] = field(default_factory=list)
    """The steps of the run's own checkpoints, up to the one that it starts from."""
    stopped_early: bool = False
    compares_after: dict[str, int] = field(default_factory=dict)
    """Each set's or task's figures up to this step were taken on other data, or with other settings."""

    @property
    def step(self) -> int:
        return 0 if self.state is None else self.state.step

    @property
    def first_weights(self) -> dict[str, str] | None:
        """The checkpoint whose weights the run took at its first start, if any."""
        if self.state is not None or self.weights is None:
            return self.state.state.get("first_weights") if self.state else None
        place = str(self.weights)
        return {"place": place if "://" in place else os.path.abspath(place), "digest": self.weights.digest}

    def clock(self, steps: BaseSteps | None) -> Timestamp:
        clock = Timestamp() if self.state is None else Timestamp(**tree.join(self.state.state["clock"]))
        if steps is None:
            return clock
        # Changed data has epochs of another length.
        epoch, step_in_epoch = divmod(self.step, steps.per_epoch)
        return clock.copy(epoch=epoch, batch_in_epoch=step_in_epoch)

    def owes_evaluation(self, total_steps: int, labels: Collection[str | None]) -> bool:
        """Whether the checkpoint was saved before the evaluation of its step had written a line for each label."""
        if self.state is None or not (self.state.state["owes_evaluation"] or self.step == total_steps):
            return False
        return sum(self._is_last_evaluation(line, labels) for line in self.metrics.splitlines()) < len(labels)

    def forget_last_evaluation(self, labels: Collection[str | None]) -> None:
        """Their lines so far would stand twice. Those of a set that has been removed stay."""
        lines = self.metrics.splitlines(True)
        self.metrics = b"".join(line for line in lines if not self._is_last_evaluation(line, labels))

    def _is_last_evaluation(self, line: bytes, labels: Collection[str | None]) -> bool:
        records = filter(is_evaluation, read_records(line)[0])
        return any(record["step"] == self.step and record.get("eval_set") in labels for record in records)


def find_start(folder: RunFolder, config: SavingConfig, identity: Identity, total_steps: int) -> Start:
    """Every rank must call this. It claims the folder, and refuses whatever would lose work in it."""
    found = None
    with ranks.together(), folder.reading():
        # On every rank, so that one that cannot reach an object store fails now and not at the first save.
        folder.checkpoints.is_committed(MANIFEST)
        if ranks.rank() == 0:
            if not saved_steps(folder.checkpoints) and folder.status() is None:
                folder.require_nothing_to_lose()
            folder.claim()
            status = folder.status()
            found = status, saved_steps(folder.checkpoints), _has_result(folder, status, identity)
    status, steps, has_result = ranks.from_rank_zero(found)  # type: ignore[misc]
    if status and has_result:
        return Start(identity, is_finished=True, stopped_early=status.stopped_early)
    if folder.path is not None and ranks.world_size() > 1 and (steps or config.save_interval != "never"):
        require_shared(folder.path)

    if steps:
        checkpoint = _own_checkpoint(folder, steps, config, identity)
        _require_a_way_on(folder, status, identity)
        start = _resume(checkpoint, config, identity, total_steps, steps)
        if status is not None and isinstance(config, Config):
            start.metrics += _of_removed_sets(folder, start, status.identity, config.evaluations())
        return start
    with ranks.together(), folder.reading():
        if ranks.rank() == 0:
            _protect_result(folder, status, identity)
    if config.load_path is None:
        return Start(identity)
    checkpoint = find_checkpoint(config.load_path, "load_path")
    if config.load_weights_only:
        say(f"Starting from the weights of {checkpoint}")
        _announce_another_base(checkpoint, identity)
        return Start(identity, weights=checkpoint)
    return _resume(checkpoint, config, identity, total_steps, own_steps=[])


def _of_removed_sets(folder: RunFolder, start: Start, before: Identity, labels: dict[str, str | None]) -> bytes:
    """Lines of the evaluation that came after the checkpoint. Only that of today's sets is repeated."""
    lines = b""
    with ranks.together(), folder.reading():
        is_removed = sections_of(before).keys() - predecessors(before, start.identity).values()
        if ranks.rank() == 0 and is_removed and METRICS in folder.storage.names():
            lines = relabelled(folder.storage.fetch(METRICS).read_bytes(), before, start.identity, labels)
    known = read_records(start.metrics)[0] if is_removed else []
    later = (
        own for own in read_records(ranks.from_rank_zero(lines))[0] if own["step"] == start.step and own not in known
    )
    removed = (own for own in later if is_evaluation(own) and own.get("eval_set") not in labels.values())
    return "".join(f"{json.dumps(record)}\n" for record in removed).encode()


def require_same_examples(start: Start, config: SavingConfig, steps: BaseSteps) -> None:
    """Every rank must call this. An index of shards may hold only their sizes, which other rows can have too."""
    checkpoint, change = start.state, Change(_TRAINING_DATA, None, None)
    if checkpoint is None or checkpoint.state["identity"].get(_TRAINING_DATA) != start.identity[_TRAINING_DATA]:
        return
    with ranks.together():
        if _had_other_examples(start, checkpoint.state.get("last_examples"), steps):
            if not config.resume_on_changed_data:
                raise _refusal(checkpoint, [change], is_data=True)
            say(f"Changed since then, and applied from here on: {change}")


def _had_other_examples(start: Start, checksum: str | None, steps: BaseSteps) -> bool:
    """In its last step. A checkpoint without their checksum has their counts."""
    examples = steps.uncovered_examples(start.step - 1)
    if checksum is not None or not examples:
        return checksum not in (None, steps.checksum(start.step - 1))
    last = [record for record in map(json.loads, start.metrics.splitlines()) if "target_tokens" in record][-1]
    counts = sum(map(len, examples)), sum(example.num_targets for example in examples)
    return counts != (last["tokens"], last["target_tokens"])


def _has_result(folder: RunFolder, status: Status | None, identity: Identity) -> bool:
    if status is None or not status.is_finished or changes(status.identity, identity):
        return False
    if "export.dtype" not in identity or folder.export.is_whole():
        return True
    source = "from the checkpoint" if saved_steps(folder.checkpoints) else "by training anew, as there is no checkpoint"
    say(f"{folder.export} is missing or damaged, and will be written again {source}.")
    return False


def _protect_result(folder: RunFolder, status: Status | None, identity: Identity) -> None:
    changed = changes(status.identity, identity) if status else []
    if status and changed and (status.is_finished or folder.export.model_files()):
        raise ConfigError(
            f"save_folder: {folder} holds the result of a run that differs in {listed(changed, 'and', 4)}, and no "
            "checkpoint to go on from; name another folder, or delete this one."
        )


def _require_a_way_on(folder: RunFolder, status: Status | None, identity: Identity) -> None:
    changed = changes(status.identity, identity) if status and status.stopped_early else []
    late = [change for change in changed if change.affects_the_weights or change.is_under("max_duration")]
    if late and not any(change.is_under("early_stopping") for change in changed):
        raise ConfigError(
            f"early_stopping: it has ended the run in {folder}, so no step is left for {listed(late, 'and', 4)}; "
            "raise early_stopping.patience to go on, or name another save_folder."
        )


def _announce_another_base(checkpoint: Checkpoint, identity: Identity) -> None:
    """An adapter's weights mean something only with the base and the scale that they were trained with."""
    keys = ("model.peft_config", "model.quantization")
    changed = changes(checkpoint.state["identity"], identity) if "base" in checkpoint.state else []
    if changed := [change for change in changed if change.key == "model" or change.key.startswith(keys)]:
        say(f"This run differs from the adapter's in {listed(changed, 'and')}, so it may not start where that ended.")


def _own_checkpoint(folder: RunFolder, steps: list[int], config: SavingConfig, identity: Identity) -> Checkpoint:
    named = None if config.load_path is None or config.load_weights_only else open_storage(config.load_path)
    asks_for_newest = named in (folder.storage, folder.checkpoints, folder.checkpoints / f"ba{steps[-1]}")
    if not config.autoresume and not asks_for_newest:
        raise ConfigError(
            f"autoresume: it is false, and training anew would overwrite the checkpoints in {folder}; "
            "set it to true, or name another save_folder."
        )
    fix = "restore one from a copy, or to start again delete that folder or name another save_folder"
    checkpoint = newest_whole(folder.checkpoints, steps, fix)
    if not asks_for_newest and any(map(_is_load_key, changes(checkpoint.state["identity"], identity))):
        raise ConfigError(
            f"load_path: {folder} holds the checkpoints of a run that did not start from {config.load_path} in this "
            "way; name another save_folder, or remove load_path to continue that run."
        )
    return checkpoint


def _resume(
    checkpoint: Checkpoint, config: SavingConfig, identity: Identity, total_steps: int, own_steps: list[int]
) -> Start:
    changed = [change for change in changes(checkpoint.state["identity"], identity) if not _is_load_key(change)]
    before, labels = checkpoint.state["identity"], config.evaluations() if isinstance(config, Config) else {}
    refused = [change for change in changed if change.forbids_resuming]
    if isinstance(config, Config) and config.keeps_best and sections_of(before):
        refused += _changes_of_the_watched(monitor_of(config).section, config, before, identity)
    is_data = all(change.key.endswith(".dataset") for change in refused)
    if is_data and isinstance(config, Config) and config.train_loader.dataset.holdout:
        _require_the_same_holdout(checkpoint, changed)
    if refused and not (is_data and config.resume_on_changed_data):
        raise _refusal(checkpoint, refused, is_data)
    anew = "name another save_folder" if own_steps else "start anew from its weights with load_weights_only=true"
    if checkpoint.step > total_steps:
        raise ConfigError(
            f"max_duration: it ends at step {total_steps}, but {checkpoint} has come further; raise it, or {anew}."
        )
    if checkpoint.step == total_steps and (late := [change for change in changed if change.affects_the_weights]):
        raise ConfigError(
            f"{checkpoint} is the end of a run that differs in {listed(late, 'and', 4)}, and no step is left to apply "
            f"that to; raise max_duration to go on, or {anew}."
        )
    say(f"Resuming from {checkpoint}, after step {checkpoint.step} of {total_steps}")
    if changed:
        say(f"Changed since then, and applied from here on: {listed(changed, 'and', len(changed))}")
    with ranks.together():
        metrics = relabelled(checkpoint.file(METRICS).read_bytes(), before, identity, labels)
    saved = [step for step in own_steps if step <= checkpoint.step]
    damaged = own_steps[len(saved) :]
    compares_after = comparable_after(checkpoint.state, checkpoint.step, identity)
    return Start(identity, False, checkpoint, checkpoint, damaged, metrics, saved, compares_after=compares_after)


def _require_the_same_holdout(checkpoint: Checkpoint, changed: list[Change]) -> None:
    """While the training part stays as it was, nothing can have moved out of it."""
    are_both_changed = {_TRAINING_DATA, "eval_loader.dataset"} <= {change.key for change in changed}
    if are_both_changed and not _may_predate_corrections(checkpoint):
        raise ConfigError(
            f"{_TRAINING_DATA}.holdout: both the training and the held-out examples differ from those of {checkpoint}, "
            "so the run could evaluate on examples that it has trained on; undo the change, or go on with "
            f"resume_on_changed_data=true {_TRAINING_DATA}.holdout=0 and an eval_loader of rows that it has not seen."
        )


def _changes_of_the_watched(key: str, config: Config, before: Identity, now: Identity) -> list[Change]:
    """Figures from two evaluation sets cannot be compared, and the best checkpoint so far would be deleted."""
    if (old := predecessors(before, now).get(key)) is None:
        is_meant = config.monitor is not None or not (before.get("keep_best") or before.get("early_stopping.patience"))
        return [] if is_meant else [Change(f"{key}.dataset", None, None)]
    both = (
        Change(f"{key}.{name}", before.get(f"{old}.{name}"), now.get(f"{key}.{name}"))
        for name in ("dataset", "drop_last")
    )
    return [change for change in both if change.before != change.now]


def _refusal(checkpoint: Checkpoint, refused: list[Change], is_data: bool) -> ConfigError:
    ways = ["undo that"] + ["go on with resume_on_changed_data=true"] * is_data
    if any(change.key == "model" for change in refused) and (checkpoint.state.get("origin") or {}).get("is_on_hub"):
        ways.append("name the commit that it started from in model.revision")
    weights = f"from its weights with load_path={shlex.quote(str(checkpoint))} load_weights_only=true and"
    # They may not fit another adapter.
    anew = "in" if any(change.is_under("model.peft_config") for change in refused) else weights
    is_from_before = is_data and _may_predate_corrections(checkpoint)
    return ConfigError(
        f"cannot resume from {checkpoint}, because this run differs in {listed(refused, 'and')}"
        f"{', perhaps because llmft has since corrected how it reads such data' * is_from_before}; "
        f"{', '.join(ways)}, or start anew {anew} another save_folder."
    )


def _may_predate_corrections(checkpoint: Checkpoint) -> bool:
    """Its examples may then differ although its files do not, and the run must be able to go on."""
    return "last_examples" not in checkpoint.state


def _is_load_key(change: Change) -> bool:
    return change.key.startswith("load_")
