"""Runs unmodified transformers models on kvferry's pages. Importing this imports torch.

docs/models.md explains the approach. A model goes through three phases:

1. `inspect_model` (`facts.py`) reads the config. `discovery.py` watches one forward pass without
   weights to find the model's `Structure`: its attention calls and recurrent layers.
2. `load_model` (`loading.py`) gets the weights (`weights.py`), hooks attention and recurrent layers
   (`hooks.py`), and tests the result (`checks.py`). `latent.py`, `linears.py`, `fusion.py`,
   `state_fusion.py`, `last_mlp.py` and `head.py` each adapt one part of the model.
3. `ModelRunner` (`runner.py`) runs each `Step`. `batch.py` packs it for the kernels, `paged.py`
   directs each layer to its pages, and `launched_step.py` samples. The kernels are in `cpu/` and
   `cuda/`.

Start reading at `runner.py`. A *mixer* is a module that mixes tokens through recurrent state, such
as a Mamba layer.
"""

from kvferry.engine.model.facts import ModelFacts, inspect_model
from kvferry.engine.model.loading import Model, load_model
from kvferry.engine.model.runner import ModelRunner

__all__ = ["Model", "ModelFacts", "ModelRunner", "inspect_model", "load_model"]
