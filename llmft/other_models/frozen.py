"""Loads and shards a second model, which does not train."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from composer.utils import dist

from llmft.config import Config, ModelConfig
from llmft.config.adapter import is_adapter_folder
from llmft.config.schema import TokenizerConfig
from llmft.data.tokenize.loading import load_tokenizer, new_tokens
from llmft.hardware.precision import Hardware
from llmft.kinds import Kind, usual_kind
from llmft.memory.footprint import Footprint
from llmft.memory.forecast import expected_footprint
from llmft.model.build import prepare_model
from llmft.model.checks.choose import Switch, choose_fast_paths
from llmft.model.checks.probe import Probe
from llmft.model.experts.layers import grouped_layers
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.loading.architecture import SOURCE_KEY, length_limit, load_architecture
from llmft.model.loading.weights import empty_model, load_model
from llmft.model.lora.nf4 import quantize_blocks
from llmft.objectives.language_model import OWN_CLASSES, LanguageModel
from llmft.parallel import ranks
from llmft.runtime import ConfigError, muted
from llmft.sharding.apply import apply_fsdp_plan
from llmft.sharding.blocks import find_blocks
from llmft.sharding.journal import Journal
from llmft.sharding.plan import FSDPPlan, build_fsdp_plan


class FrozenModel:
    """That which the config's `key` names. Making one reads no weights.

    If it `is_the_base`, it has the config's revision, overrides and new tokens too.
    """

    def __init__(
        self,
        config: Config,
        key: str,
        name: str,
        kind: Kind,
        quantization: str | None = None,
        is_the_base: bool = False,
    ):
        self._key, self._kind, self._quantization, self._context = key, kind, quantization, config.parallelism.context
        self.settings = ModelConfig(
            pretrained_model_name_or_path=os.path.expanduser(name),
            trust_remote_code=config.model.trust_remote_code,
            revision=config.model.revision if is_the_base else config.commits.get(name),
            config_overrides=config.model.config_overrides if is_the_base else {},
        )
        # Without a backward pass, nothing else would free a block's gathered weights.
        strategy: Any = {"SHARD_GRAD_OP": "FULL_SHARD"}.get(given := config.fsdp_config.sharding_strategy, given)
        unused: Any = {"activation_checkpointing": False, "activation_cpu_offload": False, "wrap": "auto"}
        sharding = dataclasses.replace(config.fsdp_config, sharding_strategy=strategy, **unused)
        tokenizer = config.tokenizer if is_the_base else TokenizerConfig()
        self._config = dataclasses.replace(config, model=self.settings, tokenizer=tokenizer, fsdp_config=sharding)
        if is_adapter_folder(name):
            raise ConfigError(f"{key}: {name} is an adapter; name the model from `llmft export RUN --merge-adapter`.")
        with self._under_its_own_key():
            self._architecture = load_architecture(self.settings)
        if usual_kind(self._architecture) is not kind:
            raise ConfigError(f"{key}: {name} is no {kind.words} model, as the one that trains is; name one that is.")
        if (limit := length_limit(self._architecture, kind)[0]) and limit < (config.max_seq_len or 0):
            raise ConfigError(f"{key}: {name} takes at most {limit:,} tokens; set max_seq_len to that.")

    def require_vocabulary(self, tokenizer: Any, rows: int) -> None:
        """That of the model which trains. Its head may have more or fewer spare `rows`."""
        own, own_rows = self._tokenizer, self._architecture.get_text_config().vocab_size
        if own is None or tokenizer is None:
            is_same = own_rows == rows or (tokenizer is not None and own_rows >= len(tokenizer))
        else:
            is_same = own.get_vocab() == tokenizer.get_vocab()
        if not is_same:
            raise ConfigError(
                f"{self._key}: {self.settings.pretrained_model_name_or_path} has another vocabulary than the model "
                "that trains, so the same ids mean other text; name a model with the same tokenizer."
            )

    def footprint(self, dtype: torch.dtype, device: torch.device, longest: int, **placement: Any) -> Footprint:
        with muted("transformers"):
            model = empty_model(self._architecture, self._kind, self.settings.trust_remote_code)
        self._freeze(model, dtype, torch.device("meta"))
        plan = build_fsdp_plan(model, self._config.fsdp_config, compute_dtype=dtype, **placement)
        return expected_footprint(self._config, model, plan, device, 0, longest)

    def load(self, hardware: Hardware, journal: Journal | None = None) -> LanguageModel:
        """Every rank must call this."""
        tokens = new_tokens(self._tokenizer)
        with self._under_its_own_key():
            inner = load_model(self.settings, self._architecture, self._kind, 0, tokens, hardware.compute_dtype)
            with ranks.together():
                self._freeze(inner, hardware.compute_dtype, hardware.device)
            model, self._hardware = OWN_CLASSES[self._kind](inner).eval(), hardware
            plan = build_fsdp_plan(inner, self._config.fsdp_config, **placement(hardware))
            self.plan: FSDPPlan = plan.with_context(self._context)
            apply_fsdp_plan(model, self.plan, hardware.device, journal)
        return model

    def fast_paths(self, model: LanguageModel, longest: int, packing: Switch, **others: Any) -> FastPaths:
        """Every rank must call this. The model then uses them."""
        hardware, blocks = self._hardware, self.plan.blocks_of(model.model)
        probe = Probe(model, hardware.device, FastPaths(hardware.compute_dtype, row_multiple=hardware.row_multiple))
        settings: Any = {"usual_lengths": [longest], "max_tokens": longest, "compile": False} | others
        settings["context"] = self.plan.dims.context_group()
        with self._under_its_own_key():
            model.use(paths := choose_fast_paths(probe, blocks, longest=longest, packing=packing, **settings), blocks)
        return paths

    @functools.cached_property
    def _tokenizer(self) -> Any:
        with self._under_its_own_key():
            return load_tokenizer(self._config)

    def _freeze(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        prepare_model(model.requires_grad_(False), self.settings, self._kind, dtype, device)
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data = weight.data.to(dtype)
        if self._quantization:
            quantize_blocks(list(find_blocks(model).values()), list(grouped_layers(model).values()), device)

    @contextlib.contextmanager
    def _under_its_own_key(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self._key}: {str(error).removeprefix(f'{SOURCE_KEY}: ')}") from None


def placement(hardware: Hardware) -> dict[str, Any]:
    """This job's, for `build_fsdp_plan`."""
    sizes = {"world_size": ranks.world_size(), "ranks_per_node": dist.get_local_world_size()}
    return sizes | {"compute_dtype": hardware.compute_dtype}
