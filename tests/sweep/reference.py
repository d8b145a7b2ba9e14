"""Saves a tiny config as a model with random weights, and asks transformers for its logits."""

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

MAX_PARAMETERS = 30_000_000


def save_random_model(config, folder):
    """The config is saved even if transformers cannot build a model from it."""
    config.save_pretrained(folder)
    auto = _auto_class(config)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in auto.from_config(config).parameters())
    if size > MAX_PARAMETERS:
        raise ValueError(f"the tiny model would have {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            if weight.is_floating_point():
                _randomize(name, weight)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.1)
    model.save_pretrained(folder)


def load_reference(folder):
    model, report = _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError("transformers does not find all the weights that it saved")
    return model


def reference_logits(folder, sequences):
    """For each sequence, [its length, vocabulary]: float32, eager attention and no cache."""
    model, answers = load_reference(folder), []
    for tokens in sequences:
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
        if len(logits) != len(tokens) or not logits.isfinite().all():
            raise ValueError("transformers does not give finite logits for each token")
        answers.append(logits)
    return answers


def _auto_class(config):
    """A multimodal type is saved whole, as its published checkpoints are."""
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        config.sub_configs or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def _randomize(name, weight):
    """Wide weights and slow decay make wrong KV or wrong recurrent state show in the logits."""
    if name.endswith("A_log"):
        weight.uniform_(0.02, 0.2).log_()
    elif name.endswith("dt_bias"):
        weight.normal_(-1, 0.3)
    elif weight.squeeze().dim() > 1:
        is_filter = weight.dim() == 3 and weight.shape[1] == 1
        weight.normal_(0, 0.4 if is_filter else 0.15)
    else:
        # Norms and biases start as constants, which would hide faults, or as unwritten memory.
        weight.masked_fill_(~(weight.abs() < 1e3), 0).add_(torch.randn_like(weight), alpha=0.1)
