"""Renders a conversation with a checkpoint's own template, which is not trusted."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kpad.errors import Error
from kpad.llm.checkpoint import Checkpoint
from kpad.llm.settings import Settings, read_text

Messages: TypeAlias = Sequence[Mapping[str, Any]]


class ChatTemplate:
    def __init__(self, source: str, place: str, special_tokens: dict[str, str]) -> None:
        self._source, self._place, self._special_tokens = source, place, special_tokens

    def render(self, messages: Messages) -> str:
        """The text up to where the assistant's reply begins."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        try:
            return environment.from_string(self._source).render(
                self._special_tokens,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=datetime.now().strftime,
            )
        except Exception as failure:  # a template can raise anything that Python's operators do
            raise Error(f"{self._place}: the chat template failed: {failure}") from None


def find_template(checkpoint: Checkpoint, settings: Settings) -> ChatTemplate | None:
    """`settings` is tokenizer_config.json."""
    if path := checkpoint.find("chat_template.jinja"):
        return ChatTemplate(read_text(path), str(path), special_tokens(settings))
    source = settings.get("chat_template")
    if source is None:
        return None
    for entry in source if isinstance(source, list) else ():
        if isinstance(entry, dict) and entry.get("name") == "default":
            source = entry.get("template")
    if not isinstance(source, str):
        raise settings.refuse("chat_template", "it must be text, or list a template named default")
    return ChatTemplate(source, settings.place, special_tokens(settings))


def special_tokens(settings: Settings) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    texts = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.values.items()
    }
    return {k: text for k, text in texts.items() if k.endswith("_token") and isinstance(text, str)}


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
