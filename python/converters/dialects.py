"""StableHLO and TOSA, through the conversions to linalg that ship in IREE."""

from iree.compiler import ir

from kpad.ir.ops import find_ops
from kpad.ir.tools import run_iree_compile

_INPUT_TYPES = {"stablehlo": "stablehlo", "chlo": "stablehlo", "tosa": "tosa"}


def as_linalg(module: ir.Module) -> ir.Module:
    """A module with neither dialect stays as it is."""
    dialects = {op.name.partition(".")[0] for op in find_ops(module.operation)}
    for input_type in sorted({_INPUT_TYPES[name] for name in dialects & _INPUT_TYPES.keys()}):
        text = module.operation.get_asm(enable_debug_info=True)
        flags = [f"--iree-input-type={input_type}", "--compile-to=input", "--mlir-print-debuginfo"]
        module = ir.Module.parse(run_iree_compile(text, flags), module.context)
    return module
