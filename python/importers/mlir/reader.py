"""Reads MLIR, as text or as bytecode, and describes the function that a model calls."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir

from kpad.base.dtypes import NUMPY_NAMES
from kpad.base.errors import ModelError
from kpad.base.signature import Signature, TensorSpec
from kpad.base.weights import Weights
from kpad.importers.mlir.dialects import respell_tosa
from kpad.importers.mlir.functions import entry_of, keep_only, name_of, type_of
from kpad.importers.mlir.parameters import bind_parameters, reserve_keys
from kpad.ir.context import new_context
from kpad.ir.locations import error_at
from kpad.ir.parsing import parse_module
from kpad.ir.tools import BYTECODE_MAGIC
from kpad.migrations.ir import upgrade_ir
from kpad.options import MlirOptions

_UNSIGNED = re.compile(
    r"[<x,]ui\d+>$"
)  # in a tensor type of either the builtin or the torch dialect


def read_source(path: Path) -> str | bytes:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as failure:
        raise ModelError(f"{path}: cannot read it: {failure.strerror}") from None


def decode(data: bytes, name: str) -> str | bytes:
    """Returns text as a string, and bytecode as it is."""
    try:
        return data if data.startswith(BYTECODE_MAGIC) else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(f"{name}: not MLIR: it is not bytecode, and it is not UTF-8") from None


def parse_mlir(source: str | bytes, name: str, options: MlirOptions, weights: Weights) -> ir.Module:
    """Parses any dialect, and converts none. `name` stands for the file in locations."""
    if isinstance(source, str):
        module = parse_module(respell_tosa(source), name, new_context())
    else:
        module = _parse_bytecode(source, name)
    reserve_keys(module.operation, weights)
    upgrade_ir(module.operation, weights)
    if options.function is not None:
        keep_only(module.operation, options.function, name)
    if options.archives:
        bind_parameters(module.operation, options.archives, weights)
    return module


def _parse_bytecode(data: bytes, name: str) -> ir.Module:
    try:
        return ir.Module.parse(data, new_context())
    except ir.MLIRError as failure:
        cause = "".join(found.message for found in failure.error_diagnostics[:1])
        raise ModelError(f"{name}: its bytecode cannot be read: {cause}") from None


def signature_of(module: ir.Operation, name: str, declared: ir.FunctionType) -> Signature:
    """Describes the entry function, whose type was `declared` before it became linalg."""
    function = entry_of(module, name)
    kind = type_of(function)
    inputs = [_spec(function, f"arg{i}", each) for i, each in enumerate(kind.inputs)]
    outputs = [_spec(function, f"result{i}", each) for i, each in enumerate(kind.results)]
    return Signature(
        name_of(function),
        _with_signs(inputs, declared.inputs),
        _with_signs(outputs, declared.results),
    )


def _with_signs(specs: Iterable[TensorSpec], kinds: Iterable[ir.Type]) -> tuple[TensorSpec, ...]:
    """The conversions to linalg leave no integer type unsigned."""
    return tuple(
        replace(spec, dtype=f"u{spec.dtype}") if _UNSIGNED.search(str(kind)) else spec
        for spec, kind in zip(specs, _flattened(kinds), strict=True)
    )


def _flattened(kinds: Iterable[ir.Type]) -> Iterator[ir.Type]:
    for kind in kinds:
        if isinstance(kind, ir.TupleType):
            yield from _flattened(map(kind.get_type, range(kind.num_types)))
        else:
            yield kind


def _spec(function: ir.Operation, name: str, kind: ir.Type) -> TensorSpec:
    if not isinstance(kind, ir.RankedTensorType) or str(kind.element_type) not in NUMPY_NAMES:
        raise error_at(
            function, f"{name} is {kind}; expected a ranked tensor of {', '.join(NUMPY_NAMES)}"
        )
    shape = tuple(None if kind.is_dynamic_dim(i) else size for i, size in enumerate(kind.shape))
    return TensorSpec(name, NUMPY_NAMES[str(kind.element_type)], shape)
