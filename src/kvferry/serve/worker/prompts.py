"""All the work on a request that comes before the engine: its tokens, its echoes, its grammar.

It may take long for a large request, and then runs on a thread.
"""

from dataclasses import dataclass

from kvferry.serve.api import ApiError, ChatRequest, CompletionRequest, split_prompts
from kvferry.serve.api.requests import unpack_tokens
from kvferry.serve.worker.answer_form import AnswerForm, Calls
from kvferry.serve.worker.grammars import Grammar, grammar_of
from kvferry.serve.worker.loading import Parts
from kvferry.serve.worker.text import Detokenizer, context_of, unfinished_end
from kvferry.serve.worker.tokenizer import Tokenizer


@dataclass(slots=True)
class Prompt:
    tokens: list[int]
    context: list[int]
    """The last tokens, after which those of the answer are decoded."""
    echo: str = ""
    offsets: list[int] | None = None
    """Where each token begins in the echo, if the reply has to say."""
    echoes_unfinished_end: bool = False
    """Whether the echo lacks a last, incomplete character, which the answer's text then has."""


@dataclass(slots=True)
class Prepared:
    prompts: list[Prompt]
    form: AnswerForm | None
    grammar: Grammar | None
    bad_words: list[list[int]]


def prepare(body: CompletionRequest | ChatRequest, parts: Parts) -> Prepared:
    tokenizer, constraints, form = parts.tokenizer, parts.constraints, None
    if body.stops:
        tokenizer.require("stop")
    packed = body.kv_transfer_params.packed_prompt
    known = None if packed is None else unpack_tokens(packed, "kv_transfer_params")
    if isinstance(body, ChatRequest):
        tokens = known or tokenizer.encode_chat(body)
        # Decoded alone, an answer may lose a leading space, which a grammar may have demanded.
        before = tokens if body.continue_final_message or body.structured_outputs else []
        prompts = [Prompt(tokens, context_of(before, tokenizer, body.skip_special_tokens))]
        form = parts.answer_forms.of(body, tokens)
    else:
        sent = split_prompts(body.prompt, body.n) if body.echo or not known else [known]
        if len(sent) > 1 and body.kv_transfer_params.names_kv:
            message = "a ticket is for one prompt, not a list"
            raise ApiError(400, message, param="kv_transfer_params")
        prompts = [_completion_prompt(each, known, body, tokenizer) for each in sent]
    grammar = None
    if constraints.require_grammars(body, guides_calls=bool(form and form.calls is Calls.GUIDED)):
        grammar = grammar_of(body, form, constraints.markup)
    return Prepared(prompts, form, grammar, constraints.bad_words(body))


def _completion_prompt(
    sent: str | list[int], known: list[int] | None, body: CompletionRequest, tokenizer: Tokenizer
) -> Prompt:
    is_text = isinstance(sent, str)
    tokens = known or (
        tokenizer.encode(sent, body.add_special_tokens) if isinstance(sent, str) else sent
    )
    prompt = Prompt(tokens, context_of(tokens, tokenizer, body.skip_special_tokens))
    if not body.echo or body.kv_transfer_params.do_remote_decode:
        return prompt
    if len(tokens) > tokenizer.max_tokens:
        return prompt  # The engine refuses it.
    hidden = tokenizer.hidden_tokens(body.skip_special_tokens)
    if isinstance(sent, str):
        prompt.echo = sent
        if body.logprobs is not None:
            prompt.offsets = tokenizer.offsets(sent, body.add_special_tokens)
    else:
        text = tokenizer.decode_known([token for token in tokens if token not in hidden])
        prompt.echo = text.removesuffix(unfinished_end(text, prompt.context, tokenizer))
    prompt.echoes_unfinished_end = not is_text
    if body.logprobs is not None and len(prompt.offsets or ()) != len(tokens):
        prompt.offsets = _decoded_offsets(tokens, Detokenizer(tokenizer, hidden, []))
    return prompt


def _decoded_offsets(tokens: list[int], detokenizer: Detokenizer) -> list[int]:
    offsets, length = [], 0
    for token in tokens:
        offsets.append(length)
        length += len(detokenizer.push(token))
    return offsets
