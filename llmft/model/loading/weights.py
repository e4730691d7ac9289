"""Builds the transformers model: with its weights on rank 0's host, and without any on the other ranks."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PretrainedConfig, PreTrainedModel

from llmft.config import ModelConfig
from llmft.kinds import Kind
from llmft.model.experts.layers import has_stacked_experts
from llmft.model.loading.architecture import SOURCE_KEY
from llmft.model.loading.new_tokens import NewTokens, add_token_rows
from llmft.model.loading.quantized import forget_quantization, load_decoded, load_deferred, quantization_of
from llmft.model.loading.source_files import mapped_tensors, weight_files
from llmft.model.loading.ties import note_untied_head, tie, tied_names
from llmft.parallel import ranks
from llmft.runtime import ConfigError, compat, listed, muted, say
from llmft.runtime.hub import loading_errors

# Older checkpoints store constants that models now compute.
STORED_CONSTANT = re.compile(r"\.((attn|attention)\.bias|masked_bias|causal_mask|inv_freq|position_ids)$")
# BERT and its kin are stored with a head for their second pretraining task.
_SENTENCE_HEAD = re.compile(r"(^|\.)(pooler|seq_relationship|sop_classifier)\.")
_LACKING = ("missing_keys", "mismatched_keys")


def load_model(
    config: ModelConfig,
    architecture: PretrainedConfig,
    kind: Kind,
    seed: int,
    new_tokens: NewTokens | None = None,
    dtype: torch.dtype = torch.float32,
    maps_matrices: bool = False,
) -> PreTrainedModel:
    """Every rank must call this. `apply_fsdp_plan` later sends rank 0's weights to the others.

    A `dtype` below fp32 is for a base that will be frozen, and only spares the host a larger copy of stored weights.
    If it `maps_matrices`, they stay in their files and in their type until they are read, and take no memory.
    In both cases, and under an adapter, weights that are stacked or decoded are `Deferred`.
    """
    # Building a model writes to its config.
    architecture = copy.deepcopy(architecture)
    defers = compat.MAPS_WEIGHTS and (maps_matrices or dtype != torch.float32 or config.peft_config is not None)
    maps_matrices = maps_matrices and not new_tokens
    with ranks.together(), loading_errors(SOURCE_KEY, config.pretrained_model_name_or_path), muted("transformers"):
        if ranks.rank() > 0:
            model = empty_model(architecture, kind, config.trust_remote_code)
        elif config.pretrained:
            with _matrices_as_stored(config) if maps_matrices else contextlib.nullcontext():
                model = _from_pretrained(config, architecture, kind, dtype, seed, defers)
        else:
            torch.manual_seed(seed)
            model = _from_config(architecture, kind, config.trust_remote_code)
    forget_quantization(vars(model.config))
    # What is tied follows from the weights, not from the config: the two can disagree.
    tie(model, ranks.from_rank_zero(tied_names(model.named_parameters(remove_duplicate=False))))
    # Loading may thaw a weight that the model's constructor freezes.
    frozen = ranks.from_rank_zero({name for name, weight in model.named_parameters() if not weight.requires_grad})
    for name, weight in model.named_parameters():
        # FSDP cannot reduce an empty gradient.
        weight.requires_grad_(name not in frozen and weight.numel() > 0)
    note_untied_head(model)
    add_token_rows(model, new_tokens or {})
    return model


def empty_model(
    architecture: PretrainedConfig, kind: Kind, trust_remote_code: bool, **arguments: Any
) -> PreTrainedModel:
    """With its parameters on the meta device."""
    with _parameters_on_meta():
        return _from_config(architecture, kind, trust_remote_code, **arguments)


def _from_config(
    architecture: PretrainedConfig, kind: Kind, trust_remote_code: bool, **arguments: Any
) -> PreTrainedModel:
    if trust_remote_code and (commit := _commit_of_own_code(kind, architecture)):
        arguments["code_revision"] = commit
    return kind.auto_class(architecture).from_config(
        architecture, dtype=torch.float32, trust_remote_code=trust_remote_code, **arguments
    )


def _commit_of_own_code(kind: Kind, architecture: PretrainedConfig) -> str | None:
    """The config's, where transformers will fetch a model's code from the same repository. It would take the newest."""
    if "--" in getattr(architecture, "auto_map", {}).get(kind.auto_name, "--"):
        return None
    known = kind.known_classes.get(type(architecture), None)
    # transformers 5 fetches it only once, and then refuses the argument.
    is_fetched = known and known.__module__.startswith("transformers_modules.") and transformers.__version__ >= "5"
    return None if is_fetched else compat.commit_of(architecture)


def _from_pretrained(
    config: ModelConfig, architecture: PretrainedConfig, kind: Kind, dtype: torch.dtype, seed: int, defers: bool
) -> PreTrainedModel:
    own_class = _class_to_defer(config, architecture, kind) if defers else None
    model, report = (load_deferred if own_class else load_decoded)(
        own_class or kind.auto_class(architecture),
        config.pretrained_model_name_or_path,
        architecture,
        revision=config.revision,
        dtype=dtype,
        trust_remote_code=config.trust_remote_code,
        output_loading_info=True,
        # Reported below, by name.
        ignore_mismatched_sizes=True,
    )
    report["mismatched_keys"] = [each if isinstance(each, str) else each[0] for each in report["mismatched_keys"]]
    if new_parts := tuple(f"{name}." for name in kind.new_parts(model)):
        lacking = sorted(name for key in _LACKING for name in report[key] if name.startswith(new_parts))
        _draw(model, lacking, seed)
        report |= {key: set(report[key]) - set(lacking) for key in _LACKING}
        # The source's own head.
        report["unexpected_keys"] = [
            name for name in report["unexpected_keys"] if name.startswith(f"{model.base_model_prefix}.")
        ]
    _require_exact_match(report, config)
    return model


def _class_to_defer(config: ModelConfig, architecture: PretrainedConfig, kind: Kind) -> type | None:
    """The model's, if it has weights to stack or decode. One that brings its own code needs the auto class."""
    if config.trust_remote_code and getattr(architecture, "auto_map", None):
        return None
    with torch.device("meta"):
        model = _from_config(copy.deepcopy(architecture), kind, config.trust_remote_code)
    return type(model) if has_stacked_experts(model) or quantization_of(architecture) else None


def _draw(model: Any, names: list[str], seed: int) -> None:
    """By the seed alone, where transformers' own values depend on its release and on the type."""
    generator, spread = (
        torch.Generator().manual_seed(seed),
        getattr(model.config.get_text_config(), "initializer_range", 0.02),
    )
    for weight in (weight for weight in map(model.get_parameter, names) if weight.ndim > 1):
        weight.data = torch.randn(weight.shape, generator=generator) * spread
    if names:
        say(f"New weights: {listed(names, 'and')}")


def _require_exact_match(report: dict[str, Any], config: ModelConfig) -> None:
    place = f"{SOURCE_KEY}: {config.pretrained_model_name_or_path}"
    fix = "check model.config_overrides and the files, or set model.pretrained=false for random weights"
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"{place} lacks the weights {listed(missing, 'and', limit=4)}; {fix}.")
    if resized := sorted(report["mismatched_keys"]):
        raise ConfigError(f"{place} has other shapes than its config for {listed(resized, 'and', limit=4)}; {fix}.")
    if unused := sorted(name for name in report["unexpected_keys"] if not STORED_CONSTANT.search(name)):
        problem = f"{place} has weights that the model does not use: {listed(unused, 'and', limit=4)}"
        if not config.allow_unused_weights and not all(map(_SENTENCE_HEAD.search, unused)):
            raise ConfigError(f"{problem}; check its config, or set model.allow_unused_weights=true to leave them out.")
        say(f"{problem}. They do not train.")


def _matrices_as_stored(config: ModelConfig) -> contextlib.AbstractContextManager[Any]:
    stored = (tensor for file in weight_files(config) for tensor in mapped_tensors(file).values())
    dtypes = {tensor.dtype for tensor in stored if tensor.ndim > 1 and tensor.is_floating_point()}
    if dtypes not in ({torch.bfloat16}, {torch.float16}) or not compat.MAPS_WEIGHTS:
        return contextlib.nullcontext()

    def narrowed(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        # Others may be constants that the model works out in fp32.
        is_table = type(module) is nn.Embedding or type(module).__name__.endswith("WordEmbedding")
        is_learned = is_table or type(module) is nn.Linear or hasattr(module, "num_experts")
        if parameter is None or not (is_learned and parameter.is_meta and parameter.ndim > 1):
            return parameter
        parameter.data = parameter.data.to(next(iter(dtypes)))
        return parameter

    return register_module_parameter_registration_hook(narrowed)  # type: ignore[arg-type]


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    # Not `torch.device("meta")`, which would also empty the constants that a model keeps in plain attributes.
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
