"""Config values that the general rules in `shapes.py` get wrong or miss, by model type or class."""

_LINEAR = ["linear_attention", "full_attention"] * 2
_GEMMA4 = {"global_head_dim": 32, "final_logit_softcapping": 4.0, "num_kv_shared_layers": 2}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [3, 3, 2]}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
_MROPE_TYPES = (
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "glm4v_text",
    "glm_ocr_text",
    "paddleocr_vl_text",
)

OVERRIDES = {
    **{model_type: {"rope_parameters": _MROPE} for model_type in _MROPE_TYPES},
    "bamba": {"attn_layer_indices": [1, 3], "mamba_d_head": 16},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _MROPE, "sliding_attention": _MROPE}
    },
    "DbrxAttentionConfig": {"rope_theta": 10000.0, "clip_qkv": 2.0},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "dots3_note_text": {
        "head_dim": 24,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 48,
        "swa_head_dim": 32,
        "swa_qk_nope_head_dim": 24,
        "swa_v_head_dim": 12,
    },
    "emu3": {"vocabulary_map": {"<image>": 262, "<|extra_200|>": 263}},
    "emu3_vqgan": {
        "base_channels": 32,
        "channel_multiplier": [1, 2],
        "codebook_size": 16,
        "num_res_blocks": 1,
    },
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.5, 0.0] * 2},
    "gemma4_text": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _LINEAR, "position_embedding_type": "rope"},
    "hrm_text": {"num_hidden_layers": 1, "L_cycles": 2},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 2,
    },
    "mllama_text_model": {"cross_attention_layers": [2]},
    "nemotron_h": {"sliding_window": None},
    # Its window is off by default, and its attention layers would not pass one on.
    "qwen2_moe": {"use_sliding_window": False, "layer_types": None},
    "qwen4_exp_text": {"ple_layer_ids": [1], "eos_token_id": 2},
    "reformer": {
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [8, 16],
        "attn_layers": ["local", "lsh"],
        "hash_seed": 0,
    },
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid", "hybrid_sliding"] * 2},
}
