"""Makes one module's `forward` call other functions, without patching its class or its file."""

import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def function_called(module: nn.Module, name: str) -> Forward | None:
    """The global function `name`, if the module's `forward` or one of its helpers calls it."""
    forward = inspect.unwrap(type(module).forward)
    callers = forward, *(helper for _, helper in _helpers(forward))
    is_called = any(name in each.__code__.co_names for each in callers)
    return forward.__globals__.get(name) if is_called else None


def rebound(module: nn.Module, functions: dict[str, Forward]) -> Forward:
    """A copy of the module's `forward` that calls `functions` in place of the globals so named."""
    forward = inspect.unwrap(type(module).forward)
    names = dict(forward.__globals__)
    for name, helper in _helpers(forward):
        if functions.keys() & helper.__code__.co_names:
            names[name] = _with_globals(helper, names)
    names |= functions
    return types.MethodType(_with_globals(forward, names), module)


def _helpers(function: Any) -> Iterator[tuple[str, Any]]:
    """The functions that `function` calls and that are defined in the same file."""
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
