"""Fingerprints what a job reads, for the run's identity."""

import datetime
from collections.abc import Mapping
from typing import Any

from transformers import PretrainedConfig

from llmft.config import Config, ModelConfig
from llmft.data.tokenize.loading import tokenizer_fingerprint
from llmft.model.loading.fingerprint import model_fingerprint
from llmft.parallel import ranks
from llmft.parallel.nodes import require_the_same_inputs
from llmft.run.first_adapter import first_adapter_fingerprint
from llmft.run.identity import COMMITS, FIRST_ADAPTER, TEMPLATE_DATE, Identity, run_identity


def identify_run(
    config: Config,
    tokenizer: Any,
    datasets: Mapping[str, Any],
    architecture: PretrainedConfig,
    day: datetime.date | None,
    commits: Mapping[str, str],
    other_models: Mapping[str, ModelConfig],
    writes: bool,
) -> Identity:
    """Every rank must call this. `datasets`, with the tasks among them, and `other_models` are by their keys."""
    with ranks.together():
        fingerprints: dict[str, Any] = {f"{key}.dataset": data.fingerprint() for key, data in datasets.items()}
        fingerprints["tokenizer"] = tokenizer_fingerprint(tokenizer)
        fingerprints |= {TEMPLATE_DATE: day.isoformat()} if day else {}
        fingerprints |= {COMMITS: commits} if commits else {}
        fingerprints["model"] = model_fingerprint(config.model) if ranks.rank() == 0 else None
        if config.first_adapter is not None:
            fingerprints[FIRST_ADAPTER] = first_adapter_fingerprint(config.first_adapter)
    require_the_same_inputs(fingerprints, architecture)
    with ranks.together():
        fingerprints |= {key: model_fingerprint(own) for key, own in other_models.items() if ranks.rank() == 0}
    # It cuts the answers, which no dataset holds.
    fingerprints |= {"max_seq_len": config.max_seq_len} if writes else {}
    return ranks.from_rank_zero(run_identity(config, fingerprints))
