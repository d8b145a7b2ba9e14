"""Read `--config FILE.yaml`: a flat mapping from flags' names to their values."""

from pathlib import Path
from typing import NamedTuple

import yaml

from kvferry.errors import KVFerryError

_MAX_FILE_BYTES = 2**20
_NULL = "tag:yaml.org,2002:null"


class Entry(NamedTuple):
    value: str | bool | list[str] | None
    origin: str
    """Names the setting and where it was given, for errors."""


def read_config_file(path: Path) -> dict[str, Entry]:
    """Values stay as they were typed. YAML's own types would read `010` as 8 and `off` as false."""
    root = _compose(path)
    if root is None or root.tag == _NULL:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise KVFerryError(f"{path} must hold lines like 'max-batch-size: 32'")
    entries: dict[str, Entry] = {}
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise KVFerryError(f"{place}: a setting's name must be a word")
        origin = f"{place}: {key.value[:60]!r}"
        name = key.value.strip().lstrip("-").lower().replace("-", "_")
        if name in entries:
            raise KVFerryError(f"{origin} is set twice")
        entries[name] = Entry(_value(node, origin), origin)
    return entries


def _compose(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise KVFerryError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise KVFerryError(f"{path} is larger than 1 MiB, which is too large for a config file")
    try:
        root: yaml.Node | None = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "\N{NO-BREAK SPACE}".encode() in data:
            problem += "; the file has no-break spaces, which YAML does not count as spaces"
        raise KVFerryError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise KVFerryError(f"{path} is not text in UTF-8: see byte {error.position}") from None
    except RecursionError:
        raise KVFerryError(f"{path} is nested too deeply: settings are not nested") from None
    return root


def _value(node: yaml.Node, origin: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else str(node.value)
    is_list = isinstance(node, yaml.SequenceNode)
    if not is_list or not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise KVFerryError(f"{origin} must have a plain value: settings are not nested")
    return [item.value for item in node.value]
