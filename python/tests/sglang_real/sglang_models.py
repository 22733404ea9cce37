"""Tiny models with random weights, one for each kind of cache."""

import shutil

from sglang_servers import HOME, SMOL

_COMMON = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    # Large enough that attention is sharp, so that a wrong cache gives other tokens.
    "initializer_range": 0.15,
}
_CONFIGS = {
    "llama": ("llama", {}),
    # SmolLM2's cache, with a fraction of its arithmetic.
    "smol-cache": (
        "llama",
        {
            "num_hidden_layers": 30,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "hidden_size": 192,
            "intermediate_size": 64,
        },
    ),
    "mla": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "first_k_dense_replace": 4,
            "moe_layer_freq": 1,
            "kv_lora_rank": 64,
            "q_lora_rank": None,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 32,
            "v_head_dim": 32,
            # SGLang's CPU path has no other for this model.
            "rope_scaling": {
                "type": "yarn",
                "factor": 2.0,
                "original_max_position_embeddings": 2048,
            },
        },
    ),
    "window": (
        "gemma2",
        {
            "head_dim": 32,
            "hidden_act": "gelu_pytorch_tanh",
            "sliding_window": 48,
            "tie_word_embeddings": True,
            "attn_logit_softcapping": None,
            "query_pre_attn_scalar": 32,
        },
    ),
    "recurrent": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention", "conv", "full_attention"],
            "block_auto_adjust_ff_dim": False,
            "tie_word_embeddings": True,
        },
    ),
}


def tiny(name):
    """The model's folder, which the first call makes."""
    import torch
    import transformers

    folder = HOME / f"models/{name}"
    if not (folder / "tokenizer.json").exists():
        kind, fields = _CONFIGS[name]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **_COMMON | fields)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        for file in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copy(f"{SMOL}/{file}", folder)
    return folder
