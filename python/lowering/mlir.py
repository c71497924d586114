"""Reads a .mlir file of linalg on tensors, StableHLO or TOSA."""

from pathlib import Path

from iree.compiler import ir

from kpad.converters.dialects import as_linalg
from kpad.errors import Error
from kpad.ir.locations import error_at
from kpad.ir.ops import body_of
from kpad.ir.parsing import parse_module
from kpad.lowering.graph import Lowered
from kpad.lowering.mlir_repairs import add_shape_checks, avoid_iree_faults
from kpad.lowering.signature import ENTRY
from kpad.program import Signature, TensorSpec
from kpad.weights import Weights

_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


def read_mlir(path: Path, context: ir.Context) -> Lowered:
    module = parse_module(_read_text(path), str(path), context)
    return lower_mlir(as_linalg(module), str(path))


def lower_mlir(module: ir.Module | ir.Operation, name: str) -> Lowered:
    """Finds the entry function of a parsed module, and adds the checks that IREE leaves out."""
    root = module.operation
    with root.context:
        function = _entry(root, name)
        kind = ir.TypeAttr(function.attributes["function_type"]).value
        signature = Signature(
            _name(function),
            tuple(_spec(function, f"arg{i}", each) for i, each in enumerate(kind.inputs)),
            tuple(_spec(function, f"result{i}", each) for i, each in enumerate(kind.results)),
        )
        add_shape_checks(root)
        avoid_iree_faults(root)
    return Lowered(module, signature, Weights())


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Error(f"{path}: not MLIR text: it is not UTF-8") from error
    if not text.strip():
        raise Error(f"{path}: the file is empty")
    return text


def _name(function: ir.Operation) -> str:
    return str(function.attributes["sym_name"].value)


def _entry(module: ir.Operation, name: str) -> ir.Operation:
    public = [
        op.operation
        for op in body_of(module)
        if op.operation.name in ("func.func", "util.func")
        and op.regions[0].blocks
        and (
            "sym_visibility" not in op.attributes
            or op.attributes["sym_visibility"].value == "public"
        )
    ]
    chosen = [function for function in public if _name(function) == ENTRY] or public
    if len(chosen) != 1:
        found = ", ".join(f"@{_name(function)}" for function in public) or "none"
        raise Error(f"{name}: expected one public function, or one named @{ENTRY}; found {found}")
    return chosen[0]


def _spec(function: ir.Operation, name: str, kind: ir.Type) -> TensorSpec:
    if not isinstance(kind, ir.RankedTensorType) or str(kind.element_type) not in _DTYPES:
        raise error_at(
            function, f"{name} is {kind}; expected a ranked tensor of {', '.join(_DTYPES)}"
        )
    shape = tuple(None if kind.is_dynamic_dim(i) else size for i, size in enumerate(kind.shape))
    return TensorSpec(name, _DTYPES[str(kind.element_type)], shape)
