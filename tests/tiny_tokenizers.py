"""Tiny tokenizers of the three families, none larger than the tiny models' vocabulary."""

from tests.tiny_models import save_tokenizer

KINDS = ("byte-level", "sentencepiece", "byte-fallback")

AGENT_TEMPLATE = r"""
{%- if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|{{ m.role }}|>
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
{%- if m.role == 'tool' %}{{ m.tool_call_id }}: {% endif %}{{ m.content }}
{%- for call in m.tool_calls %}
{%- if m.content or not loop.first %}{{ '\n' }}{% endif %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% if enable_thinking %}{{ '<think>\n' }}{% endif %}
{%- endif %}"""
"""Writes tools, calls and reasoning as Qwen's models do."""


def save_tokenizer_of_kind(folder, kind):
    """The last two write a space as a mark, and drop the first when they decode."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaTokenizer, PreTrainedTokenizerFast

    words = ["▁", "a", "▁a", "b", "▁b"]
    if kind == "byte-level":
        save_tokenizer(folder)
    elif kind == "byte-fallback":
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")]).save_pretrained(folder)
    else:
        pieces = ["<unk>", "<s>", "</s>", *words, "é", "▁⛴", "\n", "▁▁", *"cdefghijklmnop"]
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
        )
        special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return str(folder)


def edit_tokenizer(folder, special=(), added=(), **settings):
    """Give a saved tokenizer more tokens, or another chat or response template."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    return str(folder)
