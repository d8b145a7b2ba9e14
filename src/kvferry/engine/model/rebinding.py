"""Makes one module's own code call other functions, and leaves its class and its file alone."""

import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def function_called(module: nn.Module, name: str) -> Forward | None:
    """A global function that the module's forward pass calls, or that a helper of it does."""
    forward = inspect.unwrap(type(module).forward)
    callers = forward, *(helper for _, helper in _helpers(forward))
    is_called = any(name in each.__code__.co_names for each in callers)
    return forward.__globals__.get(name) if is_called else None


def rebound(module: nn.Module, functions: dict[str, Forward]) -> Forward:
    """The module's forward pass, calling `functions` in place of the globals of those names."""
    forward = inspect.unwrap(type(module).forward)
    names = dict(forward.__globals__)
    for name, helper in _helpers(forward):
        if functions.keys() & helper.__code__.co_names:
            names[name] = _with_globals(helper, names)
    names |= functions
    return types.MethodType(_with_globals(forward, names), module)


def _helpers(function: Any) -> Iterator[tuple[str, Any]]:
    """The functions of its own file that it calls."""
    for name in function.__code__.co_names:
        helper = function.__globals__.get(name)
        if isinstance(helper, nn.Module):  # the `kernels` package wraps those that it can replace
            helper = inspect.getclosurevars(type(helper).forward).nonlocals.get("func")
        if inspect.isfunction(helper) and helper.__globals__ is function.__globals__:
            yield name, helper


def _with_globals(function: Any, names: dict[str, Any]) -> Forward:
    copy = types.FunctionType(function.__code__, names, closure=function.__closure__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy
