"""Lists all that users may rely on. Print it with `python -m tests.compatibility.surface`."""

import asyncio
import enum
import importlib
import inspect
from unittest import mock

import msgspec
import typer.main

from kvferry.cli import app
from kvferry.integrations.vllm.settings import Settings
from kvferry.serve.router.app import Router
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.worker.routes import worker_app

PACKAGES = ("errors", "memory", "cache", "transport", "handoff", "store")


def surface():
    return [*_python(), *_commands(typer.main.get_command(app), "kvferry"), *_routes()]


def _python():
    for package in PACKAGES:
        module = importlib.import_module(f"kvferry.{package}")
        for name in sorted(module.__all__):
            yield from _described(f"kvferry.{package}.{name}", getattr(module, name))
    for name in importlib.import_module("kvferry.integrations.vllm").__all__:
        yield f"kvferry.integrations.vllm.{name}"
    for field in msgspec.structs.fields(Settings):
        yield f"kv_connector_extra_config {field.name}={field.default!r}"


def _described(path, thing):
    if inspect.isfunction(thing):
        yield path + _signature(thing)
    elif not inspect.isclass(thing) or issubclass(thing, Exception):
        yield path
    elif issubclass(thing, enum.Enum):
        yield from (f"{path}.{member.name}" for member in thing)
    else:
        yield path + (_signature(thing) if is_made_by_users(thing) else "")
        yield from _members(path, thing)


def is_made_by_users(cls):
    """Whether the class's constructor is public."""
    is_interface = inspect.isabstract(cls) or getattr(cls, "_is_protocol", False)
    return not is_interface and not (cls.__init__.__doc__ or "").startswith("Internal")


def _members(path, cls):
    """Methods and properties, less those whose docstring calls them internal."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("kvferry")]
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_"}):
        member = getattr(cls, name)
        if (member.__doc__ or "").startswith("Internal"):
            continue
        if isinstance(member, property):
            yield f"{path}.{name}"
        elif callable(member):
            yield f"{path}.{name}{_signature(member)}"


def _signature(function):
    """Without annotations, which each Python prints in its own way."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def _commands(command, path):
    for parameter in command.params:
        for name in (*parameter.opts, *parameter.secondary_opts):
            yield f"{path} {name if name.startswith('-') else name.upper()}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{path} {name}")


def _routes():
    async def router_app():
        router = Router(RouterConfig())
        await router.fleet.aclose()
        return router._make_app()

    apps = {"router": asyncio.run(router_app()), "worker": worker_app(mock.Mock(), "token")}
    for name, served in apps.items():
        for route in served.router.routes():
            if route.method != "HEAD":
                yield f"{name} {route.method} {route.resource.canonical}"


if __name__ == "__main__":
    print("\n".join(surface()))
