"""Tiny models of random weights, one for each kind of cache that a CPU can run."""

import json

from servers import MODEL

TINY = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Large weights make the answer depend on every cached token.
    "initializer_range": 0.1,
}
LLAMA = {"model_type": "llama", "head_dim": 32}
WINDOWED = {"model_type": "gemma2", "head_dim": 32, "sliding_window": 64}
LATENT = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 4,
    "q_lora_rank": 64,
}
MAMBA = {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"] * 2,
    "num_local_experts": 0,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
}
QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# In these two, each of two ranks holds one head of every layer: its own, or else a replica.
GEMMA_4 = {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 64,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
MIMO_V2 = {
    "model_type": "mimo_v2_flash",
    "layer_types": ["full_attention", "sliding_attention"] * 2,
    "hybrid_layer_pattern": [0, 1] * 2,
    "mlp_layer_types": ["dense"] * 4,
    "moe_layer_freq": [0] * 4,
    "num_key_value_heads": 1,
    "swa_num_key_value_heads": 2,
    "swa_num_attention_heads": 4,
    # vLLM has no CPU kernel for the real model's keys and values of two sizes.
    **dict.fromkeys(["head_dim", "v_head_dim", "swa_head_dim", "swa_v_head_dim"], 32),
    **dict.fromkeys(["sliding_window", "sliding_window_size"], 64),
    "add_swa_attention_sink_bias": True,
    "layernorm_epsilon": 1e-5,
    "rope_parameters": {
        kind: {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
        for kind in ("full_attention", "sliding_attention")
    },
}


def save(folder, config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | config)).save_pretrained(folder)


def save_adapters(folder):
    """Two LoRA adapters for LLAMA, in the folders a and b."""
    import torch
    from safetensors.torch import save_file

    for adapter in (folder / "a", folder / "b"):
        adapter.mkdir()
        name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
        weights = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(64, 8)}
        save_file(weights, adapter / "adapter_model.safetensors")
        settings = {"r": 8, "lora_alpha": 1, "target_modules": ["v_proj"]}
        (adapter / "adapter_config.json").write_text(json.dumps(settings))


def save_with_eyes(folder):
    """LLaVA around LLAMA, for images of 32 by 32 pixels."""
    import torch
    import transformers as hf
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    image = "<file_sep>"
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        text_config=TINY | LLAMA | {"architectures": ["LlamaForCausalLM"]},
        vision_config=hf.CLIPVisionConfig(
            **vision, num_hidden_layers=2, image_size=32, patch_size=8
        ),
        image_token_index=tokenizer.convert_tokens_to_ids(image),
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM reads the names that published checkpoints have.
    weights = load_file(folder / "model.safetensors")
    published = "vision_tower.", "vision_tower.vision_model."
    weights = {name.replace(*published): weight.clone() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors")
    pixels = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    template = (
        "{% for message in messages %}{% for part in message['content'] %}"
        "{{ part['text'] if part['type'] == 'text' else '<file_sep>' }}{% endfor %}{% endfor %}"
    )
    options = {"image_token": image, "chat_template": template, "num_additional_image_tokens": 1}
    hf.LlavaProcessor(pixels, tokenizer, 8, "default", **options).save_pretrained(folder)
