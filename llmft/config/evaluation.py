"""Rules for the sets and tasks to evaluate on, and for keeping the best weights."""

from llmft.config.monitor import monitor_of, scorer_names
from llmft.config.schema import SUPERVISED, Config, DatasetConfig
from llmft.config.sources import check_sources
from llmft.runtime import ConfigError

_NOT_FOR_PROMPTS = ("local", "remote", "target_responses", "whole_chats", "mlm_probability")


def check_evaluation(config: Config) -> None:
    _check_labels(config)
    holdout = config.train_loader.dataset.holdout
    for key, loader in config.loaders().items():
        if key != "train_loader" and (holdout or loader.dataset.holdout):
            raise ConfigError(
                f"{'train_loader' if holdout else key}.dataset.holdout: eval_loader is the evaluation set already; "
                "remove holdout, or set it in train_loader with eval_loader=null."
            )
    if config.objective.name != SUPERVISED and not config.loaders():
        raise ConfigError("objective.name: no set is there to compute it on; set eval_loader, or remove objective.")
    for key, task in config.tasks().items():
        check_sources(task.dataset, f"{key}.dataset")
        refuse_for_prompts(task.dataset, f"{key}.dataset", "streams", "holdout")
        scorer_names(task.scorers, f"{key}.scorers")
    for key in ("eval_first", "eval_interval", "keep_best", "early_stopping", "monitor"):
        if not config.evaluations() and getattr(config, key) not in (False, getattr(Config, key)):
            raise ConfigError(
                f"{key}: there is nothing to evaluate on; set eval_loader.dataset.path or "
                f"train_loader.dataset.holdout, or remove {key}."
            )
    _check_best(config)


def refuse_for_prompts(dataset: DatasetConfig, key: str, *others: str) -> None:
    for name in (*_NOT_FOR_PROMPTS, *others):
        if getattr(dataset, name) != getattr(DatasetConfig, name):
            fix = "name a path or an hf_name" if name in ("local", "remote") else "remove it"
            raise ConfigError(f"{key}.{name}: it is not for prompts that the model answers; {fix}.")


def _check_labels(config: Config) -> None:
    if config.train_loader.label is not None:
        raise ConfigError("train_loader.label: only a set to evaluate on has one; remove it.")
    sets = config.eval_loader if isinstance(config.eval_loader, list) else list(filter(None, [config.eval_loader]))
    labels = [each.label for each in (*sets, *config.eval_tasks)]  # type: ignore[attr-defined]
    for number, label in enumerate(labels):
        if label is None and len(sets) > 1:
            raise ConfigError(f"eval_loader[{number}].label: missing; give each set a name for its metrics.")
        if label is not None and labels.count(label) > 1:
            raise ConfigError(f"label: two sets or tasks are labelled {label}; rename one.")


def _check_best(config: Config) -> None:
    if config.early_stopping and config.keep_best is False:
        raise ConfigError("keep_best: early_stopping always ends with the best weights; remove one of the two.")
    if config.keeps_best and config.save_interval == "never":
        key = "keep_best" if config.keep_best else "early_stopping"
        raise ConfigError(f"{key}: the best weights are kept as a checkpoint, but save_interval is never; remove that.")
    if config.keeps_best:
        monitor_of(config)
    elif config.monitor is not None:
        raise ConfigError("monitor: nothing watches it; set keep_best or early_stopping, or remove monitor.")
