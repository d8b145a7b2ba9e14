"""Every field of OpenAI's and vLLM's requests is implemented, refused, or known to be harmless."""

import pytest

from kvferry.serve.api import ApiError, ChatRequest, CompletionRequest, parse

openai = pytest.importorskip("openai")

# The names that vLLM 0.35 adds to OpenAI's.
VLLM_BOTH = """add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params echo
    ignore_eos include_stop_str_in_output kv_transfer_params length_penalty logprob_token_ids min_p
    min_tokens mm_payload priority prompt_logprobs repetition_detection repetition_penalty
    request_id response_format return_mm_kwargs return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start session_id
    skip_special_tokens spaces_between_special_tokens stop_token_ids stream_interval
    structured_outputs thinking_token_budget top_k truncate_prompt_tokens truncation_side
    use_beam_search vllm_xargs watermarking"""
VLLM_CHAT = """add_generation_prompt chat_template chat_template_kwargs continue_final_message
    documents include_reasoning media_io_kwargs mm_processor_kwargs return_prompt_text"""

HARMLESS = {
    "labels": "metadata safety_identifier session_id store user",
    "hints of speed": """prediction priority prompt_cache_key prompt_cache_options
        prompt_cache_retention service_tier stream_interval""",
    "of use only with what is refused": """media_io_kwargs mm_payload mm_processor_kwargs
        return_mm_kwargs routed_experts_prompt_start truncation_side""",
    "left to the tokenizer": "spaces_between_special_tokens",
}


@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest])
def test_no_field_is_silently_ignored(kind):
    if kind is ChatRequest:
        theirs, body = openai.types.chat, {"messages": [{"role": "user", "content": "a"}]}
    else:
        theirs, body = openai.types, {"prompt": "a"}
    names = set(theirs.completion_create_params.CompletionCreateParamsStreaming.__annotations__)
    names |= {*VLLM_BOTH.split(), *(VLLM_CHAT if kind is ChatRequest else "prompt_embeds").split()}
    harmless = " ".join(HARMLESS.values()).split()
    assert len(names) > 50
    for name in names.difference(kind.__struct_fields__, harmless):
        with pytest.raises(ApiError) as refusal:
            parse(body | {name: 7}, kind)
        assert (refusal.value.param, refusal.value.code) == (name, "unsupported_parameter")
    parse(body | dict.fromkeys(harmless, 7), kind)
