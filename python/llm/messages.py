"""A caller's messages as the plain data that chat templates are written for."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

Messages: TypeAlias = list[dict[str, Any]]

_REASONING = ("reasoning_content", "thinking", "reasoning")


def as_messages(prompt: Any) -> Messages:
    """The list is empty unless each item is a mapping, dataclass or pydantic model with a role."""
    messages = []
    for item in prompt if isinstance(prompt, list | tuple) else ():
        message = _plain(item)
        if not isinstance(message, dict) or "role" not in message:
            return []
        # APIs give unused keys the value None, which a template would print or take for a value.
        message = {key: value for key, value in message.items() if value is not None}
        if thoughts := [message[key] for key in _REASONING if key in message]:
            message = {"thinking": thoughts[0]} | message | {"reasoning_content": thoughts[0]}
        messages.append(message)
    return messages


def map_texts(data: Any, change: Callable[[str], str]) -> Any:
    """Changes each text in plain data, but no key."""
    if isinstance(data, dict):
        return {key: map_texts(value, change) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [map_texts(item, change) for item in data]
    return change(data) if isinstance(data, str) else data


def _plain(value: Any) -> Any:
    """A template is not trusted, so it gets no object whose methods it could call."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # for a member of an enum, its text and not its name
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):
        return _plain(value.model_dump())
    return f"<{type(value).__name__}>"
