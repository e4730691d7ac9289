"""Writes a model, sharded or not, as a folder for plain `from_pretrained`."""

import copy
import shutil
from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig, PreTrainedModel

from llmft.console import muted
from llmft.model.causal_lm import CausalLM
from llmft.parallel import ranks
from llmft.parallel.shard import reshard


def export_model(model: CausalLM, folder: Path, dtype: torch.dtype, stop_token_ids: Collection[int] = ()) -> None:
    """Every rank must call this. A GPU holds one whole tensor at a time, and only rank 0's host holds them all."""
    reshard(model)
    tensors = _tensors_on_rank_zero(model.model, dtype)
    with ranks.together():
        if ranks.rank() == 0:
            # A folder under the final name is always whole.
            partial = folder.with_name(f"{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            with muted("transformers"):
                _save(model.model, tensors, partial, dtype, stop_token_ids)
                if model.tokenizer is not None:
                    model.tokenizer.save_pretrained(partial)
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)


def _tensors_on_rank_zero(model: nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    tensors = model.state_dict(keep_vars=True)
    # By identity, so that tied weights are still one tensor when transformers looks for them.
    on_host: dict[int, torch.Tensor] = {}
    for identity, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        whole = tensor.detach().to(dtype) if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor
        whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
        if ranks.rank() == 0:
            on_host[identity] = whole.cpu()
    return {name: on_host[id(tensor)] for name, tensor in tensors.items()} if on_host else {}


def _save(
    model: PreTrainedModel,
    tensors: dict[str, torch.Tensor],
    folder: Path,
    dtype: torch.dtype,
    stop_token_ids: Collection[int],
) -> None:
    generation = getattr(model, "generation_config", None)
    # transformers loads generation settings that it refuses to save, such as a temperature without sampling.
    model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=tensors, max_shard_size="5GB")
    finally:
        model.generation_config = generation  # type: ignore[assignment]
    if generation is not None:
        _with_stop_tokens(generation, stop_token_ids).to_json_file(folder / "generation_config.json")
    # save_pretrained has recorded the master weights' dtype.
    config = copy.deepcopy(model.config)
    config.dtype = config.get_text_config().dtype = dtype
    config.save_pretrained(folder)
    # safetensors makes its files readable by their owner alone.
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", weights)


def _with_stop_tokens(generation: GenerationConfig, stop_token_ids: Collection[int]) -> GenerationConfig:
    generation = copy.deepcopy(generation)
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else list(known or [])
    if added := sorted(set(stop_token_ids) - set(known)):
        generation.eos_token_id = known + added
    return generation
