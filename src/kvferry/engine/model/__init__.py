"""Unmodified transformers models, run over our pages. Importing this imports torch."""

from kvferry.engine.model.facts import ModelFacts, inspect_model
from kvferry.engine.model.loading import Model, load_model
from kvferry.engine.model.runner import ModelRunner

__all__ = ["Model", "ModelFacts", "ModelRunner", "inspect_model", "load_model"]
