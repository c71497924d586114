"""The fields of a user's encoding, format or layout, as text such as `me.tiled<rows=8>`."""

import dataclasses
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from kpad.base.errors import Error
from kpad.base.plugins import ENCODING_PLUGINS

T = TypeVar("T")

_NAME = re.compile(r"(?!kpad\.)[A-Za-z_]\w*\.[A-Za-z_][\w.]*", re.ASCII)
_SPELLING = re.compile(r"([^<>]*)(?:<(.*)>)?", re.DOTALL)
_ENTRY = re.compile(r"""\s*(\w+)\s*=\s*(\[[^]]*\]|"(?:[^"\\]|\\.)*"|[^,]*?)\s*(?:,|$)""")
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    tuple: "a list of integers",
}


def admit(cls: object, base: type, kind: str) -> str:
    """Checks a class that a user registers, and returns its name."""
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise Error(f"{kind} must be a subclass of {base.__name__}, which {cls!r} is not")
    name = getattr(cls, "name", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Error(f'{kind} needs a name with a prefix of your own, such as name = "me.mine"')
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise Error(f"{name} must define {' and '.join(missing)}")
    ENCODING_PLUGINS.add(name)
    return name


def is_users_name(name: str) -> bool:
    """Whether a format or a micro-kernel is a user's, which alone have a prefix."""
    return "." in name


def unregistered(kind: str, name: str) -> str:
    """The message for a name that only a plug-in could know."""
    return f"the {kind} {name} is not registered; load its plug-in with --plugin, or import it"


def spelled(name: str, fields: Mapping[str, Any]) -> str:
    entries = ",".join(f"{key}={json.dumps(value)}" for key, value in fields.items())
    return f"{name}<{entries}>" if entries else name


def parse_spelling(text: str) -> tuple[str, dict[str, Any]]:
    """The inverse of `spelled`. A string may go without its quotes."""
    whole = _SPELLING.fullmatch(text.strip())
    if whole is None or _ENTRY.sub("", whole[2] or "").strip():
        raise ValueError(f"'{text}' is not like name<field=1,other=2>")
    return whole[1], {key: _value(value) for key, value in _ENTRY.findall(whole[2] or "")}


def own_fields(instance: Any, base: type) -> dict[str, Any]:
    """The fields of a dataclass that `base` does not have."""
    inherited = {field.name for field in dataclasses.fields(base)}
    names = (field.name for field in dataclasses.fields(instance) if field.name not in inherited)
    return {name: getattr(instance, name) for name in names}


def created(cls: type[T], fields: Mapping[str, Any], hidden: Collection[str] = ()) -> T:
    """A dataclass from fields, each of its default's type. Raises ValueError, with the cause."""
    known = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    values = dict(fields)
    for key, value in fields.items():
        if key not in known:
            own = ", ".join(name for name in known if name not in hidden)
            raise ValueError(f"unknown field '{key}'" + (f"; there is {own}" if own else ""))
        kind = type(known[key].default)
        if kind is float and type(value) is int:
            values[key] = float(value)
        elif kind in _KINDS and type(value) is not kind:
            raise ValueError(f"{key} must be {_KINDS[kind]}")
    for key, field in known.items():
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if is_required and key not in values:
            raise ValueError(f"the field '{key}' needs a value")
    return cls(**values)


def _value(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        return text
    if isinstance(value, list) and all(type(item) is int for item in value):
        return tuple(value)
    is_number = isinstance(value, int | float) and math.isfinite(value)
    return value if is_number or isinstance(value, str) else text
