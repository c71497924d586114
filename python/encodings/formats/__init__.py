"""Storage formats. Each owns its sizes, its packing, its addresses and its widening."""

from functools import cache
from typing import TypeVar

from kpad.base.errors import Error
from kpad.encodings.formats.base import PLAIN, WORD, Block, Format, Record
from kpad.encodings.formats.bf16 import BF16
from kpad.encodings.formats.codes import ALL_CODES, UINT4, Codes
from kpad.encodings.formats.f16 import F16
from kpad.encodings.formats.fields import Field
from kpad.encodings.formats.ggml import ALL_GGML, Ggml
from kpad.encodings.formats.grouped import GROUP, Grouped
from kpad.encodings.formats.narrow_float import NarrowFloat
from kpad.encodings.formats.paired import ALL_PAIRED, Paired, PairedPanels, PairedRows
from kpad.encodings.formats.quantized_rows import QUANTIZED_ROWS, QuantizedRows
from kpad.encodings.formats.records import Records
from kpad.encodings.formats.rotated import ALL_ROTATED, Rotated
from kpad.encodings.formats.rotated_rows import ALL_ROTATED_ROWS, RotatedRows
from kpad.encodings.formats.scaled_integers import INT4, INT8
from kpad.encodings.formats.tiled_bytes import TILED_BYTES
from kpad.encodings.parameters import (
    admit,
    created,
    is_users_name,
    own_fields,
    parse_spelling,
    spelled,
    unregistered,
)

FORMATS: list[Format] = [
    *(PLAIN, TILED_BYTES, BF16, F16, INT8, INT4, QUANTIZED_ROWS),
    *ALL_ROTATED,
    *ALL_ROTATED_ROWS,
    *ALL_CODES,
    *ALL_GGML,
    *ALL_PAIRED,
]

__all__ = [
    "BF16",
    "F16",
    "FORMATS",
    "GROUP",
    "INT4",
    "INT8",
    "PLAIN",
    "QUANTIZED_ROWS",
    "TILED_BYTES",
    "UINT4",
    "WORD",
    "Block",
    "Codes",
    "Field",
    "Format",
    "Ggml",
    "Grouped",
    "NarrowFloat",
    "Paired",
    "PairedPanels",
    "PairedRows",
    "QuantizedRows",
    "Record",
    "Records",
    "Rotated",
    "RotatedRows",
    "find_format",
    "register_format",
    "spelling_of",
]

_GROUPS = (16, 32, 64, 128, 256)  # that the kernels take
_USERS: dict[str, type[Format]] = {}
FormatClass = TypeVar("FormatClass", bound=type[Format])


def register_format(cls: FormatClass) -> FormatClass:
    """A class decorator that lets an encoding choose a subclass of `Records` or `Grouped`."""
    base = Grouped if isinstance(cls, type) and issubclass(cls, Grouped) else Records
    name = admit(cls, base, "a format")
    if cls.encode is Format.encode:
        raise Error(f"{name} must define encode")
    _USERS[name] = cls
    find_format.cache_clear()
    return cls


def spelling_of(format: Format) -> str:
    """The `storage` field of `#kpad.layout`, which for a user's format has that one's fields."""
    if type(format).__module__.startswith("kpad."):
        return format.name
    if _USERS.get(name := format.name) is None:
        raise ValueError(f"{type(format).__name__} needs the decorator @register_format")
    return spelled(name, own_fields(format, Format))


def _users_format(storage: str) -> Format:
    name, fields = parse_spelling(storage)
    if name not in _USERS:
        raise ValueError(unregistered("format", name))
    format = created(_USERS[name], fields, ["k_tile"])
    if isinstance(format, Records):
        format.check()
    elif isinstance(format, Grouped) and (
        format.bits not in (2, 4, 8) or format.group not in _GROUPS
    ):
        raise ValueError(f"{name} must have 2, 4 or 8 bits, and a group among {_GROUPS}")
    return format


@cache
def find_format(storage: str, k_tile: int = 0, in_panels: bool = True) -> Format:
    """The format that a layout's fields spell. Raises ValueError, with the cause, if none does."""
    named = [known for known in FORMATS if known.name == storage]
    if not named and is_users_name(storage):
        named = [_users_format(storage)]
    if not named:
        names = dict.fromkeys(known.name for known in FORMATS if "-" not in known.name)
        raise ValueError(f"storage must be one of {', '.join(filter(None, names))}")
    tiled = [known.tiled(k_tile) for known in named if k_tile in known.k_tiles]
    if found := next((known for known in tiled if known.fits(in_panels)), None):
        return found
    if not in_panels:
        raise ValueError("k_tile needs a panel" if k_tile else f"{storage} needs a panel")
    tiles = " or ".join(str(n) for known in named for n in known.k_tiles if n not in (0, k_tile))
    subject = f'with storage = "{storage}"' if storage else "for a tensor of i8"
    raise ValueError(f"k_tile must be {tiles or 'left out'} {subject}")
