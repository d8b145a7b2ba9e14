"""Turn settings structs into a command's flags, which a YAML file can also set."""

import difflib
import functools
import inspect
import os
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec import inspect as types
from msgspec.structs import FieldInfo

from kvferry.cli.config_file import Entry, read_config_file
from kvferry.cli.flags import HELP
from kvferry.errors import KVFerryError
from kvferry.serve.config import parse_size

_Command = Callable[..., None]

_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_ENVIRONMENT = {"api_key": "KVFERRY_API_KEY"}


def with_settings(*, omit: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Give a function whose parameters are structs one flag per field, and `--config`.

    A flag wins over the file. Structs that have a field of the same name share its flag.
    """

    def decorate(function: _Command) -> _Command:
        structs = typing.get_type_hints(function)
        del structs["return"]
        fields = {
            field.name: field
            for struct in structs.values()
            for field in msgspec.structs.fields(struct)
            if field.name not in omit
        }

        @functools.wraps(function, assigned=("__name__", "__doc__"))
        def command(config: Path | None, **flags: str | bool | list[str] | None) -> None:
            entries = read_config_file(config) if config else {}
            for name, value in flags.items():
                if value is not None and value != []:
                    entries[name] = Entry(value, _flag(name))
            for name, variable in _ENVIRONMENT.items():
                if name in fields and os.environ.get(variable) == "":  # Typer ignores it if empty.
                    entries.setdefault(name, Entry("", variable))
            values = _convert(entries, fields)
            function(*(_build(struct, values) for struct in structs.values()))

        parameters = [_parameter("config", Path, _CONFIG_OPTION), *map(_declare, fields.values())]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        del command.__wrapped__
        return command

    return decorate


_CONFIG_OPTION = typer.Option(metavar="FILE", help="A YAML file of these settings, by name.")


def _flag(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


def _kind(field: FieldInfo) -> types.Type:
    """Return a field's type, without its `| None`."""
    kind = types.type_info(field.type)
    if isinstance(kind, types.UnionType):
        return next(one for one in kind.types if not isinstance(one, types.NoneType))
    return kind.type if isinstance(kind, types.Metadata) else kind


def _description(field: FieldInfo) -> str:
    """A field whose meaning depends on the command has its own text. Others use `HELP`."""
    for note in getattr(field.type, "__metadata__", ()):
        if note.description:
            return str(note.description)
    return HELP.get(field.name, "")


def _declare(field: FieldInfo) -> inspect.Parameter:
    """Values stay text until `_convert`, so that flags and the file are checked alike."""
    kind, text, flag = _kind(field), _description(field), _flag(field.name)
    if field.name == "model":
        return _parameter("model", str, typer.Argument(metavar="MODEL", help=text))
    if isinstance(kind, types.BoolType):
        names = f"{flag}/--no-{flag[2:]}"
        text += " [default: on]" if field.default else ""
        return _parameter(field.name, bool, typer.Option(names, help=text, show_default=False))
    if field.default not in (None, msgspec.NODEFAULT):
        text += f" [default: {field.default}]"
    option = typer.Option(
        flag, metavar=_metavar(field), help=text, envvar=_ENVIRONMENT.get(field.name)
    )
    return _parameter(field.name, list[str] if isinstance(kind, types.ListType) else str, option)


def _metavar(field: FieldInfo) -> str:
    kind = _kind(field)
    if isinstance(kind, types.LiteralType):
        return "|".join(map(str, kind.values))
    if _is_size(field):
        return "SIZE"
    return "N" if isinstance(kind, types.IntType | types.FloatType) else "TEXT"


def _is_size(field: FieldInfo) -> bool:
    return field.name.endswith(("cache_size", "store_size"))


def _parameter(name: str, kind: Any, declaration: object) -> inspect.Parameter:
    annotation = Annotated[kind | None, declaration]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _convert(entries: Mapping[str, Entry], fields: Mapping[str, FieldInfo]) -> dict[str, object]:
    values = {}
    for name, entry in entries.items():
        if name not in fields:
            close = difflib.get_close_matches(name, fields, n=1)
            hint = f"did you mean {close[0].replace('_', '-')}?" if close else "see --help"
            raise KVFerryError(f"{entry.origin} is not a setting of this command: {hint}")
        if entry.value is not None:
            values[name] = _convert_one(entry, fields[name])
    return values


def _convert_one(entry: Entry, field: FieldInfo) -> object:
    kind = _kind(field)
    value: object = entry.value
    # An unset shell variable gives "", which must not be taken for "no key" or "every host".
    if value == "":
        raise KVFerryError(f"{entry.origin} is empty: give it a value, or leave it out")
    try:
        if isinstance(value, str) and _is_size(field):
            value = parse_size(value)
        elif isinstance(value, str) and isinstance(kind, types.BoolType):
            value = _BOOLEANS.get(value.lower(), value)
        elif isinstance(value, str) and isinstance(kind, types.ListType):
            value = [value]
        msgspec.json.encode(value)  # Workers get settings as JSON, so they must be valid UTF-8.
        return msgspec.convert(value, field.type, strict=False)
    except KVFerryError as error:
        raise KVFerryError(f"{entry.origin}: {error}") from None
    except ValueError as error:
        problem = _expectation(kind) or str(error)
        raise KVFerryError(f"{entry.origin} cannot be {entry.value!r}: {problem}") from None


def _expectation(kind: types.Type) -> str | None:
    if isinstance(kind, types.LiteralType):
        return "choose from " + ", ".join(map(str, kind.values))
    if isinstance(kind, types.BoolType):
        return "write true or false"
    if isinstance(kind, types.IntType | types.FloatType):
        bounds = (("above", kind.gt), ("at least", kind.ge), ("at most", kind.le))
        limits = " and ".join(f"{words} {bound}" for words, bound in bounds if bound is not None)
        return f"write a {'whole ' * isinstance(kind, types.IntType)}number, {limits}"
    return None


def _build(struct: type[msgspec.Struct], values: Mapping[str, object]) -> msgspec.Struct:
    fields = msgspec.structs.fields(struct)
    for field in fields:
        if field.required and field.name not in values:
            raise KVFerryError(f"{_flag(field.name)} is missing. {_description(field)}")
    return struct(**{field.name: values[field.name] for field in fields if field.name in values})
