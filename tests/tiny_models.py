"""Tiny random models in real architectures, made locally, and transformers' answers for them."""

import functools
import json
import threading
from pathlib import Path

VOCAB_SIZE = 264
EOS = 256
WINDOW = 24
MAX_LENGTH = 2048

# Wide weights make the next token depend on the whole context, so that wrong KV shows in the text.
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
_DECODER = _COMMON | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": MAX_LENGTH,
}
_MIXED = {
    "num_hidden_layers": 3,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
SHAPES = {
    "llama": _DECODER,
    "gpt2": _COMMON | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": MAX_LENGTH},
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "gemma3_text": _DECODER | _MIXED | {"query_pre_attn_scalar": 16},
    "gemma2": _DECODER | _MIXED | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "phi3": _DECODER,
}
"""By transformers' model type. Mistral's layers are all windowed, Gemma's are mixed."""
HYBRIDS = ("qwen3_5", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h")
MODERN = (*HYBRIDS, "deepseek_v2", "deepseek_v3", "gemma4", "gemma3", "mistral3")
"""These take the sweep's shapes. Qwen3.5, the Gemmas and Mistral 3 are saved as multimodal."""

# transformers patches its own classes while it loads, and two threads would leave them patched.
_LOADING = threading.Lock()

_CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def save_tiny_model(folder, model_type="llama", *, seed=0, **overrides):
    """Save float32 weights, a config and a tokenizer in `folder`, and return it as a string."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    save_tokenizer(folder)
    if model_type in MODERN:
        _save_like_the_sweep(folder, model_type)
        return str(folder)
    config = AutoConfig.for_model(model_type, **SHAPES.get(model_type, _DECODER) | overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms and biases start as constants, which would hide faults
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    return str(folder)


def _save_like_the_sweep(folder, model_type):
    from tests.sweep.reference import save_random_model
    from tests.sweep.shapes import tiny_config

    config = tiny_config(model_type)
    config.get_text_config().max_position_embeddings = MAX_LENGTH
    config.eos_token_id = config.get_text_config().eos_token_id = EOS
    save_random_model(config, folder)


def save_tokenizer(folder):
    """Token n < 256 is the byte n, so a multi-byte character always spans tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)


def save_llama_8b_config(folder, **overrides):
    """Save Llama-3.1-8B's shape for `--load-format dummy`, and return the folder as a string."""
    from kvferry.bench.shapes import LLAMA_8B

    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(LLAMA_8B | overrides))
    return str(folder)


@functools.cache
def reference_model(model):
    """A folder's or the hub's model as transformers runs it: float32, plain attention, CPU."""
    from tests.sweep.reference import load_reference

    with _LOADING:
        return load_reference(model)


def reference_logits(model, tokens):
    """[len(tokens), vocabulary]: the logits after each token."""
    import torch

    with torch.no_grad():
        return reference_model(model)(torch.tensor([list(tokens)]), use_cache=False).logits[0]


def reference_tokens(model, prompt, max_tokens, *, ignore_eos=True):
    """What transformers' greedy `generate()` appends to the prompt, with any end-of-text token."""
    import torch

    ids = torch.tensor([list(prompt)])
    output = reference_model(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=max_tokens,
        pad_token_id=0,
        **({"eos_token_id": None} if ignore_eos else {}),
    )
    return output[0, len(prompt) :].tolist()
