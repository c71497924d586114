"""Notices when a plug-in no longer packs constants as it did when they were stored.

Kernels that are generated again would otherwise read old bytes in a new way.
"""

import hashlib
from functools import cache

import numpy as np
from iree.compiler import ir

from kpad.base.dtypes import dtype_named, numpy_name_of
from kpad.base.errors import Error
from kpad.encodings import Layout, OwnLayout
from kpad.encodings.ops import PackedOp
from kpad.encodings.parameters import is_users_name
from kpad.ir.locations import error_at

_PACKING = "kpad.packing"
_PROBE = 67  # The sample is this long at most, along each dim but k.


def record_packing(packed: PackedOp) -> None:
    if digest := _digest(packed):
        packed.op.attributes[_PACKING] = ir.StringAttr.get(digest)


def check_packing(module: ir.Operation) -> None:
    for packed in PackedOp.all_in(module):
        attributes = packed.op.attributes
        if _PACKING in attributes and attributes[_PACKING].value != _digest(packed):
            layout = packed.encoding.layout
            name = layout.name if isinstance(layout, OwnLayout) else layout.format.name
            problem = "no longer packs as it did for these weights; compile the model again"
            raise error_at(packed.op, f"{name} {problem}")


def _digest(packed: PackedOp) -> str:
    layout, tensor = packed.encoding.layout, packed.result.type
    shape = tuple(tensor.shape)
    if is_users_name(layout.format.name):
        shape = tuple(n if a == layout.k_dims[-1] else min(n, _PROBE) for a, n in enumerate(shape))
    elif not isinstance(layout, OwnLayout):
        return ""
    try:
        return _sample_digest(layout, layout.format, shape, str(tensor.element_type))
    except Error as problem:
        raise error_at(packed.op, str(problem)) from problem.__cause__


@cache
def _sample_digest(layout: Layout, format: object, shape: tuple[int, ...], element: str) -> str:
    """`format` is among the keys, as a class that is registered again keeps its name."""
    sample = (np.arange(np.prod(shape)) * 37 % 251 - 125).reshape(shape)
    dtype = dtype_named(numpy_name_of(element) or "float32")
    return hashlib.sha256(layout.pack(sample.astype(dtype)).tobytes()).hexdigest()[:16]
