"""Sources that are published quantized. transformers decodes them as they load, and they train as any other."""

import functools
import importlib.util
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from llmft.model.loading.deferred import Deferred, deferring
from llmft.runtime import ConfigError, compat

KEY = "quantization_config"
DECODED_DTYPE = torch.bfloat16
_BITSANDBYTES = "bitsandbytes"
_METHODS = ("fp8", "mxfp4", _BITSANDBYTES)
# What a file holds beside a weight's codes, or in place of them, is named by the weight and one of these.
_PART = re.compile(r"(.*?)(_scale_inv|_blocks|_scales|\.(?:nested_)?(?:absmax|quant_map)|\.quant_state\.\w+)?")
_FOR_ACTIVATIONS = ("activation_scale", "input_scale", "qscale_act")
_OTHER_SCALES = ("scale", "qscale_weight")

Parts = dict[str, torch.Tensor]


def quantization_of(architecture: Any) -> dict[str, Any] | None:
    found = getattr(architecture, KEY, None) or getattr(architecture.get_text_config(), KEY, None)
    # Older files of bitsandbytes' name no method.
    return found and {"quant_method": _BITSANDBYTES if found.get("load_in_4bit") else None} | found


def require_decodable(architecture: Any, place: str) -> None:
    if not (settings := quantization_of(architecture)):
        return
    method = settings["quant_method"]
    if method not in _METHODS or settings.get("load_in_8bit"):
        raise ConfigError(
            f"{place} is quantized by {'8-bit ' * bool(settings.get('load_in_8bit'))}{method}, and llmft decodes only "
            "FP8, MXFP4 and 4-bit bitsandbytes; name the unquantized model."
        )
    if transformers.__version__ < "5":
        raise ConfigError(f"{place} is quantized; name the unquantized model, or upgrade: {compat.GET_CURRENT_STACK}.")
    text = architecture.get_text_config()
    if method == _BITSANDBYTES and getattr(text, "num_experts_per_tok", None):
        raise ConfigError(
            f"{place} has experts, which transformers cannot decode from {method}; name the unquantized model."
        )
    if method == _BITSANDBYTES and importlib.util.find_spec(method) is None:
        raise ConfigError(f"{place} needs {method} to be decoded; run `pip install {method}`.")


def load_decoded(auto_class: Any, name: str, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model and the loading's report. This changes `config`."""
    is_quantized = quantization_of(config)
    model, report = _load(auto_class, name, config, False, options)
    # Some come in 16 bits, whatever was asked for.
    for weight in (weight for weight in model.parameters() if weight.itemsize == 2 and is_quantized):
        weight.data = weight.data.to(options["dtype"])
    return model, report


def load_deferred(own_class: Any, name: str, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The same by a model's own class. Weights that are stacked or decoded are `Deferred`, and some are in 16 bits."""
    # The class may be that of a multimodal model's text alone.
    if own_class.config_class is type(text := config.get_text_config()) and text is not config:
        if settings := quantization_of(config):
            setattr(text, KEY, settings)
        config = text
    # bitsandbytes' layers load as they are stored.
    stays_coded = (quantization_of(config) or {}).get("quant_method") == _BITSANDBYTES
    return _load(own_class if stays_coded else deferring(own_class), name, config, True, options)


def _load(auto_class: Any, name: str, config: Any, defers: bool, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if not (settings := quantization_of(config)):
        return auto_class.from_pretrained(name, config=config, **options)
    if settings["quant_method"] == _BITSANDBYTES:
        model, report = auto_class.from_pretrained(name, config=config, device_map="cpu", **options)
        model = _with_deferred_layers(model, options["dtype"]) if defers else model.dequantize(options["dtype"])
        # Loading has frozen the quantized layers' biases.
        model.requires_grad_()
    else:
        setattr(config, KEY, settings | {"dequantize": True})
        model, report = auto_class.from_pretrained(name, config=config, **options)
    weights = dict(model.named_parameters())
    if coded := sorted(key for key in report["unexpected_keys"] if key.removesuffix("_scale_inv") in weights):
        raise ConfigError(f"{name}: transformers does not apply {coded[0]} to its weight; name the unquantized model.")
    return model, report


def _with_deferred_layers(model: Any, dtype: torch.dtype) -> Any:
    from bitsandbytes.nn import Linear4bit
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    for name, layer in [(name, layer) for name, layer in model.named_modules() if isinstance(layer, Linear4bit)]:
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        decode = functools.partial(dequantize_bnb_weight, layer.weight)
        weight = Deferred.of(plain.weight.shape, layer.weight.quant_state.dtype, decode).to(dtype)
        plain.weight, plain.bias = nn.Parameter(weight), layer.bias
        model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)
    return model


def forget_quantization(settings: dict[str, Any]) -> None:
    """In a config's values, and in those of its parts."""
    settings.pop(KEY, None)
    for part in settings.values():
        if isinstance(part, dict | transformers.PretrainedConfig):
            forget_quantization(part if isinstance(part, dict) else vars(part))


def split_quantized(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, Parts]]:
    """A quantized source's plain tensors, and for each of its other weights the parts by their suffix."""
    weights: dict[str, Parts] = defaultdict(dict)
    for name in (name for name in tensors if not name.endswith(_FOR_ACTIVATIONS)):
        weight, suffix = _PART.fullmatch(name).groups("")  # type: ignore[union-attr]
        layer, _, last = name.rpartition(".")
        if last in _OTHER_SCALES and (codes := tensors.get(f"{layer}.weight")) is not None and codes.itemsize == 1:
            weight, suffix = f"{layer}.weight", "_scale_inv"
        weights[weight][suffix] = tensors[name]
    quantized = {name: parts for name, parts in weights.items() if len(parts) > 1}
    plain = {name + suffix: part for name in weights.keys() - quantized for suffix, part in weights[name].items()}
    if coded := sorted(name for name, tensor in plain.items() if tensor.is_floating_point() and tensor.itemsize == 1):
        raise ConfigError(f"model: {coded[0]} is in FP8, and llmft finds no scale for it; name the unquantized model.")
    return plain, quantized


def decoded(parts: Parts, settings: dict[str, Any]) -> torch.Tensor:
    """A weight that the model does not load, such as a tower's."""
    if settings["quant_method"] == _BITSANDBYTES:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = {suffix.removeprefix("."): part for suffix, part in parts.items() if suffix}
        return dequantize_4bit(parts[""], QuantState.from_dict(state, torch.device("cpu"))).to(DECODED_DTYPE)
    if "_blocks" in parts:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(parts["_blocks"], parts["_scales"], dtype=DECODED_DTYPE)
    codes, scales = parts[""].float(), parts["_scale_inv"].float()
    for dim, size in zip((-2, -1), settings.get("weight_block_size") or (), strict=False):
        scales = scales.repeat_interleave(size, dim).narrow(dim, 0, codes.shape[dim])
    return (codes * scales).to(DECODED_DTYPE)
