"""A config's training and evaluation sets, each announced with its counts and warnings."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from llmft.batches.balance import attention_parity
from llmft.batches.sample import Sample
from llmft.config import Config, DatasetConfig, LoaderConfig
from llmft.config.evaluation import refuse_for_prompts
from llmft.data.holdout import hold_out
from llmft.data.pipeline import load_dataset, records_of
from llmft.data.questions import as_dataset, read_questions
from llmft.data.shape.answers import ObjectiveKeys
from llmft.data.shape.prompts import Prompts
from llmft.data.shards.order import counts_an_epoch
from llmft.data.shards.source import Shards
from llmft.data.steps.dealing import BaseSteps, Steps
from llmft.data.steps.mixture import MixedSteps, Mixture, Source
from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.loading import new_tokens
from llmft.data.tokenize.other_kinds import MAKERS
from llmft.kinds import Kind
from llmft.kinds.masked import Masking
from llmft.runtime import ConfigError, say

Data = Dataset | Mixture
_USUAL_MLM_PROBABILITY = 0.15


def read_dataset(
    config: Config,
    loader: LoaderConfig,
    key: str,
    tokenizer: PreTrainedTokenizerBase | None,
    architecture: PretrainedConfig,
    kind: Kind,
    keys: ObjectiveKeys,
) -> Data:
    if loader.dataset.mlm_probability is not None and not kind.hides_tokens:
        raise ConfigError(f"{key}.dataset.mlm_probability: {kind.words} models hide no tokens; remove it.")
    assert config.max_seq_len is not None
    vocab_size = vocabulary_of(architecture, tokenizer)
    shared: dict[str, Any] = {"max_seq_len": config.max_seq_len, "vocab_size": vocab_size, "keys": keys}

    def read(section: DatasetConfig, key: str) -> Dataset | Shards:
        maker = MAKERS[kind](section, key, tokenizer, **shared)
        if isinstance(keys, Prompts):
            refuse_for_prompts(section, key)
            return as_dataset(*read_questions(maker, records_of(maker), drops_long_ones=True), keys)
        workers = None if loader.num_workers == "auto" else loader.num_workers
        return Shards(maker) if section.local or section.remote else load_dataset(maker, workers)

    key, streams = f"{key}.dataset", loader.dataset.streams
    if streams is None:
        data = read(loader.dataset, key)
        return data if isinstance(data, Dataset) else Mixture(key, [Source(key, data, len(data))])
    parts = [read(loader.dataset.of_stream(name), f"{key}.streams.{name}") for name in streams]
    counts = [
        stream.choose or max(1, int(len(part) * (stream.repeat or 1)))
        for part, stream in zip(parts, streams.values(), strict=True)
    ]
    if proportions := [stream.proportion for stream in streams.values() if stream.proportion]:
        counts = counts_an_epoch(list(map(len, parts)), proportions)
    return Mixture(key, list(map(Source, streams, parts, counts)))


def vocabulary_of(architecture: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None) -> int:
    return max([architecture.get_text_config().vocab_size, *(id_ + 1 for id_ in new_tokens(tokenizer))])


def build_datasets(config: Config, build: Callable[[LoaderConfig, str], Data]) -> dict[str, Data]:
    """By their keys in the config. Rows that are held out are `eval_loader`."""
    datasets = {key: build(loader, key) for key, loader in config.loaders().items()}
    if amount := config.train_loader.dataset.holdout:
        whole = datasets["train_loader"]
        assert isinstance(whole, Dataset)
        datasets["train_loader"], datasets["eval_loader"] = hold_out(whole, amount, config.seed)
    for key, dataset in datasets.items():
        say(summary_line(key, dataset))
        dataset.summary.warn(f"{key}.dataset")
        if key != "train_loader" and config.has_training_data:
            _warn_about_overlap(datasets["train_loader"], dataset)
    return datasets


def summary_line(key: str, dataset: Data) -> str:
    label = key.partition("[")[2].removesuffix("]")
    return f"{'Training' if key == 'train_loader' else 'Evaluation'} data{label and f' {label}'}: {dataset.describe()}"


def steps_of(config: Config, dataset: Data, key: str, architecture: PretrainedConfig) -> BaseSteps:
    batch_size, loader = config.global_train_batch_size, config.loaders().get(key)
    drop_last = loader is not None and loader.drop_last
    if drop_last and len(dataset) < batch_size:
        raise ConfigError(
            f"{key}.drop_last: {len(dataset)} examples do not fill one batch of {batch_size}; set it to false."
        )
    # Every evaluation must see the same examples.
    seed = config.seed if key == "train_loader" and config.train_loader.dataset.shuffle else None
    steps: Any = MixedSteps if isinstance(dataset, Mixture) else Steps
    return steps(dataset, batch_size, seed, drop_last, attention_parity(architecture))


def masking_of(config: Config, key: str, tokenizer: PreTrainedTokenizerBase | None, kind: Kind) -> Masking | None:
    if not kind.hides_tokens:
        return None
    own, trainings = (config.loaders().get(name, config.train_loader).dataset for name in (key, "train_loader"))
    probability = own.mlm_probability or trainings.mlm_probability or _USUAL_MLM_PROBABILITY
    mask_id, vocab_size = (None, 0) if tokenizer is None else (tokenizer.mask_token_id, tokenizer.vocab_size)
    return Masking(config.seed, probability, mask_id, vocab_size, varies=key == "train_loader")


def one_epoch(data: Data, seed: int | None = None) -> Iterator[Sample]:
    """In file order, unless there is a `seed` and weights leave a choice of rows. With shards, on every rank."""
    if isinstance(data, Dataset):
        yield from data
        return
    data.open()
    has_choice = any(source.count % len(source.data) for source in data.sources)
    steps = MixedSteps(data, batch_size=1, shuffle_seed=seed if has_choice else None)
    yield from itertools.chain.from_iterable(map(steps.examples, range(len(data))))
    steps.report()
    data.require_targets()


def used_tokens(data: Data) -> np.ndarray | None:
    """The distinct ids. None with shards, which are not read beforehand."""
    if isinstance(data, Mixture) and data.has_shards:
        return None
    pieces = (piece for part in known_parts(data) for piece in part.token_pieces())
    found = [np.flatnonzero(np.bincount(piece[piece >= 0])) for piece in pieces]
    return np.unique(np.concatenate([np.empty(0, np.int64), *found]))


def numbers_of(data: Data | None) -> np.ndarray | None:
    """Of its examples. None with shards."""
    if isinstance(data, Mixture) and data.has_shards:
        return None
    return np.concatenate(
        [np.empty(0), *(part.entries["number"] for part in ([] if data is None else known_parts(data)))]
    )


def known_parts(data: Data) -> list[Dataset]:
    parts = [source.data for source in data.sources] if isinstance(data, Mixture) else [data]
    return [part for part in parts if isinstance(part, Dataset)]


def _warn_about_overlap(training: Data, evaluation: Data) -> None:
    trained = np.concatenate([np.empty(0, np.uint64), *(part.entries["digest"] for part in known_parts(training))])
    if seen := sum(np.isin(part.entries["digest"], trained).sum() for part in known_parts(evaluation)):
        problem = f"{seen:,} evaluation example(s) are in the training data too, so the eval loss flatters the model"
        warnings.warn(f"{problem}; remove them from one of the two.", stacklevel=1)
