"""Tiny random models and tokenizers."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

needs_current = pytest.mark.skipif(transformers.__version__ < "5", reason="it is of the current stack")
# No dimension divides by 3, so shards are uneven.
VOCAB_SIZE = 131
_COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_LLAMA = _SIZES | {"intermediate_size": 40, "num_key_value_heads": 2}
_NO_PDROP = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_GEMMA = _LLAMA | {"head_dim": 8, "sliding_window": 8, "query_pre_attn_scalar": 8}

CORE_FAMILIES = {
    "opt": _SIZES | {"ffn_dim": 40, "word_embed_proj_dim": 16, "dropout": 0.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "codegen": _SIZES | _NO_PDROP | {"rotary_dim": 4},
    "gpt2": _SIZES | _NO_PDROP,
    "gpt_neox": _SIZES | {"intermediate_size": 40},
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 1.0},
}
OTHER_FAMILIES = {
    "cohere": _LLAMA | {"logit_scale": 0.3},
    "falcon": _SIZES,
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 8,
    },
    "gptj": _SIZES | _NO_PDROP | {"rotary_dim": 4},
    "granite": _LLAMA | {"logits_scaling": 8.0, "attention_multiplier": 0.5},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "mistral": _LLAMA | {"sliding_window": 8},
    "mixtral": _LLAMA | {"num_local_experts": 8, "num_experts_per_tok": 1},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4, "max_seq_len": 256},
    "olmo2": _LLAMA,
    "phi": _LLAMA,
    "phi3": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
    "qwen3_moe": _LLAMA | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
ODD_FAMILIES = {
    "bert": _SIZES
    | {"intermediate_size": 40, "is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt_oss": _LLAMA | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "llama4_text": _LLAMA
    | {"head_dim": 8, "intermediate_size_mlp": 40, "num_local_experts": 2, "attention_chunk_size": 8}
    | {"no_rope_layers": [1, 0], "floor_scale": 50, "attn_scale": 1.0},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 3, "rescale_every": 1},
    "xglm": {
        "d_model": 32,
        "num_layers": 2,
        "attention_heads": 4,
        "ffn_dim": 40,
        "dropout": 0.0,
        "attention_dropout": 0.0,
    },
}
_DELTA = _LLAMA | {
    **{"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_MROPE = {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
# Those of the current stack. Each has every kind of layer that the real one has.
HYBRID_FAMILIES = {
    "qwen3_5_text": _DELTA | _MROPE,
    "qwen3_5_moe_text": _DELTA | _MROPE | _EXPERTS | _SHARED_EXPERT,
    "qwen3_next": _DELTA | _EXPERTS | _SHARED_EXPERT,
    "gemma4_text": _LLAMA
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
    # The norms scale its scores. With the usual epsilon, a plain loop in fp32 ends 8e-5 from one in fp64.
    | {"head_dim": 8, "global_head_dim": 16, "num_kv_shared_layers": 2, "rms_norm_eps": 0.5}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8, "conv_bias": True},
    "nemotron_h": _LLAMA
    | {"num_hidden_layers": 4, "layers_block_type": ["mamba", "attention", "moe", "mlp"], "head_dim": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 4, "chunk_size": 8}
    | {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    "granitemoehybrid": _LLAMA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16}
    | {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
}
_BART = {"d_model": 32, "max_position_embeddings": 256, "dropout": 0.0, "decoder_start_token_id": 2} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 40}.items()
}
SEQ2SEQ_FAMILIES = {
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 40,
        "num_layers": 2,
        "num_heads": 4,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
    "bart": _BART,
    "m2m_100": _BART | {"attention_dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
}
MASKED_FAMILIES = {
    "distilbert": _SIZES | {"hidden_dim": 40, "dropout": 0.0, "attention_dropout": 0.0},
    "roberta": ODD_FAMILIES["bert"] | {"is_decoder": False},
}
_FAMILIES = CORE_FAMILIES | OTHER_FAMILIES | ODD_FAMILIES | HYBRID_FAMILIES | SEQ2SEQ_FAMILIES | MASKED_FAMILIES

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_config(family, **overrides):
    return transformers.AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | overrides)


def auto_class(family):
    if family in SEQ2SEQ_FAMILIES:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForMaskedLM if family in MASKED_FAMILIES else transformers.AutoModelForCausalLM


def tiny_model(family, **overrides):
    """With weights large enough for attention, soft caps and biases to matter."""
    torch.manual_seed(0)
    model = auto_class(family).from_config(tiny_config(family, **overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def tiny_tokenizer(style="byte_level", adds_bos=True, chat_template=None):
    """`byte_level` as in GPT-2, or `prefix_space` as in Llama 2. Pad and EOS are one token."""
    tokenizer = Tokenizer(models.BPE())
    if style == "byte_level":
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = [*map(chr, range(33, 127)), "\n", "é"]
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 50, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["ab ab ab the user and the assistant say hello, please answer"] * 3, trainer)
    steps = [processors.ByteLevel(trim_offsets=True)] if style == "byte_level" else []
    if adds_bos:
        steps.append(processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)]))
    tokenizer.post_processor = processors.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def save_with_tokenizer(family, folder, chat_template=None):
    tokenizer = tiny_tokenizer(chat_template=chat_template)
    if family in MASKED_FAMILIES:
        tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tiny_model(family, vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
