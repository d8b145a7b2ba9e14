"""Fields of OpenAI's, vLLM's and similar APIs that would change the answer if they were ignored."""

from collections.abc import Container, Mapping
from typing import Any

from kvferry.serve.api.errors import ApiError

# Each field is listed with the values that change nothing, which are accepted. A field that one
# route implements is here so that the other route refuses it.
_FIELDS: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "ebnf": (),
    "ec_transfer_params": ({},),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "reasoning_effort": ("none",),
    "regex": (),
    "repetition_detection": ({},),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}


def unsupported(param: str, message: str | None = None) -> ApiError:
    message = message or f"{param} is not supported"
    return ApiError(400, message, param=param, code="unsupported_parameter")


def refuse_unsupported(body: Mapping[str, Any], implemented: Container[str]) -> None:
    for name in filter(_FIELDS.__contains__, body):
        if name not in implemented and body[name] not in (None, *_FIELDS[name]):
            raise unsupported(name)
