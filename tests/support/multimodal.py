"""Tiny multimodal checkpoints, with the files that the real ones come with."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import CHATML, tiny_tokenizer

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "qwen3_5": {
        "text_config": {
            "layer_types": ["linear_attention", "full_attention"],
            **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
            **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
            "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]},
        },
        "vision_config": {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16},
    },
    "gemma3": {
        "text_config": _SLIDING | {"query_pre_attn_scalar": 8},
        "vision_config": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
        "mm_tokens_per_image": 4,
    },
    "mistral3": {
        "text_config": {"model_type": "mistral"},
        "vision_config": {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
    },
    "gemma4": {
        "text_config": {
            **{"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2, "sliding_window": 8},
            **{"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320},
            "num_kv_shared_layers": 2,
        },
        "vision_config": {
            **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
            "position_embedding_size": 16,
        },
    },
}
_PROCESSORS = {
    "qwen3_5": (
        "Qwen3VLProcessor",
        {"image_processor": "Qwen2VLImageProcessor", "video_processor": "Qwen3VLVideoProcessor"},
    ),
    "gemma3": ("Gemma3Processor", {"image_processor": "Gemma3ImageProcessor"}),
    "mistral3": ("PixtralProcessor", {"image_processor": "PixtralImageProcessor"}),
    "gemma4": (
        "Gemma4Processor",
        {
            "image_processor": "Gemma4ImageProcessor",
            "video_processor": "Gemma4VideoProcessor",
            "feature_extractor": "Gemma4AudioFeatureExtractor",
        },
    ),
}
_MEDIA_TOKENS = [f"{name}_token" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")]


def save_multimodal(family, folder, dtype=torch.float32):
    tokenizer = tiny_tokenizer(chat_template=CHATML)
    tokenizer.save_pretrained(folder)
    named = {name: f"<{name}>" for name in _MEDIA_TOKENS}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    name, parts = _PROCESSORS[family]
    parts = {key: getattr(transformers, part)() for key, part in parts.items()}
    getattr(transformers, name)(tokenizer=tokenizer, chat_template=CHATML, **parts).save_pretrained(folder)

    settings = FAMILIES[family] | {
        "text_config": _TEXT | {"vocab_size": 320} | FAMILIES[family]["text_config"],
        "vision_config": _VISION | FAMILIES[family]["vision_config"],
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.to(dtype).save_pretrained(folder)
    if family == "qwen3_5":
        # A head for speculative decoding, which no class of transformers' loads.
        tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(32, 64).to(dtype)}
        save_file(
            {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
        )
    (folder / "LICENSE").write_text("Its terms.")
    (folder / "preprocessor_config.json").write_text(json.dumps(parts["image_processor"].to_dict(), default=str))
    return folder
