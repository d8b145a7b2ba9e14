"""What the general rules in `shapes` get wrong or leave off, by the config's model type."""

_SLIDING = ["sliding_attention", "full_attention"] * 2
_LINEAR = ["linear_attention", "full_attention"] * 2
_GEMMA4 = {"global_head_dim": 32, "final_logit_softcapping": 4.0}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2}

OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3], "mamba_d_head": 16},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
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
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.5, 0.0] * 2},
    "gemma4_text": _GEMMA4 | {"num_kv_shared_layers": 2},
    "gemma4_unified_text": _GEMMA4 | {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _LINEAR, "position_embedding_type": "rope"},
    "hrm_text": {"num_hidden_layers": 1, "L_cycles": 2},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1},
}
