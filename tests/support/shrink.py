"""Makes a tiny model of any architecture, by guessing from the names of its config's keys."""

import re

import torch
import transformers

from tests.support.models import VOCAB_SIZE

_VOCABULARY, _MOST_PARAMETERS = 160, 16_000_000
_LAYERS = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth|num_blocks"
_SIZES = {
    r"(src_|tgt_|entity_|decoder_|encoder_|text_|unpadded_)?vocab_size(_per_layer_input)?": _VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|lru_width|d_latents": 64,
    r"(input|output)_embedding_size|(cross_)?attention_hidden_size|(pooler|true)_hidden_size": 64,
    r"intra_bottleneck_size": 64,
    r"(num_|n_)?(encoder_|decoder_)?(attention_|query_)?heads?|(num_|n_)?(key_value|kv)_heads": 4,
    r"(global_)?head_dim|d_kv|d_head|kv_channels|attention_head_(dim|size)|dim_head": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dim_ff|dff|n_inner|d_inner|hidden_dim|feed_forward_size": 48,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_shared_experts|n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(q|kv|o)_lora_rank|rotary_dim|hidden_size_per_layer_input|(mamba_|ssm_)?(d_state|state_size)": 8,
    r"qk_(rope|nope)_head_dim": 8,
    r"v_head_dim|qk_head_dim|linear_(key|value)_head_dim|(mamba_)?chunk_size": 16,
    r"linear_num_(key|value)_heads": 4,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_(d_head|head_?dim)": 16,
    r"mamba_d_ssm": 128,
    r"(mamba_)?n_?groups": 1,
    r"sliding_window|attention_chunk_size|attention_window": 16,
    r"max_(source_|target_|encoder_|decoder_)?position(s|_embeddings)|n_positions": 256,
    r"num_nextn_predict_layers": 0,
}
_ALWAYS_SET = re.compile(r"num_experts_per_tok|n_routed_experts|n_shared_experts|vocab_size")
_LEFT_OUT = ("transformers_version", "model_type", "_name_or_path", "output_attentions", "per_layer_config")
# The default configs of these lack a kind of layer that the published models have.
_REAL_LAYERS = {
    **{name: ["conv", "full_attention"] for name in ("lfm2", "lfm2_moe")},
    "granitemoehybrid": ["mamba", "attention"],
}
_CHANCE = re.compile(r".*(drop|jitter).*")
# One after another, until a model runs.
_ATTEMPTS = [
    {},
    {r"(num_|n_)?(key_value|kv)_heads|head_dim": "always"},
    {r"head_dim": 8},
    {r"num_heads": 8},
    {r"num_experts_per_tok": 1},
    {r"attention_hidden_size": 128, r"attention_head_dim|kv_channels": 32},
    {r"(global_)?head_dim|qk_(rope|nope)_head_dim|v_head_dim|qk_head_dim": "unchanged"},
]


def shrunk_models(model_type, auto_class):
    """Some guesses, with weights large enough to matter."""
    for attempt in _ATTEMPTS:
        for keeps_derived in (False, True):
            try:
                config = _shrunk(transformers.AutoConfig.for_model(model_type), attempt, keeps_derived)
                if auto_class is transformers.AutoModelForCausalLM:
                    config.is_decoder, config.is_encoder_decoder = True, False
                if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
                    config.decoder_start_token_id = 1
                with torch.device("meta"):
                    if auto_class.from_config(config).num_parameters() > _MOST_PARAMETERS:
                        continue
                torch.manual_seed(0)
                model = auto_class.from_config(config, dtype=torch.float32)
            except Exception:
                continue
            with torch.no_grad():
                for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                    weight.add_(torch.randn_like(weight), alpha=0.03)
            yield model
            with torch.no_grad():
                for weight in model.parameters():
                    weight.mul_(0.4)
            yield model


def _shrunk(config, attempt, keeps_derived):
    values = {key: value for key, value in config.to_dict().items() if key not in _LEFT_OUT}
    layers = max(
        (value for key, value in values.items() if re.fullmatch(_LAYERS, key) and type(value) is int), default=0
    )
    patterns = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == layers > 3}
    if config.model_type in _REAL_LAYERS:
        patterns = {"layer_types": _REAL_LAYERS[config.model_type]}
        values |= patterns
    kept = _layers_of_each_kind(patterns)
    sharing = _layers_of_each_kind({"": values["layer_types"]}) if "num_kv_shared_layers" in values else []
    kept = (sharing * 2) or kept
    for key, value in values.items():
        if isinstance(part := vars(config).get(key), transformers.PretrainedConfig):
            values[key] = _shrunk(part, attempt, keeps_derived).to_dict()
        elif key in patterns:
            values[key] = [value[at] for at in kept]
        elif key == "num_kv_shared_layers":
            values[key] = len(sharing)
        elif re.fullmatch(_LAYERS, key) and type(value) is int:
            values[key] = len(kept)
        else:
            values[key] = _value(key, value, attempt)
    if not keeps_derived:
        values = {key: value for key, value in values.items() if key in patterns or value != vars(config).get(key)}
    return type(config).from_dict(values)


def _layers_of_each_kind(patterns):
    kinds = list(map(str, zip(*patterns.values(), strict=True)))
    firsts = sorted({kinds.index(kind) for kind in kinds})[:4]
    return firsts if len(firsts) > 1 else [0, 1]


def _value(key, value, attempt):
    if _CHANCE.fullmatch(key) and type(value) is float:
        return 0.0
    if re.fullmatch(r".*token_(id|index)", key) and type(value) is int and value > 2:
        return VOCAB_SIZE + 10 + value % 19
    if value is None and key in ("decoder_start_token_id", "pad_token_id"):
        return 1
    special = next((change for pattern, change in attempt.items() if re.fullmatch(pattern, key)), None)
    if special == "unchanged" or (type(value) is not int and special != "always" and not _ALWAYS_SET.fullmatch(key)):
        return value
    if type(special) is int:
        return special
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
