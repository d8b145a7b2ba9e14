"""The errors that a user can act on."""

import importlib
from types import ModuleType

__all__ = ["KVFerryError"]


class KVFerryError(Exception):
    """The base class of kvferry's own errors.

    The message names the cause and what to do about it, so the `kvferry` command prints it as one
    line, without a traceback. An argument of the wrong type or value raises Python's usual
    `TypeError` or `ValueError` instead.
    """


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise a KVFerryError that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise KVFerryError(
            f"{module} is not available ({error}): install kvferry with the '{extra}' extra"
        ) from error
