"""The tokens that a checkpoint's side files name or add, gathered as transformers gathers them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kpad.llm.checkpoint import Checkpoint
from kpad.llm.settings import Settings

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"


@dataclass(frozen=True)
class Token:
    """A text that is matched before the tokenizer's model runs."""

    content: str
    special: bool = True
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class AddedTokens:
    listed: list[Token]  # in the order of their ids
    named: dict[str, Token]  # by role, such as "eos_token"
    extra: list[Token]  # special tokens with no role

    def beyond(self, present: Sequence[Token]) -> list[Token]:
        """What to add, in order, to a tokenizer that has `present`. Some only get new flags."""
        known = {token.content for token in (*present, *self.listed)}
        wanted = dict.fromkeys([*self.named.values(), *self.extra])
        missing = [token for token in wanted if token.content not in known]
        has_role = {token.content for token in self.named.values()}
        return [
            replace(t, special=t.special or t.content in has_role) for t in self.listed + missing
        ]


def read_added_tokens(
    checkpoint: Checkpoint,
    settings: Settings,
    in_tokenizer: Mapping[int, Token],
    defaults: Mapping[str, str],
) -> AddedTokens:
    """`settings` is tokenizer_config.json, and `defaults` fill the roles that no file mentions."""
    named: dict[str, Token | None] = dict.fromkeys(_ROLES)
    named |= {role: Token(content) for role, content in defaults.items()}
    given = _named(settings)
    # A role of the checkpoint's own that is given as text comes last, and nothing overrides it.
    own = {k: t for k, t in given.items() if k not in _ROLES and isinstance(settings.get(k), str)}
    named |= {role: token for role, token in given.items() if role not in own}
    own |= _extra_roles(settings)
    extra = _token_list(settings, _EXTRA)
    if not settings.get(_EXTRA) and _ADDITIONAL in settings.values:
        extra = _token_list(settings, _ADDITIONAL) or []
    fallback = _token_list(settings, _ADDITIONAL) or []  # the older name counts only if alone

    if "added_tokens_decoder" in settings.values:  # it supersedes the two older files
        listed = _by_id(settings.section("added_tokens_decoder"))
    else:
        older = checkpoint.settings("special_tokens_map.json")
        named |= _named(older, special=True)
        own |= _extra_roles(older)
        if (more := _token_list(older, _EXTRA, special=True)) is not None:
            extra = (extra or []) + more
        if _ADDITIONAL in older.values:
            fallback = _token_list(older, _ADDITIONAL, special=True) or []
        # Here transformers overlooks a role that tokenizer_config.json gives as an object.
        roles = [r for r in _ROLES if r in older.values or isinstance(settings.get(r), str)]
        special = {token.content for token in (*map(named.get, roles), *(extra or [])) if token}
        ids = checkpoint.settings("added_tokens.json")
        listed = {
            ids.count(text, least=0): Token(text, text in special, text not in special)
            for text in ids.values
        }
        listed |= in_tokenizer
    named = {role: token for role, token in named.items() if token or role in _ROLES} | own
    return AddedTokens(
        [listed[number] for number in sorted(listed)],
        {role: token for role, token in named.items() if token},
        fallback if extra is None else extra,
    )


def read_token(settings: Settings, key: str, given: Any, special: bool = False) -> Token:
    """`given` is, or is an item of, the value of `key`."""
    if isinstance(given, str):
        return Token(given)
    if not isinstance(given, dict) or not isinstance(given.get("content"), str):
        raise settings.refuse(key, "a token is a text, or an object whose content is one")
    flags = Settings(f"{settings.place}: {key}", given)
    special = special or flags.flag("special")
    normalized = flags.flag("normalized", not special)
    edges = [flags.flag(name) for name in ("single_word", "lstrip", "rstrip")]
    return Token(given["content"], special, normalized, *edges)


def _named(settings: Settings, special: bool = False) -> dict[str, Token | None]:
    """A null takes a role's token away. Any key that ends in "_token" may name a role."""
    return {
        key: None if value is None else read_token(settings, key, value, special)
        for key, value in settings.values.items()
        if key in _ROLES or (key.endswith("_token") and isinstance(value, str | dict | None))
    }


def _extra_roles(settings: Settings) -> dict[str, Token]:
    given = settings.get(_EXTRA)
    items = given.items() if isinstance(given, dict) else ()
    return {role: read_token(settings, _EXTRA, value) for role, value in items}


def _token_list(settings: Settings, key: str, special: bool = False) -> list[Token] | None:
    """None if there is no list. An object in its place holds roles."""
    given = settings.get(key, {})
    if isinstance(given, dict):
        return None
    if not isinstance(given, list):
        raise settings.refuse(key, "it must be a list of tokens")
    return [read_token(settings, key, item, special) for item in given]


def _by_id(tokens: Settings) -> dict[int, Token]:
    for key in tokens.values:
        if not key.isdecimal():
            raise tokens.refuse(key, "each key must be a token's id")
    return {int(key): read_token(tokens, key, given) for key, given in tokens.values.items()}
