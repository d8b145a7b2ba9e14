"""Shrinks the default config of any model type, mostly by the names of its fields."""

import copy
import dataclasses
import itertools
import zlib

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.sweep.overrides import OVERRIDES

MODEL_TYPES = sorted(
    {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)
VOCAB_SIZE = 264
FIRST_SPECIAL_TOKEN = 250
MAX_LENGTH = 128
LAYERS = 4
WINDOW = 20
ORIGINAL_LENGTH = 16


def _by_name(table):
    return {name: value for names, value in table.items() for name in names.split()}


# A field that is None by default stays so, as the config derives it or the feature is off.
_SHRUNK = _by_name(
    {
        # These are the widths.
        "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size": VOCAB_SIZE,
        "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim": 64,
        "out_hidden_size hidden_size_global backbone_hidden_size adapter_in_dim": 64,
        "adapter_out_dim adapter_input_size projector_input_dim projector_output_dim": 64,
        "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim d_ff dff": 96,
        "decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff d_inner feed_forward_size": 96,
        "first_dense_intermediate_size mlp_only_intermediate_size mlp_dim": 96,
        "input_embedding_size output_embedding_size shape_embed_dim pronunciation_embed_dim": 32,
        "hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank loop_gate_rank": 8,
        "prompt_mid_dim router_hidden_size output_channels downsample_hidden_size": 32,
        "shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab": 300,
        "ngram_vocab_size_base": 300,
        "split_ngram_parts heads_per_ngram": 2,
        # These are the depths.
        "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers": LAYERS,
        "encoder_layers num_encoder_layers num_blocks": LAYERS,
        "depth conf_num_hidden_layers num_global_layers": 1,
        "max_window_layers no_rope_layer_interval sliding_window_pattern": 2,
        "global_attn_every_n_layers global_attention_every_n_layers attn_layer_period": 2,
        "layer_group_size n_layers_per_attn_res_block": 2,
        "attn_layer_offset first_k_dense_replace num_dense_layers": 1,
        # These shape attention.
        "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads": 4,
        "decoder_attention_heads encoder_attention_heads num_decoder_attention_heads": 4,
        "num_encoder_attention_heads": 4,
        "kv_n_heads swa_num_key_value_heads": 2,
        "d_head dim_head d_kv kv_channels attention_head_size swa_head_dim": 16,
        "query_pre_attn_scalar": 12,
        "rotary_dim qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "kv_lora_rank q_lora_rank o_lora_rank": 32,
        "o_groups": 2,
        # These shape the experts.
        "num_experts num_local_experts moe_num_experts": 8,
        "num_experts_per_token moe_k moe_topk moe_top_k zero_expert_num": 2,
        "n_group num_expert_group": 2,
        "topk_group": 1,
        "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size": 32,
        "shared_intermediate_size shared_experts_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        # These shape recurrent state.
        "linear_key_head_dim linear_head_dim mamba_head_dim": 16,
        "linear_value_head_dim": 24,
        "linear_num_key_heads n_groups mamba_n_groups": 2,
        "linear_num_value_heads linear_num_heads": 4,
        "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size": 8,
        "mamba_d_ssm": 128,
        # These make options that depend on the position act within a short sequence.
        "max_position_embeddings n_positions n_ctx max_seq_len context_length": MAX_LENGTH,
        "max_target_positions max_source_positions model_max_length": MAX_LENGTH,
        "sliding_window_size window_size attention_window_size keep_window_size": WINDOW,
        "local_attention_window_len rel_extent": WINDOW,
        "local_attention": 2 * WINDOW,
        "attention_chunk_size chunk_size mamba_chunk_size block_size floor_scale": 16,
        "original_max_position_embeddings": ORIGINAL_LENGTH,
        "attn_scale log_scaling_alpha": 0.5,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping logits_soft_cap output_logit_soft_cap": 4.0,
        "swiglu_limit": 2.0,
        "index_topk index_head_dim index_pool_size": 16,
        "index_block_size index_compression": 4,
        "index_num_local_tokens index_num_sink_tokens index_topk_blocks": 4,
        # An indexer with few heads scores many tokens as 0, and its top-k breaks the ties at will.
        "index_n_heads": 32,
    }
)
# These are set wherever a config has the field, which turns on windows and grouped queries.
_FORCED = {
    "is_decoder": True,
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "log_scaling_n_floor": 16,
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_LAYER_KINDS = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types")
_ROPES = {
    "yarn": {"factor": 8.0, "original_max_position_embeddings": ORIGINAL_LENGTH},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": ORIGINAL_LENGTH,
    },
    "linear": {"factor": 4.0},
}


def variants(model_type):
    """`default`, and one more kind of RoPE for a type that has RoPE parameters."""
    text_config = tiny_config(model_type).get_text_config(decoder=True)
    if not getattr(text_config, "rope_parameters", None):
        return ["default"]
    return ["default", list(_ROPES)[zlib.crc32(model_type.encode()) % len(_ROPES)]]


def tiny_config(model_type, variant="default"):
    """A config for a very small model, with every kind of layer that the type has."""
    return _shrink(CONFIG_MAPPING[model_type](), variant)


def _shrink(default, variant):
    kind = type(default)
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    values = {name: vars(default).get(name, declared[name]) for name in declared}
    special_tokens = itertools.cycle(range(FIRST_SPECIAL_TOKEN, VOCAB_SIZE))
    fields = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            is_text = not name.startswith(("vision", "audio"))
            fields[name] = _shrink(value, variant if is_text else "default")
        elif name in _FORCED:
            fields[name] = _FORCED[name]
        elif name in _SHRUNK and isinstance(declared[name], int | float) and value:
            fields[name] = _SHRUNK[name]
        elif name in _LAYER_KINDS and value:
            kinds = list(dict.fromkeys(value))
            if "sliding_window" in values and kinds == ["full_attention"]:
                kinds.append("sliding_attention")
            fields[name] = (kinds * LAYERS)[:LAYERS]
        elif name.endswith(("token_id", "token_index")) and _is_large_token(value):
            fields[name] = next(special_tokens)
    if "kv_lora_rank" in fields:
        # Latent attention makes a key and a value for each query head.
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        if "head_dim" in fields:
            fields["head_dim"] = fields["qk_rope_head_dim"]
    fields |= copy.deepcopy(OVERRIDES.get(kind.__name__) or OVERRIDES.get(kind.model_type, {}))
    config = kind(**copy.deepcopy(fields))
    if rope := getattr(config, "rope_parameters", None):
        config = kind(**fields | {"rope_parameters": _shrink_rope(rope, variant)})
    return config


def _is_large_token(value):
    return isinstance(value, list) or (isinstance(value, int) and value >= FIRST_SPECIAL_TOKEN)


def _shrink_rope(rope, variant):
    """A config gives its RoPE parameters either once or for each kind of layer."""
    if any(isinstance(part, dict) for part in rope.values()):
        return {
            name: _shrink_rope(part, variant) if isinstance(part, dict) else part
            for name, part in rope.items()
        }
    rope = dict(rope)
    if "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = ORIGINAL_LENGTH
    if "llama_4_scaling_beta" in rope:
        rope["llama_4_scaling_beta"] = 0.5
    if variant != "default" and rope.get("rope_type") not in ("axial", "proportional"):
        rope |= {"rope_type": variant, **_ROPES[variant]}
        rope.pop("type", None)
    return rope
