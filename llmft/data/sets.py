"""A config's training and evaluation sets, each announced with its counts and warnings."""

from collections.abc import Callable

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from llmft.config import Config
from llmft.config.schema import LoaderConfig
from llmft.console import say
from llmft.data.dataset import Dataset, load_dataset
from llmft.data.findings import warn_about_overlap
from llmft.data.holdout import hold_out
from llmft.data.tokenizer import borrowed_token_ids


def read_dataset(
    config: Config,
    loader: LoaderConfig,
    key: str,
    tokenizer: PreTrainedTokenizerBase | None,
    architecture: PretrainedConfig,
) -> Dataset:
    assert config.max_seq_len is not None
    vocab_size = max([architecture.get_text_config().vocab_size, *(id_ + 1 for id_ in borrowed_token_ids(tokenizer))])
    return load_dataset(
        loader.dataset, f"{key}.dataset", tokenizer, max_seq_len=config.max_seq_len, vocab_size=vocab_size
    )


def build_datasets(config: Config, build: Callable[[LoaderConfig, str], Dataset]) -> dict[str, Dataset]:
    """As `train_loader`, and as `eval_loader` if there is anything to evaluate on."""
    datasets = {key: build(loader, key) for key, loader in config.loaders().items()}
    if amount := config.train_loader.dataset.holdout:
        datasets["train_loader"], datasets["eval_loader"] = hold_out(datasets["train_loader"], amount, config.seed)
    for key, dataset in datasets.items():
        say(f"{'Training' if key == 'train_loader' else 'Evaluation'} data: {dataset.describe()}")
        dataset.findings.warn(f"{key}.dataset")
    if "eval_loader" in datasets:
        warn_about_overlap(datasets["train_loader"].examples, datasets["eval_loader"].examples)
    return datasets
