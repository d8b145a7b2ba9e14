"""The errors that a user can act on."""

import importlib
from types import ModuleType

__all__ = ["KVFerryError"]


class KVFerryError(Exception):
    """A problem whose message names the cause and the way out. Commands print it as one line."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise KVFerryError(
            f"{module} is not available ({error}): install kvferry with the '{extra}' extra"
        ) from error
